"""Declares a setting once: its type, default, bounds and help. Flags and checks follow from it."""

from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from headrace.engine.errors import StartupError

# The headings of --help, in order.
Section = Literal["Server", "Device", "Batching", "Cache", "Decoding", "LoRA", "Access", "Limits"]
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Bounds:
    wording: str
    least: float = 0
    most: float = float("inf")
    above_least: bool = False

    def hold(self, value: float) -> bool:
        return self.least <= value <= self.most and not (self.above_least and value == self.least)


POSITIVE = Bounds("above 0", above_least=True)
NOT_NEGATIVE = Bounds("0 or more")
SHARE = Bounds("above 0 and at most 1", most=1, above_least=True)
PORT = Bounds("between 0 and 65535", most=65535)


@dataclass(frozen=True)
class Declaration:
    section: Section
    help: str
    bounds: Bounds | None


def setting(
    default: _Value,
    section: Section,
    help: str,
    bounds: Bounds | None = None,
    *,
    secret: bool = False,
) -> _Value:
    """A dataclass field. A `secret` one is left out of the repr."""
    metadata = {Declaration: Declaration(section, help, bounds)}
    return field(default=default, repr=not secret, metadata=metadata)


def declaration_of(option: Field[Any]) -> Declaration:
    declaration: Declaration = option.metadata[Declaration]
    return declaration


def check_settings(settings: Any) -> None:
    """Holds each field of a dataclass to its bounds, and to the choices of its `Literal`."""
    for option in fields(settings):
        name = option.name
        value = getattr(settings, option.name)
        bounds = declaration_of(option).bounds
        if value is None:
            continue
        if bounds and not bounds.hold(value):
            raise StartupError(f"{name} must be {bounds.wording}, not {value}")
        for kind in (option.type, *get_args(option.type)):
            if get_origin(kind) is Literal and value not in (choices := get_args(kind)):
                raise StartupError(f"{name} must be one of {', '.join(choices)}, not {value!r}")

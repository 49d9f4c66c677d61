"""Holds a dataclass's values to their annotations, as plain Python values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args

from headrace.engine.errors import InvalidRequestError


def _whole(value: Any) -> int:
    if isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer()):
        return int(value)  # type: ignore[call-overload,no-any-return]
    raise TypeError


def _number(value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError
    return float(value)


def _flag(value: Any) -> bool:
    if value not in (True, False, None):
        raise TypeError
    return bool(value)


def _texts(value: Iterable[Any] | None) -> str | tuple[str, ...]:
    texts = value if isinstance(value, str) else tuple(() if value is None else value)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError
    return texts


class _Kind(NamedTuple):
    wording: str
    convert: Callable[[Any], Any]


_KINDS: dict[Any, _Kind] = {
    int: _Kind("a whole number", _whole),
    float: _Kind("a number", _number),
    bool: _Kind("True or False", _flag),
    Sequence[int]: _Kind("a list of whole numbers", lambda value: tuple(map(_whole, value))),
    Sequence[str]: _Kind("a list of strings", _texts),
    Mapping[int, float]: _Kind(
        "a dict from token ids to numbers",
        lambda value: {_whole(key): _number(item) for key, item in dict(value).items()},
    ),
}


@cache
def _checked_fields(owner: type) -> list[tuple[str, _Kind, bool]]:
    """Each with whether it may be None."""
    checked = []
    for field in fields(owner):
        members = get_args(field.type) if isinstance(field.type, UnionType) else (field.type,)
        checked += [(field.name, _KINDS[m], NoneType in members) for m in members if m in _KINDS]
    return checked


def coerce_fields(values: object) -> None:
    """In place, even if it is frozen. NumPy's numbers become Python's."""
    owner: type = type(values)
    for name, kind, optional in _checked_fields(owner):
        value = getattr(values, name)
        if value is None and optional:
            continue
        try:
            object.__setattr__(values, name, kind.convert(value))
        except (TypeError, ValueError, OverflowError):
            message = f"{name} must be {kind.wording}, not {value!r:.40}"
            raise InvalidRequestError(message, name) from None

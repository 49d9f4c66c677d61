"""Turns the fields of `Settings` into the flags and variables of `headrace serve`."""

import inspect
from collections.abc import Mapping
from dataclasses import Field, fields
from functools import partial
from typing import Annotated, Any, get_args, get_origin

import typer

from headrace.app.flags import lora
from headrace.app.flags.values import read_object, read_size
from headrace.app.settings import Settings
from headrace.engine.fields.declaration import PORT, Section, declaration_of

_OBJECT = Mapping[str, Any] | None


def signature() -> inspect.Signature:
    """For typer, which reads a command's flags from its signature."""
    sections = get_args(Section)
    ordered = sorted(fields(Settings), key=lambda f: sections.index(declaration_of(f).section))
    return inspect.Signature([_parameter(field) for field in ordered])


def to_settings(flags: dict[str, Any]) -> Settings:
    for field in fields(Settings):
        if field.default == ():
            items = ",".join(flags[field.name] or ()).split(",")
            flags[field.name] = tuple(filter(None, map(str.strip, items)))
        elif field.name == "lora_modules" and (text := flags[field.name]) is not None:
            words = [text] if text.lstrip().startswith("{") else text.split()  # of the variable
            flags[field.name] = read_object(lora.modules_as_object(words), field.name)
        elif field.type == _OBJECT and flags[field.name] is not None:
            flags[field.name] = read_object(flags[field.name], field.name)
    return Settings(**flags)


def _parameter(field: Field[Any]) -> inspect.Parameter:
    declared, variable = declaration_of(field), f"HEADRACE_{field.name.upper()}"
    hint: Any = field.type
    default = field.default
    reading: dict[str, Any] = {}
    if get_origin(hint) is tuple:
        hint, default = list[str] | None, None
    elif hint == _OBJECT:
        hint, reading = (
            str | None,
            {"metavar": "NAME=PATH..." if field.name == "lora_modules" else "JSON"},
        )
    elif hint in (int, int | None) and declared.bounds is not PORT:
        reading = {"metavar": "N", "parser": partial(_size, may_be_auto=default is None)}
    flag = typer.Option(
        envvar=variable,
        help=declared.help,
        rich_help_panel=declared.section,
        show_envvar=False,
        **reading,
    )
    if field.name == "model":
        flag = typer.Argument(envvar=variable, help=declared.help, show_envvar=False)
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(field.name, kind, default=default, annotation=Annotated[hint, flag])


def _size(given: object, *, may_be_auto: bool) -> int | None:
    if may_be_auto and str(given).lower() in ("auto", "-1", "none"):
        return None
    try:
        return read_size(str(given))
    except ValueError:
        raise typer.BadParameter(f"{given!r} is not a number like 32768, 32K or 32.5k") from None

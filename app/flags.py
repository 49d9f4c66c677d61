"""Turns the fields of `Settings` into the flags and variables of `headrace serve`."""

import inspect
from dataclasses import Field, fields
from typing import Annotated, Any, get_args, get_origin

import typer

from headrace.app.settings import Settings
from headrace.engine.declaration import Section, declaration_of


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
    return Settings(**flags)


def _parameter(field: Field[Any]) -> inspect.Parameter:
    declared, variable = declaration_of(field), f"HEADRACE_{field.name.upper()}"
    flag = typer.Option(
        envvar=variable, help=declared.help, rich_help_panel=declared.section, show_envvar=False
    )
    if field.name == "model":
        flag = typer.Argument(envvar=variable, help=declared.help)
    hint: Any = field.type
    default = field.default
    if get_origin(hint) is tuple:
        hint, default = list[str] | None, None
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(field.name, kind, default=default, annotation=Annotated[hint, flag])

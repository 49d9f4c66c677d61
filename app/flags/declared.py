"""Turns each field of `Settings` into a flag and a variable, read according to its type."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, fields, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from headrace.app.flags import lora
from headrace.app.flags.flag import BadValueError, Flag, Takes, Values
from headrace.app.flags.values import read_object, read_size
from headrace.app.settings import Settings
from headrace.engine.fields.declaration import PORT, declaration_of

_FIELDS = {field.name: field for field in fields(Settings)}
_TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}


class _Scalar(NamedTuple):
    metavar: str
    wording: str  # of what a wrong value should have been
    read: Callable[[str], Any]  # raises `ValueError` or `KeyError`


_SIZE = _Scalar("N", "a number like 32768, 32K or 32.5k", read_size)
_SCALARS = {
    str: _Scalar("TEXT", "text", str),
    Path: _Scalar("PATH", "a path", Path),
    int: _Scalar("N", "a whole number", int),
    float: _Scalar("NUMBER", "a number", float),
    bool: _Scalar("", "true or false", lambda word: _TRUTHS[word.strip().lower()]),
}


def declared_flags() -> Iterator[Flag]:
    for field in _FIELDS.values():
        yield from _switches(field) if field.type is bool else [_flag(field)]


def read_setting(name: str, words: list[str], source: str | None = None) -> Values:
    """Reads the words given for one setting. An error names `source`, or else the flag."""
    field, source = _FIELDS[name], source or _flag_name(name)
    kind = get_origin(_type_of(field))
    if name == "lora_modules":
        return {name: lora.read_modules(words)}
    if kind is Mapping:
        return {name: read_object(words, source)}
    if kind is tuple:
        return {name: tuple(filter(None, map(str.strip, ",".join(words).split(","))))}
    scalar, word = _scalar(field), words[-1]
    if scalar is _SIZE and field.default is None and word.lower() in ("auto", "-1", "none"):
        return {name: None}
    try:
        return {name: scalar.read(word)}
    except (ValueError, KeyError):
        raise BadValueError(f"{source} must be {scalar.wording}, not {word!r}") from None


def to_settings(values: Values) -> Settings:
    """A setting that `values` lacks comes from its variable, unless that is empty."""
    for name in _FIELDS.keys() - values.keys():
        variable = f"HEADRACE_{name.upper()}"
        if text := os.environ.get(variable):
            values = values | read_setting(name, _words_of(name, text), variable)
    return Settings(**values)


def _words_of(name: str, text: str) -> list[str]:
    """In a variable, spaces part the items of a list."""
    is_list = name == "lora_modules" or get_origin(_FIELDS[name].type) is tuple
    return text.split() if is_list and not text.lstrip().startswith("{") else [text]


def _flag(field: Field[Any]) -> Flag:
    name, declared = _flag_name(field.name), declaration_of(field)
    container = get_origin(_type_of(field))
    metavar = {Mapping: "JSON", tuple: "A,B"}.get(container) or _scalar(field).metavar
    default = f"  [default: {field.default}]" if field.default not in (None, (), "") else ""
    flag = Flag(
        name,
        lambda words: read_setting(field.name, words),
        adds_up=container in (Mapping, tuple),
        section=declared.section,
        usage="MODEL" if field.name == "model" else f"{name} {metavar}",
        help=declared.help + default,
    )
    if field.name == "lora_modules":
        usage = f"{name} NAME=PATH..."
        return replace(flag, takes=Takes.SEVERAL, is_value=lora.is_module, usage=usage)
    return flag


def _switches(field: Field[Any]) -> list[Flag]:
    on = _flag_name(field.name)
    off = _flag_name(f"no_{field.name}")
    declared = declaration_of(field)
    return [
        Flag(
            on,
            lambda _: {field.name: True},
            Takes.NOTHING,
            section=declared.section,
            usage=f"{on} / {off}",
            help=f"{declared.help}  [default: {'on' if field.default else 'off'}]",
        ),
        Flag(off, lambda _: {field.name: False}, Takes.NOTHING),
    ]


def _scalar(field: Field[Any]) -> _Scalar:
    kind = _type_of(field)
    if get_origin(kind) is Literal:
        choices = {choice: choice for choice in get_args(kind)}
        return _Scalar("|".join(choices), f"one of {', '.join(choices)}", choices.__getitem__)
    return _SIZE if kind is int and declaration_of(field).bounds is not PORT else _SCALARS[kind]


def _type_of(field: Field[Any]) -> Any:
    """Returns the field's type without its `| None`."""
    if get_origin(field.type) not in (Union, UnionType):
        return field.type
    (kind,) = (each for each in get_args(field.type) if each is not NoneType)
    return kind


def _flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")

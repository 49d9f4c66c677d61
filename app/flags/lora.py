"""Reads `--lora-modules` as vLLM spells it."""

import json

from headrace.app.flags.values import read_object
from headrace.engine.errors import StartupError

FLAG = "--lora-modules"


def is_module(word: str) -> bool:
    return "=" in word or word.lstrip().startswith("{")


def modules_as_object(words: list[str]) -> str:
    """From words that are each NAME=PATH or vLLM's JSON, to one JSON object of paths by name."""
    modules: dict[str, str] = {}
    for word in words:
        for name, path in _read(word).items():
            if modules.setdefault(name, path) != path:
                raise StartupError(f"{FLAG} has two adapters named {name}")
    return json.dumps(modules)


def _read(word: str) -> dict[str, str]:
    if not word.lstrip().startswith("{"):
        name, _, path = word.partition("=")
        if not (name and path):
            raise StartupError(f"{FLAG} takes NAME=PATH for each adapter, not {word}")
        return {name: path}
    given = read_object(word, FLAG)
    return {str(given["name"]): given["path"]} if {"name", "path"} <= given.keys() else given

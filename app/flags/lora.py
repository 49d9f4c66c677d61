"""Reads `--lora-modules` as vLLM spells it."""

from headrace.app.flags.values import read_object
from headrace.engine.errors import StartupError

_FLAG = "--lora-modules"


def is_module(word: str) -> bool:
    return "=" in word or word.lstrip().startswith("{")


def read_modules(words: list[str]) -> dict[str, str]:
    """Returns the adapters' paths by name, from words that are each NAME=PATH or JSON."""
    modules: dict[str, str] = {}
    for word in words:
        for name, path in _read(word).items():
            if modules.setdefault(name, path) != path:
                raise StartupError(f"{_FLAG} has two adapters named {name}")
    return modules


def _read(word: str) -> dict[str, str]:
    if not word.lstrip().startswith("{"):
        name, _, path = word.partition("=")
        if not (name and path):
            raise StartupError(f"{_FLAG} takes NAME=PATH for each adapter, not {word}")
        return {name: path}
    given = read_object([word], _FLAG)
    return {str(given["name"]): given["path"]} if {"name", "path"} <= given.keys() else given

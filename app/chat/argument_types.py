"""Arguments that are written without quotes: only the tool's schema tells 7 from "7"."""

from collections.abc import Mapping
from typing import Any

import orjson
from pydantic_core import from_json, to_json

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANY_TYPE = frozenset(_JSON_TYPES.values())
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_MOST_NODES = 64  # references may form a cycle


def argument_types(parameters: Mapping[str, Any] | None, name: str) -> frozenset[str]:
    """The JSON types that this argument may have; an integer is a number."""
    root = parameters or {}
    found: set[str] = set()
    pending = [_child(root.get("properties"), name)]
    for _ in range(_MOST_NODES):
        if not pending:
            return frozenset(found)
        match pending.pop():
            case {"type": str(kind)} | {"type": [str(kind)]}:
                found.add("number" if kind == "integer" else kind)
            case {"type": list(kinds)}:
                pending += [{"type": kind} for kind in kinds]
            case {"enum": list(values)}:
                found |= {_JSON_TYPES[type(value)] for value in values}
            case {"const": value}:
                found.add(_JSON_TYPES[type(value)])
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
                pending += options
            case {"$ref": str(pointer)}:
                pending.append(resolve(root, pointer))
            case _:
                break
    return ANY_TYPE


def resolve(root: Mapping[str, Any], pointer: str) -> Any:
    """Returns the part of a schema that a `$ref` points to, or None."""
    target: Any = root
    for step in pointer.split("/")[1:]:
        target = _child(target, step)
    return target


def as_json(text: str, types: frozenset[str]) -> str:
    """The text as a value of one of these types; failing that, as a string."""
    try:
        value = from_json(_PYTHON_WORDS.get(text.strip(), text), allow_inf_nan=False)
    except ValueError:
        value = text
    fits = "string" not in types or _JSON_TYPES[type(value)] in types - {"string"}
    return to_json(value, inf_nan_mode="null").decode() if fits else orjson.dumps(text).decode()


def _child(node: object, name: str) -> Any:
    return node.get(name) if isinstance(node, Mapping) else None

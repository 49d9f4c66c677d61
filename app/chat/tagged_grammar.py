"""The structural tag for arguments that stand between tags, where tags can express their schema."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from headrace.app.chat.argument_types import argument_types
from headrace.app.chat.tool_formats import ArgumentTags

Node = dict[str, Any]

_NOTES = {"title", "description", "default", "examples", "$schema", "$comment", "deprecated"}
_DEFINITIONS = {"$defs", "definitions"}
_DEFINED = tuple(f"#/{key}/" for key in _DEFINITIONS)
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"} | _NOTES | _DEFINITIONS
_OPTIONAL_STRING = {"anyOf": [{"type": "string"}, {"type": "null"}]}
_ANY_TEXT = {"type": "any_text"}
_NOTHING = {"type": "const_string", "value": ""}


def tagged_arguments(
    schema: Mapping[str, Any], tags: ArgumentTags, as_node: Callable[[Node], Node]
) -> Node | None:
    """The arguments in the schema's order. None if only JSON can hold them to the schema.

    `as_node` makes the node for a JSON value from its schema.
    """
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return None
    if schema.keys() - _PLAIN_OBJECT or not all(str(name) in properties for name in required):
        return None
    if schema.get("additionalProperties"):
        return None
    elements: list[Node] = [_NOTHING]
    needed = set(map(str, required))
    for name in properties:
        if (content := _value(schema, name, as_node)) is None:
            return None
        tag = _argument(f"{tags.key}{name}{tags.value}", content, tags.end)
        elements.append(tag if name in needed else {"type": "or", "elements": [tag, _NOTHING]})
    return {"type": "sequence", "elements": elements}


def any_arguments(tags: ArgumentTags) -> Node:
    """Any number of them, with any names and values."""
    name = {"type": "regex", "pattern": r"[^<>\n]{1,256}"}
    rest = _argument(tags.value, _ANY_TEXT, tags.end)
    content = {"type": "sequence", "elements": [name, rest]}
    each = {"begin": tags.key, "content": content, "end": ""}
    return {"type": "tags_with_separator", "tags": [each], "separator": ""}


def _argument(begin: str, content: Node, end: str) -> Node:
    if content is not _ANY_TEXT:
        return {"type": "tag", "begin": begin, "content": content, "end": end}
    # Free text ends where the parser ends it: at the tag, whatever white space is around.
    closed = {"type": "tag", "begin": begin, "content": content, "end": end.strip()}
    return {"type": "sequence", "elements": [closed, _text(end[len(end.rstrip()) :])]}


def _value(schema: Mapping[str, Any], name: str, as_node: Callable[[Node], Node]) -> Node | None:
    own = schema["properties"][name]
    if not isinstance(own, dict):
        return None
    types = argument_types(schema, name)
    if "string" not in types:
        if not any(_references(own)):
            return as_node(own)
        # The value becomes a root of its own, where only the definitions keep their addresses.
        alone = own | {key: schema[key] for key in _DEFINITIONS & schema.keys()}
        movable = all(pointer.startswith(_DEFINED) for pointer in _references(alone))
        return as_node(alone) if movable else None
    rules = {key: value for key, value in own.items() if key not in _NOTES}
    if rules in ({"type": "string"}, {"type": ["string", "null"]}, _OPTIONAL_STRING):
        return _ANY_TEXT
    options = rules.get("enum")
    if types == {"string"} and rules.keys() <= {"type", "enum"} and isinstance(options, list):
        return {"type": "or", "elements": [_text(option) for option in options]}
    return None


def _references(schema: Node) -> Iterator[str]:
    pending: list[Any] = [schema]
    while pending:
        match pending.pop():
            case dict(node):
                if isinstance(pointer := node.get("$ref"), str):
                    yield pointer
                pending += node.values()
            case list(nodes):
                pending += nodes


def _text(value: str) -> Node:
    return {"type": "const_string", "value": value}

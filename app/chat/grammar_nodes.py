"""Builds the nodes of a structural tag, which is how a grammar is handed to the engine."""

from typing import Any

Node = dict[str, Any]

ANY_TEXT: Node = {"type": "any_text"}


def text(value: str) -> Node:
    return {"type": "const_string", "value": value}


def regex(pattern: str) -> Node:
    return {"type": "regex", "pattern": pattern}


def either(*options: Node) -> Node:
    return options[0] if len(options) == 1 else {"type": "or", "elements": options}


def optional(content: Node) -> Node:
    return {"type": "optional", "content": content}


def sequence(*elements: Node, separator: str = "") -> Node:
    """The separator stands between those elements that are there."""
    node = {"type": "sequence", "elements": elements or [text("")]}
    return node | {"separator": separator} if separator and elements else node


def repeat(content: Node, separator: str, least: int = 0, most: int = -1) -> Node:
    return {"type": "repeat", "content": content, "separator": separator, "min": least, "max": most}


def tag(begin: str, content: Node, end: str) -> Node:
    return {"type": "tag", "begin": begin, "content": content, "end": end}

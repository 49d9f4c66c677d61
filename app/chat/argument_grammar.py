"""The grammar of arguments that are no JSON object, from their schema and their format."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from headrace.app.chat.argument_types import argument_types, resolve
from headrace.app.chat.grammar_nodes import (
    ANY_TEXT,
    Node,
    either,
    optional,
    regex,
    repeat,
    sequence,
    tag,
    text,
)
from headrace.app.chat.reply_format import ArgumentFormat, CallFormat

Schema = dict[str, Any]

_DEFINITIONS = {"$defs", "definitions"}
_DEFINED = tuple(f"#/{key}/" for key in _DEFINITIONS)
_NOTES = {"title", "description", "default", "examples", "$schema", "$comment", "deprecated"}
_OBJECT = {"type", "properties", "required", "additionalProperties"}
_ARRAY = {"type", "items", "minItems", "maxItems"}
_ANY_KINDS = ("string", "number", "boolean", "null", "array", "object")
_ANY_KEY = r"[A-Za-z_$][A-Za-z0-9_$.-]{0,63}"
_BEYOND_LEXER = re.compile(r"\(\?[^:]|\\[bBAZk1-9]|(?<![\[\\])\^|(?<!\\)\$")
_MOST_NODES = 2000  # references may form a cycle, or double at each step
_MOST_ITEMS = 1000
_DEEPEST = 8
_DEEPEST_UNTYPED = 2  # each level doubles the grammar


class _JsonOnlyError(Exception):
    """Only JSON can be held to this part of a schema."""


class ArgumentGrammar:
    """Writes for one tool. Where its format cannot express a schema, JSON takes the value's place.

    Between tags a string has no quotes, so there JSON takes the place of all the arguments.
    """

    def __init__(self, calls: CallFormat, root: Schema, as_json: Callable[[Schema], Node]) -> None:
        """`as_json` makes the node for a JSON value from its schema."""
        assert calls.arguments is not None
        self._form: ArgumentFormat = calls.arguments
        self._sorted = calls.sorted_keys
        self._root = root
        self._as_json = as_json
        self._nodes = 0

    def write(self) -> Node:
        try:
            return self._members(_rules(self._root), 0)
        except (_JsonOnlyError, RecursionError):
            return self._as_json(self._root)

    def _members(self, schema: Schema, depth: int) -> Node:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if schema.keys() - _OBJECT or not (isinstance(properties, dict) and type(required) is list):
            raise _JsonOnlyError
        if not all(str(name) in properties for name in required):
            raise _JsonOnlyError
        if "properties" not in schema and (other := schema.get("additionalProperties", True)):
            member = sequence(text(self._form.key), regex(_ANY_KEY), self._assigned(other, depth))
            if not (self._form.quote or other is True):  # a parser could not tell its type
                raise _JsonOnlyError
            return repeat(member, self._form.separator)
        members, needed = [], set(map(str, required))
        for name in sorted(properties, key=str.lower) if self._sorted else properties:
            if self._form.key and not re.fullmatch(r'[^\s<>"](?:[^\n<>"]{0,200}[^\s<>"])?', name):
                raise _JsonOnlyError
            label = self._form.label(name, text=False).removesuffix(self._form.assign)
            member = sequence(text(label), self._assigned(properties[name], depth, name))
            members.append(member if name in needed else optional(member))
        return sequence(*members, separator=self._form.separator)

    def _assigned(self, schema: Any, depth: int, name: str | None = None) -> Node:
        """What follows an argument's name."""
        form = self._form
        if not form.end:
            return sequence(text(form.assign), self._literal(schema, depth))
        if form.quote:
            return tag(form.assign, self._json(schema), form.end)
        if name is not None and "string" not in argument_types(self._root, name):
            return tag(form.assign, either(self._json(schema), *self._words(schema)), form.end)
        nodes = []
        for option in self._options(schema):
            if option.get("type") == "string":
                close = form.end.rstrip()
                value = self._text_through(form.assign_text or form.assign, option, close)
                nodes += [sequence(value, text(form.end.removeprefix(close)))]
            elif form.assign_text or (option.keys() == {"type"} and option["type"] != "integer"):
                value = either(self._json(option), *self._words(option))
                nodes.append(tag(form.assign, value, form.end))
            else:  # free text could be read as such a value, and break its rules
                raise _JsonOnlyError
        return either(*nodes)

    def _literal(self, schema: Any, depth: int) -> Node:
        try:
            return either(*(self._one_literal(option, depth) for option in self._options(schema)))
        except _JsonOnlyError:
            return self._json(schema)

    def _one_literal(self, schema: Schema, depth: int) -> Node:
        form, kind = self._form, schema.get("type")
        if kind == "string" and not form.escapes:
            return self._text_through(form.quote, schema, form.quote)
        if kind == "string":  # a string in JSON's double quotes is a literal too
            return either(self._json(schema), *self._own_quotes(schema))
        deepest = _DEEPEST_UNTYPED if schema.keys() == {"type"} else _DEEPEST
        if form.nested and kind == "object" and depth < deepest:
            return tag("{", self._members(schema, depth + 1), "}")
        if form.nested and kind == "array" and depth < deepest and schema.keys() <= _ARRAY:
            least, most = schema.get("minItems", 0), schema.get("maxItems", -1)
            if not all(type(count) is int and count <= _MOST_ITEMS for count in (least, most)):
                raise _JsonOnlyError
            item = self._literal(schema.get("items", True), depth + 1)
            return tag("[", repeat(item, form.separator, least, most), "]")
        return either(self._json(schema), *([] if depth else self._words(schema)))

    def _own_quotes(self, schema: Schema) -> list[Node]:
        quote = self._form.quote
        if schema.keys() == {"type"}:
            return [regex(rf"{quote}(?:[^{quote}\\\n\r]|\\[\\{quote}nrt])*{quote}")]
        if choices := _choices(schema):
            return [text(self._form.value(choice)) for choice in choices]
        try:
            return [tag(quote, regex(_pattern(schema)) | {"excludes": ["\\", "\n"]}, quote)]
        except _JsonOnlyError:
            return []

    def _text_through(self, begin: str, schema: Schema, end: str) -> Node:
        """A string in which nothing is escaped, so that it cannot hold `end`."""
        if choices := _choices(schema):
            if any(end in choice for choice in choices):
                raise _JsonOnlyError
            return either(*(text(f"{begin}{choice}{end}") for choice in choices))
        if schema.keys() == {"type"}:
            return tag(begin, ANY_TEXT, end)
        return tag(begin, regex(_pattern(schema)) | {"excludes": [end]}, end)

    def _options(self, schema: Any) -> list[Schema]:
        """Splits a schema into alternatives that have one type each."""
        self._nodes += 1
        if self._nodes > _MOST_NODES or not (schema is True or isinstance(schema, dict)):
            raise _JsonOnlyError
        rules = {} if schema is True else _rules(schema)
        if "const" in rules:
            rules["enum"] = [rules.pop("const")]
        match rules:
            case {"$ref": str(pointer)} if len(rules) == 1 and self._nodes < _MOST_NODES // 10:
                return self._options(resolve(self._root, pointer))
            case {"anyOf": [_, *_] as options} if len(rules) == 1:
                return [option for one in options for option in self._options(one)]
            case {"enum": [_, *_] as values} if rules.keys() <= {"enum", "type"}:
                texts = [value for value in values if isinstance(value, str)]
                others = [value for value in values if not isinstance(value, str | None)]
                found: list[Schema] = [{"type": "string", "enum": texts}] if texts else []
                found += [{"enum": others}] if others else []
                return found + ([{"type": "null"}] if None in values else [])
            case {"type": [_, *_] as kinds}:
                return [{"type": k} if k == "null" else rules | {"type": k} for k in kinds]
            case {"type": str()}:
                return [rules]
        if rules:
            raise _JsonOnlyError
        return [{"type": kind} for kind in _ANY_KINDS]

    def _words(self, schema: Any) -> list[Node]:
        """Python's spellings of those values of the schema that JSON spells otherwise."""
        try:
            options = self._options(schema) if self._form.python else []
        except _JsonOnlyError:
            return []
        words = ["True", "False"] if {"type": "boolean"} in options else []
        return [text(word) for word in words + (["None"] if {"type": "null"} in options else [])]

    def _json(self, schema: Any) -> Node:
        """The value becomes a root of its own, where only the definitions keep their addresses."""
        if not isinstance(schema, dict):
            schema = {} if schema is True else {"not": {}}
        if any(_references(schema)):
            schema = schema | {key: self._root[key] for key in _DEFINITIONS & self._root.keys()}
            if not all(pointer.startswith(_DEFINED) for pointer in _references(schema)):
                raise _JsonOnlyError
        return self._as_json(schema)


def _rules(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key not in _NOTES | _DEFINITIONS}


def _choices(schema: Schema) -> list[str]:
    values = schema.get("enum") if schema.keys() == {"type", "enum"} else None
    return [value for value in values if isinstance(value, str)] if type(values) is list else []


def _pattern(schema: Schema) -> str:
    """Returns a regular expression for whole strings that fit the schema."""
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if schema.keys() <= {"type", "minLength", "maxLength"}:
        return f"(?s:.{{{least},{most}}})"
    if schema.keys() != {"type", "pattern"} or not isinstance(pattern := schema["pattern"], str):
        raise _JsonOnlyError
    inner = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
    try:
        re.compile(inner)
    except (re.error, RecursionError, OverflowError) as error:
        raise _JsonOnlyError from error
    if _BEYOND_LEXER.search(inner):
        raise _JsonOnlyError
    before = "" if pattern.startswith("^") else "(?s:.*)"
    return f"{before}(?:{inner}){'(?s:.*)' if pattern.endswith(inner) else ''}"


def _references(schema: Schema) -> Iterator[str]:
    pending: list[Any] = [schema]
    while pending:
        match pending.pop():
            case dict(node):
                if isinstance(pointer := node.get("$ref"), str):
                    yield pointer
                pending += node.values()
            case list(nodes):
                pending += nodes

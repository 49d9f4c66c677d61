"""Each kind of `Grammar` as Lark, structural tags in both of their published shapes included."""

import json
from typing import Any, TypeVar

from headrace.engine.decoding.grammar_lark import ANY_TEXT, LarkWriter
from headrace.engine.params import Grammar, Reasoning

_T = TypeVar("_T")
_MOST_REPEATS = 1000
_JSON_NAMES = {
    str: "a string",
    int: "a whole number",
    list: "a list",
    dict: "an object",
    bool: "true or false",
}


def write_grammar(writer: LarkWriter, grammar: Grammar, reasoning: Reasoning | None) -> str:
    answer = _answer(writer, grammar)
    if reasoning is None:
        return answer
    gap = writer.regex(r"\n{1,2}")
    thought = f"{writer.text_through(reasoning.end)} {gap}?"
    if reasoning.opened:
        return f"{thought} {answer}"
    return f"({writer.marker(reasoning.start)} {thought})? {answer}"


def _answer(writer: LarkWriter, grammar: Grammar) -> str:
    match grammar.kind:
        case "json":
            return writer.json_schema(json.loads(grammar.source), strict=grammar.strict)
        case "json_object":
            return writer.json_schema({"type": "object"})
        case "regex":
            return writer.regex(grammar.source)
        case "choice":
            return writer.choice(_items({"choice": json.loads(grammar.source)}, "choice", str))
        case "grammar":
            return writer.grammar(grammar.source)
        case "structural_tag":
            return _Formats(writer).write(_as_format(json.loads(grammar.source)), last=True)
    raise ValueError(f"there is no kind of grammar called {grammar.kind!r}")


def _as_format(tag: object) -> dict[str, Any]:
    """The shape with `structures` and `triggers` is a special case of the one with `format`."""
    if not isinstance(tag, dict):
        raise ValueError("a structural tag must be an object")
    if tag.get("format") is not None:
        return _field(tag, "format", dict)
    tags = [
        structure | {"content": {"type": "json_schema", "json_schema": structure.get("schema")}}
        for structure in _items(tag, "structures", dict)
    ]
    return {"type": "triggered_tags", "triggers": tag.get("triggers"), "tags": tags}


class _Formats:
    """`last` says that nothing follows a format; only then can it end in free text."""

    def __init__(self, writer: LarkWriter) -> None:
        self._writer = writer

    def write(self, node: dict[str, Any], *, last: bool = False) -> str:
        writer = self._writer
        match node.get("type"):
            case "const_string":
                return writer.literal(_field(node, "value", str))
            case "json_schema" if node.get("style") in (None, "json"):
                strict = _field(node, "strict", bool, True)
                return writer.json_schema(node.get("json_schema"), strict=strict)
            case "regex" if not node.get("excludes"):
                return writer.regex(_field(node, "pattern", str))
            case "grammar":
                return writer.grammar(_field(node, "grammar", str))
            case "any_text":
                return _free_text(node, last)
            case "optional" | "repeat":
                return self._repeated(node)
            case "sequence":
                return self._sequence(node, last)
            case "or":
                options = _items(node, "elements", dict)
                return writer.either([self.write(option, last=last) for option in options])
            case "tag":
                return self._tag(node)
            case "triggered_tags":
                return self._triggered(node, last)
            case "tags_with_separator":
                return self._separated(node)
        raise ValueError(f"the format {node.get('style') or node.get('type')!r} is not supported")

    def _tag(self, tag: dict[str, Any], written: int = 0) -> str:
        """Without the first `written` characters of its beginning."""
        writer, content, end = self._writer, _field(tag, "content", dict), _field(tag, "end", str)
        begin = writer.literal(_field(tag, "begin", str)[written:])
        if end and content.get("type") == "any_text" and not content.get("excludes"):
            return writer.rule(f"{begin} {writer.text_through(end)}")
        if end and content.get("type") == "regex" and content.get("excludes"):
            excluded = [end, *_items(content, "excludes", str)]
            body = writer.regex_without(_field(content, "pattern", str), excluded)
            return writer.rule(f"{begin} {writer.text_through(end, body)}")
        return writer.rule(f"{begin} {self.write(content)} {writer.literal(end)}")

    def _sequence(self, node: dict[str, Any], last: bool) -> str:
        """A separator stands between those elements that are there."""
        writer, elements = self._writer, _items(node, "elements", dict)
        if not (separator := _field(node, "separator", str, "")):
            *head, tail = elements
            return writer.rule(" ".join([*map(self.write, head), self.write(tail, last=last)]))
        first = rest = '""'  # the elements from here on: before any has been written, and after
        for element in reversed(elements):
            skippable = element.get("type") == "optional"
            item = self.write(_field(element, "content", dict) if skippable else element)
            first = writer.either([f"{item} {rest}", *([first] if skippable else [])])
            rest = writer.rule(f"({writer.literal(separator)} {item}){'?' * skippable} {rest}")
        return first

    def _repeated(self, node: dict[str, Any]) -> str:
        writer, least = self._writer, _field(node, "min", int, 0)
        most = 1 if node["type"] == "optional" else _field(node, "max", int, -1)
        if not 0 <= least <= (least if most == -1 else most) <= _MOST_REPEATS:
            raise ValueError(f"`min` and `max` must be in order, and at most {_MOST_REPEATS}")
        item = writer.rule(self.write(_field(node, "content", dict)))
        if most == 0:
            return '""'
        more = writer.rule(f"{writer.literal(_field(node, 'separator', str, ''))} {item}")
        count = f"{{{max(least - 1, 0)},{most - 1 if most > 0 else ''}}}"
        some = writer.rule(item if most == 1 else f"{item} {more}{count}")
        return some if least else writer.rule(f"{some}?")

    def _triggered(self, node: dict[str, Any], last: bool) -> str:
        writer, tags = self._writer, _items(node, "tags", dict)
        rests: dict[str, list[str]] = {trigger: [] for trigger in _items(node, "triggers", str)}
        for tag in tags:
            begin = _field(tag, "begin", str)
            fitting = [trigger for trigger in rests if trigger and begin.startswith(trigger)]
            if len(fitting) != 1:
                raise ValueError(f"exactly one trigger must be a prefix of {begin!r}")
            rests[fitting[0]].append(self._tag(tag, len(fitting[0])))
        tails = {trigger: writer.either(found) for trigger, found in rests.items() if found}
        once = _field(node, "stop_after_first", bool, False)
        first = ""
        if _field(node, "at_least_one", bool, False):
            first = writer.either([f"{writer.literal(t)} {tail}" for t, tail in tails.items()])
            if once:
                return first
        text = _free_text(node, last)
        later = writer.either([f"{writer.text_through(t)} {tail}" for t, tail in tails.items()])
        return writer.either([later, text]) if once else writer.rule(f"{first} {later}* {text}")

    def _separated(self, node: dict[str, Any]) -> str:
        writer = self._writer
        tags = tag = writer.either([self._tag(tag) for tag in _items(node, "tags", dict)])
        if not _field(node, "stop_after_first", bool, False):
            tags = writer.rule(f"{tag} ({writer.literal(_field(node, 'separator', str))} {tag})*")
        return tags if _field(node, "at_least_one", bool, False) else writer.rule(f"{tags}?")


def _free_text(node: dict[str, Any], last: bool) -> str:
    if node.get("excludes"):
        raise ValueError("`excludes` is not supported")
    if not last:
        raise ValueError("free text must come last, or be the content of a tag with an `end`")
    return ANY_TEXT


def _field(node: dict[str, Any], name: str, kind: type[_T], default: _T | None = None) -> _T:
    value = default if node.get(name) is None else node[name]
    if not isinstance(value, kind):
        raise ValueError(f"`{name}` must be {_JSON_NAMES[kind]}")
    return value


def _items(node: dict[str, Any], name: str, kind: type[_T]) -> list[_T]:
    items = _field(node, name, list)
    if not items or not all(isinstance(item, kind) for item in items):
        raise ValueError(f"`{name}` must hold at least one item, each {_JSON_NAMES[kind]}")
    return items

"""The grammar that keeps tool calls valid, written as a structural tag."""

import json
from typing import Any

from headrace.app.chat.conversation import Conversation, Tool
from headrace.app.chat.custom_tools import INPUT
from headrace.app.chat.quoted_grammar import quoted_grammar
from headrace.app.chat.tagged_grammar import any_arguments, tagged_arguments
from headrace.app.chat.tool_formats import ToolFormat
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import Grammar

_Node = dict[str, Any]

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_NOT_A_BARE_CALL = r"""
start: TEXT
TEXT: /(?s:.*)/ & ~/\s*\{\s*"(name|type)"(?s:.*)/
"""


def tool_grammar(
    conversation: Conversation, layout: ToolFormat, answer: Grammar | None
) -> Grammar | None:
    """A reply is calls, or else an `answer`. None where the model may write as it likes."""
    tools, choice = conversation.callable_tools, conversation.tool_choice
    forced = choice.mode == "required"
    if not tools:
        return answer
    promised = choice.json_only or not choice.parallel or any(tool.strict for tool in tools)
    if not (forced or promised or answer):
        return None
    calls = {
        "type": "tags_with_separator",
        "tags": [_call(tool, layout, forced, beside_json=answer is not None) for tool in tools],
        "separator": layout.separator,
        "at_least_one": True,
        "stop_after_first": layout.bare or not choice.parallel,
    }
    marked = {
        "type": "tag",
        "begin": layout.marker,
        "content": _sequence(_opening(layout), calls, _closing(layout, choice.parallel)),
        "end": "",
    }
    options: list[_Node] = [marked, calls] if layout.bare else [marked]
    if not forced and answer is not None:
        options.append(answer_node(answer))
    elif not forced and layout.bare:
        options.append({"type": "grammar", "grammar": _NOT_A_BARE_CALL})
    elif not forced:
        triggered = {"triggers": [layout.marker], "tags": [marked], "stop_after_first": True}
        options = [{"type": "triggered_tags", **triggered}]
    source = json.dumps({"format": {"type": "or", "elements": options}}, ensure_ascii=False)
    param = "tools" if forced or answer is None else f"tools or {answer.param}"
    prefill = answer.prefill if answer and not forced else ""
    return Grammar("structural_tag", source, param, prefill=prefill)


def _call(tool: Tool, layout: ToolFormat, forced: bool, *, beside_json: bool) -> _Node:
    arguments = _arguments(tool, layout, forced)
    if not (layout.bare and beside_json):
        return {"begin": layout.head(tool.name), "content": arguments, "end": layout.tail}
    # The lexer never backs up, so while a call and an answer read alike they must be cut alike.
    name, rest = json.dumps(tool.name, ensure_ascii=False), f'"{layout.arguments_key}"'
    head = map(_text, ['"name"', ":", " ", name, ",", " ", rest, ":", " "])
    return {"begin": "{", "content": _sequence(*head, arguments), "end": "}"}


def _arguments(tool: Tool, layout: ToolFormat, forced: bool) -> _Node:
    def as_node(schema: _Node) -> _Node:
        return {"type": "json_schema", "json_schema": schema, "strict": tool.strict}

    if tool.grammar is not None:
        text = {"type": "grammar", "grammar": quoted_grammar(tool.grammar)}
        return _sequence(_text(f'{{"{INPUT}": "'), text, _text('"}'))
    if not (tool.strict or forced):
        return any_arguments(layout.tags) if layout.tags else as_node({"type": "object"})
    schema = {**(tool.parameters or _NO_ARGUMENTS), "type": "object"}
    # A parser of tags reads a JSON object in their place too.
    return (layout.tags and tagged_arguments(schema, layout.tags, as_node)) or as_node(schema)


def _opening(layout: ToolFormat) -> _Node:
    """Some models of a family put a space before the opening bracket."""
    if not layout.opening.strip():
        return _text(layout.opening)
    return {"type": "or", "elements": [_text(layout.opening), _text(f" {layout.opening}")]}


def _closing(layout: ToolFormat, parallel: bool) -> _Node:
    """A model that begins a new line to go on in prose must not be held to another call."""
    if not (parallel and layout.separator.startswith(f"{layout.closing}\n")):
        return _text(layout.closing)
    return {"type": "or", "elements": [_text(layout.closing + "\n" * n) for n in range(3)]}


def answer_node(answer: Grammar) -> _Node:
    if answer.kind == "json_object":
        return {"type": "json_schema", "json_schema": {"type": "object"}}
    if answer.kind == "regex":
        return {"type": "regex", "pattern": answer.source}
    if answer.kind == "grammar":
        return {"type": "grammar", "grammar": answer.source}
    if answer.kind == "structural_tag":
        message = "a structural tag cannot be combined with tools unless tool_choice is none"
        raise InvalidRequestError(message, answer.param)
    try:
        value = json.loads(answer.source)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{answer.param} is not valid JSON", answer.param) from error
    if answer.kind == "choice":
        if not value:
            raise InvalidRequestError("choice must hold at least one string", answer.param)
        # Not as `const_string`s, in which the name of a special token stands for that token.
        options = " | ".join(json.dumps(option, ensure_ascii=False) for option in value)
        return {"type": "grammar", "grammar": f"start: {options}".replace("\x7f", r"\u007f")}
    return {"type": "json_schema", "json_schema": value, "strict": answer.strict}


def _text(value: str) -> _Node:
    return {"type": "const_string", "value": value}


def _sequence(*elements: _Node) -> _Node:
    return {"type": "sequence", "elements": elements}

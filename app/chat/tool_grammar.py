"""The grammar that holds a reply to its format and its calls to their schemas."""

import json
import re

from headrace.app.chat.argument_grammar import ArgumentGrammar, Schema
from headrace.app.chat.conversation import Conversation, Tool
from headrace.app.chat.custom_tools import INPUT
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
from headrace.app.chat.markup import ID, NAME
from headrace.app.chat.quoted_grammar import quoted_grammar
from headrace.app.chat.reply_format import CallFormat, ReplyFormat
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import Grammar

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def reply_grammar(
    conversation: Conversation, reply: ReplyFormat, answer: Grammar | None
) -> Grammar | None:
    """A reply is calls, or else an `answer`. None where the model may write as it likes."""
    tools, choice, layout = conversation.callable_tools, conversation.tool_choice, reply.calls
    forced = choice.mode == "required"
    framed = reply.framed and not conversation.continue_final_message
    if not tools:
        # A structural tag speaks of the raw text, headers included.
        if not framed or (answer.kind == "structural_tag" if answer else not conversation.tools):
            return answer
    elif not (forced or answer or _promises(conversation, layout)):
        return None
    if not tools:
        node = _message(reply, answer)
    elif forced:
        node = _calls(conversation, layout)
    elif answer:
        calls = _calls(conversation, layout, beside_json=True)
        node = either(calls, _message(reply, answer) if framed else answer_node(answer))
    else:
        node = _text_or_calls(conversation, reply)
    source = json.dumps({"format": node}, ensure_ascii=False)
    if forced or answer is None:
        return Grammar("structural_tag", source, "tools")
    param = f"tools or {answer.param}" if tools else answer.param
    return Grammar("structural_tag", source, param, prefill=answer.prefill)


def _promises(conversation: Conversation, layout: CallFormat) -> bool:
    """Tells whether a call must keep a promise that its parser alone cannot."""
    choice = conversation.tool_choice
    json_only = choice.json_only and layout.arguments is None  # others are turned into JSON
    return json_only or not choice.parallel or any(t.strict for t in conversation.callable_tools)


def _message(reply: ReplyFormat, answer: Grammar | None) -> Node:
    start, end = reply.text_start, reply.text_end
    if answer is None:
        return either(tag(start, ANY_TEXT, end), sequence(text(start), ANY_TEXT))
    return sequence(text(start), answer_node(answer), optional(text(end)))


def _text_or_calls(conversation: Conversation, reply: ReplyFormat) -> Node:
    layout = reply.calls
    if reply.framed:
        starts = [reply.text_start, *(s for s in reply.other_text_starts if ID not in s)]
        preamble = either(*(tag(start, ANY_TEXT, reply.text_end) for start in starts))
        if conversation.continue_final_message:
            return either(ANY_TEXT, tag("", ANY_TEXT, reply.text_end))
        calls = sequence(optional(preamble), _calls(conversation, layout))
        return either(calls, _message(reply, None))
    if layout.marker:
        marked = tag(layout.marker, _after_marker(conversation, layout), "")
        triggered = {"triggers": [layout.marker], "tags": [marked], "stop_after_first": True}
        return {"type": "triggered_tags", **triggered}
    # With no marker, text is whatever does not begin as a call does.
    names = [tool.name for tool in conversation.callable_tools]
    before = re.findall(r'"\w+"|\S', layout.opening + layout.head.partition(NAME)[0])
    steps = [*before[:2]] if layout.before_object is not None else before
    call = r"\s*".join(["", *map(_escaped, steps), ""])
    call += "" if layout.before_object is not None else f"({'|'.join(map(_escaped, names))})"
    other = f"start: TEXT\nTEXT: /(?s:.*)/ & ~/{call}(?s:.*)/"
    return either(_calls(conversation, layout), {"type": "grammar", "grammar": other})


def _escaped(literal: str) -> str:
    return re.sub(r"[^\w\s]", lambda found: f"\\x{{{ord(found[0]):X}}}", literal)


def _calls(conversation: Conversation, layout: CallFormat, *, beside_json: bool = False) -> Node:
    lead = optional(text(layout.lead))
    if layout.marker and not layout.other_heads:
        return sequence(lead, text(layout.marker), _after_marker(conversation, layout))
    call = _call(conversation, layout, layout.heads, beside_json=beside_json)
    if layout.parallel and conversation.tool_choice.parallel:
        return sequence(
            lead, text(layout.opening), _several(call, layout.separator, layout.closing)
        )
    return sequence(lead, text(layout.opening), call, text(layout.closing))


def _after_marker(conversation: Conversation, layout: CallFormat) -> Node:
    head, separator = layout.head, layout.separator
    opening = text(rest := layout.opening.removeprefix(layout.marker))
    if rest.strip() == "[":  # some models of a family put a space before it
        opening = either(text("["), text(" ["))
    if not layout.opening:
        head = head.removeprefix(layout.marker)
    call = _call(conversation, layout, (head,))
    if not (layout.parallel and conversation.tool_choice.parallel):
        return sequence(opening, call, text(layout.closing))
    if not (layout.opening or layout.closing or separator.strip()):
        # A new line after a call must not hold the model to another one.
        call = sequence(call, either(*map(text, dict.fromkeys(["", "\n", "\n\n", separator]))))
        separator = ""
    separator += "" if layout.opening else layout.marker
    return sequence(opening, _several(call, separator, layout.closing))


def _several(call: Node, separator: str, closing: str) -> Node:
    """The lexer never backs up, so a separator must not be the mere beginning of the closing."""
    if separator and closing.startswith(separator):
        call = sequence(call, text(separator))
        separator, closing = "", closing.removeprefix(separator)
    return sequence(repeat(call, separator, 1), text(closing))


def _call(
    conversation: Conversation,
    layout: CallFormat,
    heads: tuple[str, ...],
    *,
    beside_json: bool = False,
) -> Node:
    """Tools whose arguments are free share one grammar of them."""
    forced = conversation.tool_choice.mode == "required"
    tools = conversation.callable_tools
    groups = [[tool] for tool in tools if tool.strict or forced]
    groups += filter(None, [[tool for tool in tools if not (tool.strict or forced)]])
    options = []
    for group in groups:
        named = [head.replace(NAME, tool.name) for tool in group for head in heads]
        if beside_json and layout.before_object == "":
            # The lexer never backs up, so while a call and an answer read alike they are cut alike.
            begins = [sequence(*map(text, re.findall(r'"[^"]*"|<[^>]*>|.', h))) for h in named]
        else:
            begins = [_with_id(head, layout) for head in named]
        arguments = _arguments(group[0], layout, free=not (group[0].strict or forced))
        options.append(sequence(either(*begins), arguments))
    return sequence(either(*options), _with_id(layout.tail, layout))


def _with_id(markup: str, layout: CallFormat) -> Node:
    before, found, after = markup.partition(ID)
    if not found:
        return text(markup)
    call_id = regex("[0-9]{1,4}" if layout.numbered else "[A-Za-z0-9]{9}")
    return sequence(text(before), call_id, _with_id(after, layout))


def _arguments(tool: Tool, layout: CallFormat, *, free: bool) -> Node:
    def as_json(schema: Schema) -> Node:
        return {"type": "json_schema", "json_schema": schema, "strict": tool.strict}

    form = layout.arguments
    if tool.grammar is not None:
        quoted = {"type": "grammar", "grammar": quoted_grammar(tool.grammar)}
        if form and not form.end:
            return tag(f'{form.label(INPUT, text=True)}"', quoted, '"')
        return tag(f'{{"{INPUT}": "', quoted, '"}')
    schema = {**({} if free else tool.parameters or _NO_ARGUMENTS), "type": "object"}
    if form:
        return ArgumentGrammar(layout, schema, as_json).write()
    if layout.sorted_keys and isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = dict(sorted(properties.items()))
    return as_json(schema)


def answer_node(answer: Grammar) -> Node:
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

"""Reshapes a conversation into the plain data that one particular template understands."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from headrace.app.chat.conversation import Message, Part, Tool, ToolCall
from headrace.app.chat.tool_formats import ToolFormat

Entry = dict[str, Any]  # a message as templates see it; `content` is a list of parts until the end

_ACKNOWLEDGEMENT = "Noted."  # the assistant's turn between a tool's result and the user's words


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    """What a template was seen to do, and so what it is given."""

    tool_format: ToolFormat
    renders_tools: bool = True  # their definitions
    renders_calls: bool = True  # and their results
    renders_system: bool = True
    takes_strings: bool = True  # as content; otherwise only lists of parts
    alternates: bool = False  # the user speaks first, and nobody twice in a row
    one_system: bool = False  # at the start
    one_call: bool = False  # in a message, with no text beside it
    one_message: bool = False


def as_entry(message: Message, layout: ToolFormat) -> Entry:
    entry: Entry = {"role": message.role, "content": _content(message.parts)}
    if message.calls:
        entry["tool_calls"] = [_call(call, layout) for call in message.calls]
    if message.reasoning:
        entry["reasoning_content"] = message.reasoning
    if message.call_id is not None:
        entry["tool_call_id"] = _call_id(message.call_id, layout)
    if message.name is not None:
        entry["name"] = message.name
    return entry


def as_definition(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def adapt(
    entries: list[Entry],
    definitions: list[dict[str, Any]],
    traits: TemplateTraits,
    *,
    may_call: bool,
    continued: bool,
) -> list[Entry]:
    """The same conversation, in a shape of which this template will leave nothing out."""
    layout = traits.tool_format
    if not (traits.renders_tools and traits.renders_calls):
        entries = [_spell_out_calls(entry, layout) for entry in entries]
    elif layout.bare or traits.one_call:
        entries = _one_call_each(entries)
    if definitions and not traits.renders_tools:
        entries = _add_to_system(entries, _describe(definitions, layout, may_call))
    if not traits.renders_system:
        entries = [_as_user(entry) if entry["role"] == "system" else entry for entry in entries]
    elif traits.one_system:
        entries = _one_system(entries)
    entries = _alternate(entries) if traits.alternates else _join_users(entries)
    if traits.one_message:
        entries = _transcript(entries, continued=continued)
    return [entry | {"content": _settle(entry["content"], traits)} for entry in entries]


def _content(parts: Sequence[Part]) -> list[dict[str, str]]:
    return _merge([_text(part) if isinstance(part, str) else {"type": "image"} for part in parts])


def _merge(parts: list[dict[str, str]]) -> list[dict[str, str]]:
    merged: list[dict[str, str]] = []
    for is_text, run in groupby(parts, lambda part: "text" in part):
        alike = list(run)
        merged += [_text("".join(part["text"] for part in alike))] if is_text else alike
    return merged


def _settle(parts: list[dict[str, str]], traits: TemplateTraits) -> str | list[dict[str, str]]:
    if traits.takes_strings and all("text" in part for part in parts):
        return "".join(part["text"] for part in parts)
    return _merge(parts) or [_text("")]


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _call(call: ToolCall, layout: ToolFormat) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):  # a call that was cut short comes back as it went out
        arguments = call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": _call_id(call.id, layout), "type": "function", "function": function}


def _call_id(given: str, layout: ToolFormat) -> str:
    if layout.id_length is None or (len(given) == layout.id_length and given.isalnum()):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[: layout.id_length]


def _spell_out_calls(entry: Entry, layout: ToolFormat) -> Entry:
    """The generic rendering: a call or a result as the text of an ordinary message."""
    if entry["role"] == "tool":
        wrapped = [_text("<tool_response>\n"), *entry["content"], _text("\n</tool_response>")]
        return _as_user({"content": wrapped})
    if not (calls := [call["function"] for call in entry.get("tool_calls", ())]):
        return entry
    written = layout.write([(call["name"], _json(call["arguments"])) for call in calls])
    rest = {key: value for key, value in entry.items() if key != "tool_calls"}
    return _join([rest, {"content": [_text(written)]}])


def _add_to_system(entries: list[Entry], text: str) -> list[Entry]:
    added = {"role": "system", "content": [_text(text)]}
    if entries[0]["role"] == "system":
        return [_join([entries[0], added]), *entries[1:]]
    return [added, *entries]


def _describe(definitions: list[dict[str, Any]], layout: ToolFormat, may_call: bool) -> str:
    listed = "\n".join(_json(definition["function"]) for definition in definitions)
    usage = "Do not call any of them now. Answer directly."
    if may_call:
        usage = f"To call one, write {_form(layout)}. If none is needed, answer directly."
    return f"These functions are available:\n<tools>\n{listed}\n</tools>\n\n{usage}"


def _form(layout: ToolFormat) -> str:
    """In words, because a small model copies an example's placeholders as its arguments."""
    steps = [] if layout.bare else [layout.marker, layout.opening]
    if layout.around_name is None:
        steps.append(f'a JSON object with the keys "name" and "{layout.arguments_key}"')
    else:
        arguments = "its arguments as a JSON object"
        steps += [layout.around_name[0], "its name", layout.around_name[1], arguments, layout.tail]
    return ", then ".join(filter(None, map(str.strip, [*steps, layout.closing])))


def _one_call_each(entries: list[Entry]) -> list[Entry]:
    """For templates that refuse a message with several calls, or drop the text beside one."""
    split = []
    for entry in entries:
        calls = entry.get("tool_calls", ())
        if not calls or any(part.get("text") for part in entry["content"]):
            split.append({key: value for key, value in entry.items() if key != "tool_calls"})
        split += [{"role": "assistant", "content": [], "tool_calls": [call]} for call in calls]
    return split


def _as_user(entry: Entry) -> Entry:
    return {"role": "user", "content": entry["content"], "recast": True}


def _one_system(entries: list[Entry]) -> list[Entry]:
    """A later system message stays where it is, as the user's, so the cached prefix holds."""
    leading = next(
        (i for i, entry in enumerate(entries) if entry["role"] != "system"), len(entries)
    )
    rest = [_as_user(entry) if entry["role"] == "system" else entry for entry in entries[leading:]]
    return [_join(entries[:leading]), *rest] if leading else rest


def _runs(entries: list[Entry]) -> list[tuple[str, list[Entry]]]:
    return [(role, list(run)) for role, run in groupby(entries, lambda entry: entry["role"])]


def _join_users(entries: list[Entry]) -> list[Entry]:
    """A message that was recast as the user's joins the user's own beside it."""
    joined: list[Entry] = []
    for _, run in _runs(entries):
        joined += [_join(run)] if any("recast" in entry for entry in run) else run
    return joined


def _alternate(entries: list[Entry]) -> list[Entry]:
    turns: list[Entry] = []
    for role, run in _runs(entries):
        before = turns[-1]["role"] if turns else "system"
        if role == "assistant" and before == "system":
            turns.append({"role": "user", "content": []})
        elif role == "user" and before == "tool":
            turns.append({"role": "assistant", "content": [_text(_ACKNOWLEDGEMENT)]})
        apart = role == "tool" or any("tool_calls" in entry for entry in run)
        turns += run if apart else [_join(run)]
    return turns


def _transcript(entries: list[Entry], *, continued: bool) -> list[Entry]:
    """The last resort: all that was said, in one user message."""
    said = entries[:-1] if continued else entries
    lines = [{"content": [_text(f"{e['role'].capitalize()}: "), *e["content"]]} for e in said]
    return [_join([{"role": "user", "content": []}, *lines]), *entries[len(said) :]]


def _join(entries: list[Entry]) -> Entry:
    """The first, with the content of all as its paragraphs."""
    content: list[dict[str, str]] = []
    for entry in entries:
        if any(part.get("text") != "" for part in entry["content"]):
            content += [_text("\n\n"), *entry["content"]] if content else entry["content"]
    return entries[0] | {"content": content}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

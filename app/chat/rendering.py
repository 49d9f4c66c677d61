"""Reshapes a conversation into the plain data that one particular template understands."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headrace.app.chat.conversation import Message, Part, Tool, ToolCall
from headrace.app.chat.tool_formats import ToolFormat

Entry = dict[str, Any]  # a message as templates see it; `content` is a list of parts until the end


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    """What a template was seen to do."""

    tool_format: ToolFormat
    renders_tools: bool = True
    renders_system: bool = True
    takes_strings: bool = True  # as content; otherwise only lists of parts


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
) -> list[Entry]:
    """The same conversation, in a shape of which this template will leave nothing out."""
    if not traits.renders_tools:
        entries = _spell_out_tools(entries, definitions, traits.tool_format, may_call)
    elif traits.tool_format.bare:
        entries = _one_call_each(entries)
    if not traits.renders_system:
        entries = _join_users([_as_user(e) if e["role"] == "system" else e for e in entries])
    return [entry | {"content": _settle(entry["content"], traits)} for entry in entries]


def _content(parts: Sequence[Part]) -> list[dict[str, str]]:
    return _merge([_text(part) if isinstance(part, str) else {"type": "image"} for part in parts])


def _merge(parts: list[dict[str, str]]) -> list[dict[str, str]]:
    merged: list[dict[str, str]] = []
    for part in parts:
        if merged and "text" in part and "text" in merged[-1]:
            merged[-1] = _text(merged[-1]["text"] + part["text"])
        else:
            merged.append(part)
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
    except ValueError:  # a call that was cut short comes back as it went out
        arguments = call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": _call_id(call.id, layout), "type": "function", "function": function}


def _call_id(given: str, layout: ToolFormat) -> str:
    if layout.id_length is None or (len(given) == layout.id_length and given.isalnum()):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[: layout.id_length]


def _spell_out_tools(
    entries: list[Entry], definitions: list[dict[str, Any]], layout: ToolFormat, may_call: bool
) -> list[Entry]:
    """The generic rendering: definitions, calls and results as the text of ordinary messages."""
    spelled = []
    for entry in entries:
        if entry["role"] == "tool":
            wrapped = [_text("<tool_response>\n"), *entry["content"], _text("\n</tool_response>")]
            spelled.append(_as_user({"content": wrapped}))
        elif calls := [call["function"] for call in entry.get("tool_calls", ())]:
            written = layout.write([(call["name"], _json(call["arguments"])) for call in calls])
            rest = {key: value for key, value in entry.items() if key != "tool_calls"}
            spelled.append(_append(rest, [_text(written)]))
        else:
            spelled.append(entry)
    if definitions:
        if spelled[0]["role"] != "system":
            spelled.insert(0, {"role": "system", "content": []})
        spelled[0] = _append(spelled[0], [_text(_describe(definitions, layout, may_call))])
    return _join_users(spelled)


def _describe(definitions: list[dict[str, Any]], layout: ToolFormat, may_call: bool) -> str:
    listed = "\n".join(_json(definition["function"]) for definition in definitions)
    if may_call:
        example = layout.write([("the function's name", '{"a parameter": "its value"}')])
        usage = f"To call one, reply in this form:\n{example}\nIf none is needed, answer directly."
    else:
        usage = "Do not call any of them now. Answer directly."
    return f"These functions are available:\n<tools>\n{listed}\n</tools>\n\n{usage}"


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


def _join_users(entries: list[Entry]) -> list[Entry]:
    """Many templates insist that roles alternate, so a recast message joins its neighbours."""
    joined: list[Entry] = []
    for entry in entries:
        before = joined[-1] if joined else {"role": ""}
        if before["role"] == entry["role"] == "user" and "recast" in before | entry:
            joined[-1] = _append(before, entry["content"])
        else:
            joined.append(entry)
    return joined


def _append(entry: Entry, parts: list[dict[str, str]]) -> Entry:
    gap = [_text("\n\n")] if any(part.get("text") != "" for part in entry["content"]) else []
    return entry | {"content": [*entry["content"], *gap, *parts]}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

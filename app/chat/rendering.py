"""Reshapes a conversation into the plain data that one particular template understands."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from headrace.app.chat.conversation import Message, Part, Tool, ToolCall
from headrace.app.chat.markup import NAME
from headrace.app.chat.reply_format import CallFormat, ReplyFormat
from headrace.engine.params import Reasoning

Entry = dict[str, Any]  # a message as templates see it; `content` is a list of parts until the end
ThoughtPlace = Literal["reasoning_content", "reasoning", "thinking", "thought", "part", "content"]

# Stands in for what a template would refuse or drop, until `finish` puts that in its place.
_STAND_IN = f"z{secrets.token_hex(12)}z"
_CARRIED = re.compile(f"{_STAND_IN}(\\d+)x([0-9a-f]*){_STAND_IN}")


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    """What a template was seen to do, and so what it is given."""

    reply: ReplyFormat
    thought_place: ThoughtPlace = "reasoning_content"  # a message's key, or within its content
    call_ids: Literal["any", "nine characters", "named"] = "any"
    renders_tools: bool = True  # their definitions
    renders_calls: bool = True
    renders_results: bool = True
    renders_system: bool = True
    takes_strings: bool = True  # as content; otherwise only lists of parts
    text_arguments: bool = False  # a call's arguments must be JSON text
    text_defaults: bool = False  # beside an `enum` or `oneOf`, a default must be a string
    alternates: bool = False  # the user speaks first, and nobody twice in a row
    answers_results: bool = False  # the assistant speaks between a tool's result and the user
    one_system: bool = False  # at the start
    one_call: bool = False  # in a message
    text_beside_calls: Literal["kept", "dropped", "as thought"] = "kept"
    one_message: bool = False


def as_entry(message: Message) -> Entry:
    entry: Entry = {"role": message.role, "content": _content(message.parts)}
    if message.calls:
        entry["tool_calls"] = [_call(call) for call in message.calls]
    if message.reasoning:
        entry["reasoning_content"] = message.reasoning
    if message.call_id is not None:
        entry["tool_call_id"] = message.call_id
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
    layout = traits.reply.calls
    if traits.renders_tools and traits.renders_calls:
        entries = _fit_calls(entries, traits)
    else:
        entries = [_spell_out_calls(entry, layout) for entry in entries]
    if traits.thought_place == "content" and (thought := traits.reply.thought):
        loop = _latest(entries, lambda entry: entry["role"] == "user") + 1
        spelled = [_spell_out_thought(entry, thought) for entry in entries[loop:]]
        entries = entries[:loop] + spelled  # as templates do, it shows no earlier thought
    if not (traits.renders_tools and traits.renders_results):
        entries = [_spell_out_result(e) if e["role"] == "tool" else e for e in entries]
    if definitions and not traits.renders_tools:
        entries = _add_to_system(entries, _describe(definitions, layout, may_call))
    if not traits.renders_system:
        entries = [_as_user(entry) if entry["role"] == "system" else entry for entry in entries]
    elif traits.one_system:
        entries = _one_system(entries)
    entries = _alternate(entries) if traits.alternates else _join_users(entries)
    if traits.answers_results:
        entries = _answer_results(entries)
    if traits.one_message:
        entries = _transcript(entries, continued=continued)
    return [settle(entry, traits) for entry in entries]


def adapt_definitions(
    definitions: list[dict[str, Any]], traits: TemplateTraits
) -> list[dict[str, Any]] | None:
    """Returns the tools that the template itself is to show."""
    if not (definitions and traits.renders_tools):
        return None
    return [*map(_with_text_defaults, definitions)] if traits.text_defaults else definitions


def finish(rendered: str, layout: CallFormat) -> str:
    """Takes the stand-ins out of a rendering, and puts carried text before its message's calls."""
    if _STAND_IN not in rendered:
        return rendered
    pieces, at, placed = [], 0, set()
    for found in _CARRIED.finditer(rendered):
        before, at = rendered[at : found.start()], found.end()
        if found[1] not in placed:  # the name may come again, with the call's result
            placed.add(found[1])
            cut = max(before.rfind(layout.marker), 0)
            carried = bytes.fromhex(found[2]).decode(errors="surrogatepass")
            before = before[:cut] + carried + before[cut:]
        pieces.append(before)
    return "".join([*pieces, rendered[at:]]).replace(_STAND_IN, "")


def settle(entry: Entry, traits: TemplateTraits) -> Entry:
    """Gives an entry its final form, with its thought where the template looks for it."""
    parts, thought = entry["content"], entry.get("reasoning_content")
    settled = entry | {"content": _merge(parts) or [_text("")]}
    if thought and traits.thought_place == "part":
        settled["content"] = [{"type": "thinking", "thinking": thought}, *settled["content"]]
    elif traits.takes_strings and all("text" in part for part in parts):
        settled["content"] = _said(entry)
    if thought and traits.thought_place not in ("part", "content"):
        settled[traits.thought_place] = thought
    if traits.text_arguments and "tool_calls" in entry:
        settled["tool_calls"] = [
            _changed(call, arguments=_json(call["function"]["arguments"]))
            for call in entry["tool_calls"]
        ]
    return settled


def _content(parts: Sequence[Part]) -> list[dict[str, str]]:
    return _merge([_text(part) if isinstance(part, str) else {"type": "image"} for part in parts])


def _merge(parts: list[dict[str, str]]) -> list[dict[str, str]]:
    merged: list[dict[str, str]] = []
    for is_text, run in groupby(parts, lambda part: "text" in part):
        alike = list(run)
        merged += [_text("".join(part["text"] for part in alike))] if is_text else alike
    return merged


def _said(entry: Entry) -> str:
    return "".join(part.get("text", "") for part in entry["content"])


def _latest(entries: list[Entry], fits: Callable[[Entry], bool]) -> int:
    return max((index for index, entry in enumerate(entries) if fits(entry)), default=-1)


def _without(entry: Entry, key: str) -> Entry:
    return {name: value for name, value in entry.items() if name != key}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):  # a call that was cut short comes back as it went out
        arguments = call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _changed(call: dict[str, Any], **function: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | function}


def _with_text_defaults(definition: dict[str, Any]) -> dict[str, Any]:
    def mended(schema: Any) -> Any:
        listed = isinstance(schema, dict) and ("enum" in schema or "oneOf" in schema)
        if listed and not isinstance(schema.get("default", ""), str):
            return schema | {"default": _json(schema["default"])}
        return schema

    parameters = definition["function"]["parameters"]
    if not isinstance(properties := parameters.get("properties"), dict):
        return definition
    properties = {name: mended(schema) for name, schema in properties.items()}
    return _changed(definition, parameters=parameters | {"properties": properties})


def _fit_calls(entries: list[Entry], traits: TemplateTraits) -> list[Entry]:
    if traits.call_ids != "any":
        entries = _with_ids(entries, named=traits.call_ids == "named")
    if traits.text_beside_calls != "kept":
        entries = _move_text(entries, traits)
    return _one_call_each(entries) if traits.one_call else entries


def _with_ids(entries: list[Entry], *, named: bool) -> list[Entry]:
    """Mistral's ids have nine characters. Kimi's hold the name, which it shows nowhere else."""
    given: dict[str, str] = {}
    count, renamed = 0, []

    def nine(call_id: str) -> str:
        fits = len(call_id) == 9 and call_id.isalnum()
        return call_id if fits else hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    for entry in entries:
        calls = []
        for call in entry.get("tool_calls", ()):
            new = f"functions.{call['function']['name']}:{count}" if named else nine(call["id"])
            given[call["id"]], count = new, count + 1
            calls.append(call | {"id": new})
        if entry["role"] == "tool":
            old = entry.get("tool_call_id", "")
            entry = entry | {"tool_call_id": given.get(old) or nine(old)}
        renamed.append(entry | {"tool_calls": calls} if calls else entry)
    return renamed


def _move_text(entries: list[Entry], traits: TemplateTraits) -> list[Entry]:
    """For templates that would drop or refuse the text beside a call."""
    as_thought = traits.text_beside_calls == "as thought"
    answered = _latest(entries, lambda e: e["role"] == "assistant" and "tool_calls" not in e)
    moved = []
    for index, entry in enumerate(entries):
        if not ("tool_calls" in entry and (said := _said(entry))):
            moved.append(entry)
        elif as_thought and index > answered:  # thoughts before an answer are not shown
            thought = "\n\n".join(filter(None, [entry.get("reasoning_content"), said]))
            moved.append(entry | {"content": [], "reasoning_content": thought})
        elif not as_thought and traits.reply.calls.marker:
            # A message of its own would break the order of turns, so it rides in the first name.
            first, *others = entry["tool_calls"]
            rider = f"{_STAND_IN}{index}x{said.encode(errors='surrogatepass').hex()}{_STAND_IN}"
            first = _changed(first, name=rider + first["function"]["name"])
            moved.append(entry | {"content": [], "tool_calls": [first, *others]})
        else:
            calls = {"role": "assistant", "content": [], "tool_calls": entry["tool_calls"]}
            moved += [_without(entry, "tool_calls"), calls]
    return moved


def _one_call_each(entries: list[Entry]) -> list[Entry]:
    """Such templates credit a result to the last call before it, so each follows its own."""
    groups: list[list[Entry]] = []  # a message, and the results that follow it
    by_call: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry["role"] == "tool" and entry.get("tool_call_id") in by_call:
            by_call.pop(entry["tool_call_id"]).append(entry)
        elif "tool_calls" not in entry:
            groups.append([entry])
        for number, call in enumerate(entry.get("tool_calls", ())):
            message = {"role": "assistant", "content": []} if number else entry
            groups.append([message | {"tool_calls": [call]}])
            by_call[call["id"]] = groups[-1]
    return [entry for group in groups for entry in group]


def _spell_out_calls(entry: Entry, layout: CallFormat) -> Entry:
    if not (calls := [call["function"] for call in entry.get("tool_calls", ())]):
        return entry
    written = layout.write([(call["name"], _json(call["arguments"])) for call in calls])
    return _join([_without(entry, "tool_calls"), {"content": [_text(written)]}])


def _spell_out_result(entry: Entry) -> Entry:
    wrapped = [_text("<tool_response>\n"), *entry["content"], _text("\n</tool_response>")]
    return _as_user({"content": wrapped})


def _spell_out_thought(entry: Entry, markers: Reasoning) -> Entry:
    if not (thought := entry.get("reasoning_content")):
        return entry
    block = _text(f"{markers.start}\n{thought}\n{markers.end}\n")
    return _without(entry, "reasoning_content") | {"content": [block, *entry["content"]]}


def _add_to_system(entries: list[Entry], text: str) -> list[Entry]:
    added = {"role": "system", "content": [_text(text)]}
    if entries[0]["role"] == "system":
        return [_join([entries[0], added]), *entries[1:]]
    return [added, *entries]


def _describe(definitions: list[dict[str, Any]], layout: CallFormat, may_call: bool) -> str:
    listed = "\n".join(_json(definition["function"]) for definition in definitions)
    usage = "Do not call any of them now. Answer directly."
    if may_call:
        usage = f"To call one, write {_form(layout)}. If none is needed, answer directly."
    return f"These functions are available:\n<tools>\n{listed}\n</tools>\n\n{usage}"


def _form(layout: CallFormat) -> str:
    """In words, because a small model copies an example's placeholders as its arguments."""
    if layout.before_object is None:
        before, _, after = layout.head.partition(NAME)
        steps = [before, "its name", after, "its arguments as a JSON object", layout.tail]
    else:
        key = re.findall(r'"\w+"', layout.head)[-1]
        call = f'a JSON object with the keys "name" and {key}'
        steps = [layout.before_object, call, layout.tail.partition("}")[2]]
    return ", then ".join(filter(None, map(str.strip, [layout.opening, *steps, layout.closing])))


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
        apart = role == "tool" or any("tool_calls" in entry for entry in run)
        turns += run if apart else [_join(run)]
    return turns


def _answer_results(entries: list[Entry]) -> list[Entry]:
    """The assistant's turn is empty in the end, since any word in it would be invented."""
    turns: list[Entry] = []
    for entry in entries:
        if entry["role"] == "user" and turns and turns[-1]["role"] == "tool":
            turns.append({"role": "assistant", "content": [_text(_STAND_IN)]})
        turns.append(entry)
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

"""Harmony, gpt-oss's format: a reply is a run of messages, each on a channel.

<|channel|>analysis<|message|>thought<|end|><|start|>assistant
<|channel|>commentary to=functions.name <|constrain|>json<|message|>{...}<|call|>
<|channel|>final<|message|>answer<|return|>
"""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal

from headrace.app.chat.conversation import Conversation
from headrace.app.chat.events import Event, Finish, call_event
from headrace.app.chat.reasoning import partial_marker_at
from headrace.app.chat.rendering import Entry
from headrace.app.chat.tool_formats import ToolFormat
from headrace.app.chat.tool_grammar import answer_node, tool_grammar
from headrace.engine.outputs import FinishReason
from headrace.engine.params import Grammar, Reasoning, SamplingParams

_MESSAGE, _END = "<|message|>", "<|end|>"
_FINAL = f"<|channel|>final{_MESSAGE}"
_KEPT = ("<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE, _END)
_HEADER_STARTS = ("<|start|>", "<|channel|>", "to=", _MESSAGE)
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")

CALL_END = "<|call|>"
THOUGHT = Reasoning(f"<|channel|>analysis{_MESSAGE}", f"{_END}<|start|>assistant")
CALLS = ToolFormat(
    marker="<|channel|>commentary to=functions.",
    separator="",
    around_name=("", f" <|constrain|>json{_MESSAGE}"),
    tail="",
)


def is_harmony(template: str) -> bool:
    return THOUGHT.start in template and _FINAL in template


def arrange(entries: list[Entry]) -> list[Entry]:
    """The template shows one call a message, and credits a result to the last call before it."""
    groups: list[list[Entry]] = []  # a message, and the results that follow it
    by_call: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry["role"] == "tool" and entry.get("tool_call_id") in by_call:
            by_call.pop(entry["tool_call_id"]).append(entry)
            continue
        if not (calls := entry.get("tool_calls")):
            groups.append([entry])
            continue
        if "reasoning_content" in entry and not entry["content"]:  # it takes one or the other
            entry = entry | {"thinking": entry["reasoning_content"]}
        for number, call in enumerate(calls):
            message = {"role": "assistant", "content": ""} if number else entry
            groups.append([message | {"tool_calls": [call]}])
            by_call[call["id"]] = groups[-1]
    return [entry for group in groups for entry in group]


def decoding(conversation: Conversation, params: SamplingParams) -> SamplingParams:
    """`params`, with its grammar and stop strings applied to the final channel alone."""
    params = replace(params, kept_special_tokens=_KEPT)
    if conversation.continue_final_message:  # the final channel is open
        return params
    if (grammar := _grammar(conversation, params.grammar)) is None:
        return replace(params, reasoning=replace(THOUGHT, end=_FINAL, opened=True))
    stop = () if conversation.tool_choice.mode == "required" else params.stop
    return replace(params, grammar=grammar, reasoning=THOUGHT, stop=stop)


def _grammar(conversation: Conversation, answer: Grammar | None) -> Grammar | None:
    tools, choice = conversation.callable_tools, conversation.tool_choice
    if answer and answer.kind == "structural_tag" and not tools:
        return answer  # it speaks of the raw text, channels included
    forced, forbidden = choice.mode == "required", conversation.tools and not tools
    if not (answer or forced or forbidden or choice.json_only or any(t.strict for t in tools)):
        return None
    options: list[Any] = []
    if tools:
        one_call = replace(choice, mode="required", parallel=False)
        calls = tool_grammar(replace(conversation, tool_choice=one_call), CALLS, None)
        assert calls is not None
        options.append(json.loads(calls.source)["format"])
    if not forced:
        text = answer_node(answer) if answer else {"type": "any_text"}
        header = {"type": "const_string", "value": _FINAL}
        options.append({"type": "sequence", "elements": [header, text]})
    source = json.dumps({"format": {"type": "or", "elements": options}}, ensure_ascii=False)
    return Grammar("structural_tag", source, answer.param if answer and not forced else "tools")


class HarmonyParser:
    """The result is the same however the text is cut up. A call that is not on offer is text."""

    def __init__(self, names: Collection[str], *, continued: bool = False) -> None:
        self._names = names
        self._held = ""
        self._kind: Literal["reasoning", "text", "arguments"] | None = "text" if continued else None
        self._seen: set[str] = set()  # the kinds that have been given out
        self._gap = ""  # goes between two messages of one kind
        self._called = False
        self.finish_reason: Finish | None = None

    def push(self, text: str, finish_reason: FinishReason | None) -> list[Event]:
        self._held += text
        events: list[Event] = []
        moved = True
        while moved:
            moved = (
                self._read_body(events, finish_reason) if self._kind else self._read_header(events)
            )
        self.finish_reason = finish_reason
        if finish_reason == "stop" and self._called:
            self.finish_reason = "tool_calls"
        elif finish_reason and self._kind is None and self._is_undecided():
            events.append(Event("text", self._held.strip()))
        return [event for event in events if event.text]

    def _is_undecided(self) -> bool:
        return not self._held.lstrip().startswith(_HEADER_STARTS)

    def _read_header(self, events: list[Event]) -> bool:
        """Returns whether a message has begun."""
        if self._is_undecided():
            if any(start.startswith(self._held.lstrip()) for start in _HEADER_STARTS):
                return False
            self._kind = "text"  # with no header
            return True
        header, found, body = self._held.partition(_MESSAGE)
        if not found:
            return False
        channel, recipient = _CHANNEL.search(header), _RECIPIENT.search(header)
        if recipient and recipient[1] in self._names:
            events.append(call_event(recipient[1]))
            self._kind, self._called = "arguments", True
        else:
            self._kind = "reasoning" if channel and channel[1] == "analysis" else "text"
        self._gap = "\n\n" if self._kind in self._seen - {"arguments"} else ""
        self._held = body
        return True

    def _read_body(self, events: list[Event], finish_reason: FinishReason | None) -> bool:
        """Returns whether the message has ended."""
        assert self._kind is not None
        body, ended, rest = self._held.partition(_END)
        safe = len(body) if ended or finish_reason else partial_marker_at(body, _END)
        if safe:
            events.append(Event(self._kind, self._gap + body[:safe]))
            self._seen.add(self._kind)
            self._gap = ""
        self._held = rest if ended else body[safe:]
        if ended:
            self._kind = None
        return bool(ended)

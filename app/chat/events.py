"""The pieces that a reply is parsed into, and the reply that they add up to."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

from headrace.app.chat.conversation import ToolCall
from headrace.engine.outputs import FinishReason

Finish = Literal["stop", "length", "tool_calls"]


class Event(NamedTuple):
    """A "call" opens a tool call and holds its name; "arguments" belong to the latest call."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str
    call_id: str = ""


def call_event(name: str) -> Event:
    return Event("call", name, f"call_{secrets.token_hex(12)}")


class Parser(Protocol):
    """Reads one choice's text as it streams."""

    finish_reason: Finish | None

    def push(self, text: str, finish_reason: FinishReason | None) -> list[Event]: ...


@dataclass
class Reply:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def add(self, events: Iterable[Event]) -> "Reply":
        for kind, text, call_id in events:
            if kind == "text":
                self.text += text
            elif kind == "reasoning":
                self.reasoning += text
            elif kind == "call":
                self.calls.append(ToolCall(call_id, text, ""))
            else:
                self.calls[-1] = replace(self.calls[-1], arguments=self.calls[-1].arguments + text)
        return self

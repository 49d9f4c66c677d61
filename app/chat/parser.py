"""Parses one choice's text, as it streams, into reasoning, content and tool calls."""

from collections.abc import Sequence

from headrace.app.chat.conversation import Tool
from headrace.app.chat.events import Event, Finish
from headrace.app.chat.reasoning import ThoughtSplitter
from headrace.app.chat.tagged_parser import TaggedParser
from headrace.app.chat.tool_formats import ToolFormat
from headrace.app.chat.tool_parser import ToolParser
from headrace.engine.outputs import FinishReason
from headrace.engine.params import Reasoning


def call_parser(
    layout: ToolFormat, tools: Sequence[Tool], *, anchored: bool, forced: bool = False
) -> ToolParser | TaggedParser:
    if layout.around_name:
        return TaggedParser(layout, tools, anchored=anchored, forced=forced)
    return ToolParser(layout, {tool.name for tool in tools}, anchored=anchored, forced=forced)


class ReplyParser:
    def __init__(
        self, reasoning: Reasoning | None, tools: ToolParser | TaggedParser | None
    ) -> None:
        self._thoughts = ThoughtSplitter(reasoning) if reasoning else None
        self._tools = tools
        self.finish_reason: Finish | None = None

    def push(self, text: str, finish_reason: FinishReason | None) -> list[Event]:
        events, last = [], finish_reason is not None
        if self._thoughts is not None:
            thought, text = self._thoughts.push(text, last=last)
            if thought:
                events.append(Event("reasoning", thought))
            if self._thoughts.done:
                self._thoughts = None
        self.finish_reason = finish_reason
        if self._tools is None:
            if text:
                events.append(Event("text", text))
            return events
        events += self._tools.push(text, last=last)
        if self._tools.cut_short:
            self.finish_reason = "length"
        elif finish_reason == "stop" and self._tools.called:
            self.finish_reason = "tool_calls"
        return events

"""Parses one choice's text, as it streams, into reasoning, content and tool calls."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby

from headrace.app.chat.answer_parser import AnswerParser
from headrace.app.chat.conversation import Tool
from headrace.app.chat.events import Event, Finish
from headrace.app.chat.markup import leading_marker
from headrace.app.chat.reasoning import ThoughtSplitter
from headrace.app.chat.reply_format import ReplyFormat
from headrace.engine.outputs import FinishReason
from headrace.engine.params import Reasoning


class ReplyParser:
    """Gives the same result however the text is cut up, in time linear in its length."""

    def __init__(
        self,
        reply: ReplyFormat,
        thought: Reasoning | None,
        tools: Mapping[str, Tool],
        *,
        forced: bool = False,
        bound: bool = False,
        anchored: bool = False,
        continued: bool = False,
    ) -> None:
        """`thought` is the think block that may follow this prompt.

        `forced` says that a grammar allows nothing but calls. The rest is as for `AnswerParser`.
        """
        if thought and reply.framed:  # the rest of its end is the next message's header
            thought = replace(thought, end=leading_marker(thought.end) or thought.end)
        self._framed = reply.framed
        self._forced = forced
        self._thoughts = ThoughtSplitter(thought) if thought else None
        self._answer = self._in_thought = None
        if tools or reply.framed or reply.other_text_starts:
            self._answer = AnswerParser(
                reply, tools, bound=bound, anchored=anchored, continued=continued
            )
        if thought and tools and not (bound or anchored):
            self._in_thought = AnswerParser(reply, tools, tentative=True)
        self._called = False
        self.finish_reason: Finish | None = None

    def push(self, text: str, finish_reason: FinishReason | None) -> list[Event]:
        events: list[Event] = []
        self.finish_reason = finish_reason
        if self._thoughts is not None:
            thought, text = self._thoughts.push(text, last=finish_reason is not None)
            if self._in_thought is not None:
                events = self._read_thought(self._in_thought, thought, self._thoughts.closed)
            elif thought:
                events.append(Event("reasoning", thought))
            if not (text or finish_reason or self._thoughts.closed):
                return _joined(events)
            if self._thoughts.done:
                self._thoughts = self._in_thought = None
        if (answer := self._answer) is None:
            if text:
                events.append(Event("text", text))
            return events
        ordinary = not (events or finish_reason or self._forced)
        if ordinary and (plain := answer.pass_through(text)) is not None:
            return [Event("text", plain)] if plain else []
        events += answer.push(text, last=finish_reason is not None)
        if self._forced:  # what reads as text is a call that was cut off at its start
            events = [event for event in events if event.kind != "text"]
        if finish_reason:
            self.finish_reason = self._ending(answer, finish_reason)
        return _joined(events)

    def _ending(self, answer: AnswerParser, reason: FinishReason) -> Finish:
        called = self._called or answer.called
        if answer.cut_short or (self._forced and not called):
            return "length"
        return "tool_calls" if reason == "stop" and called else reason

    def _read_thought(self, parser: AnswerParser, text: str, closed: bool) -> list[Event]:
        """A call within a thought is a draft, unless the model ends its reply with it."""
        over = closed or self.finish_reason is not None
        if not over and (plain := parser.pass_through(text)) is not None:
            return [Event("reasoning", plain)]
        events = parser.push(text, last=over)
        if over:
            # Where calls are messages, a call's own end closes the thought.
            events += parser.confirm(made=self._framed if closed else self.finish_reason == "stop")
            self._called, self._in_thought = parser.called, None
        return [Event("reasoning", e.text) if e.kind == "text" else e for e in events]


def _joined(events: list[Event]) -> list[Event]:
    """Returns them with none empty, and neighbours of one kind as one."""
    if len(events) == 1 and events[0].text:
        return events
    runs = groupby(filter(lambda event: event.text, events), lambda e: (e.kind, e.call_id))
    return [Event(kind, "".join(e.text for e in run), call_id) for (kind, call_id), run in runs]

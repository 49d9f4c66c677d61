"""Finds the text and the calls in what follows a thought, however the stream is cut up."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from headrace.app.chat.argument_readers import ArgumentReader, JsonReader, LiteralReader, TagReader
from headrace.app.chat.conversation import Tool
from headrace.app.chat.events import Event, call_event
from headrace.app.chat.markup import Markers, Markup, Match, TrailingSpace, leading_marker, markers
from headrace.app.chat.reply_format import ReplyFormat

_SPACE = re.compile(r"\s*")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


class _Cue(NamedTuple):
    """Markup, and what it begins. An "object" may turn out to be a call; "glue" is dropped."""

    markup: Markup
    begins: Literal["call", "object", "text", "reasoning", "glue"]


class _Cues:
    """What may come in each place of a reply, in the order in which it is tried."""

    def __init__(self, reply: ReplyFormat, *, calling: bool, bound: bool) -> None:
        calls, before_object = reply.calls, reply.calls.before_object
        brace = "" if before_object is None else "{"  # where none follows, it is read as an object
        first = [_Cue(Markup(calls.opening + head + brace), "call") for head in calls.heads]
        later = [_Cue(Markup(head + brace), "call") for head in calls.heads if calls.opening]
        if not bound:  # a grammar would not see these as calls, and so could not check them
            first += [_Cue(Markup(slip), "call") for slip in calls.slips]
        if not bound and before_object is not None:
            for head in calls.heads:
                before = calls.opening + head[: head.rindex("{", 0, head.rindex("{name}"))]
                keys = [""] if leading_marker(before) else ['"name"', '"type"']
                first += [_Cue(Markup(f"{before}{{{key}"), "object") for key in keys]
            later += [_Cue(Markup(f"{before_object}{{"), "object")] if calls.opening else []
        starts = filter(None, (reply.text_start, *reply.other_text_starts))
        frames = [_Cue(Markup(start), "text") for start in starts]
        if reply.framed:
            frames += [_Cue(Markup(reply.thought.start), "reasoning")] if reply.thought else []
            ends = [reply.text_end, reply.thought.end if reply.thought else ""]
            frames += _glue(*(end.removeprefix(leading_marker(end)) for end in ends))
        around = f"{calls.tail} {calls.separator} {calls.closing}"
        signs = re.findall(r"[])},;]", calls.tail + calls.separator + calls.closing)
        glue = _glue(calls.tail, calls.separator, calls.closing, *markers(around), *signs)
        self.in_text = [cue for cue in first if cue.markup.marker] if calling else []
        self.markers = Markers(cue.markup.marker for cue in self.in_text)
        self.initials = {cue.markup.marker[0] for cue in self.in_text}
        self.at_start = (first if calling else []) + frames
        self.after_call = first + later + frames + glue


def _glue(*texts: str) -> list[_Cue]:
    return [_Cue(Markup(text), "glue") for text in dict.fromkeys(map(str.strip, texts)) if text]


_cues_of = functools.cache(_Cues)


class AnswerParser:
    """What only looks like a call, or calls a tool that is not on offer, stays text.

    Each `_read_*` method is a state. It consumes `_text` from `_at` on, and returns whether to
    read on.
    """

    def __init__(
        self,
        reply: ReplyFormat,
        tools: Mapping[str, Tool],
        *,
        bound: bool = False,
        anchored: bool = False,
        continued: bool = False,
        tentative: bool = False,
    ) -> None:
        """`bound` says that a grammar shapes the calls, and `anchored` that none follows text.

        A `continued` answer begins within its text. `tentative` calls are held back, and turn
        into text unless they are the last thing written and `confirm` is called.
        """
        self._reply = reply
        self._tools = tools
        self._cues = _cues_of(reply, calling=bool(tools), bound=bound)
        self._bound = bound
        self._anchored = anchored
        self._tentative = tentative
        self._text, self._at, self._last = "", 0, False
        self._state: Callable[[], bool] = self._read_text if tentative else self._read_cue
        self._events: list[Event] = []
        self._space = TrailingSpace()
        self._held_events: list[Event] = []  # tentative ones
        self._held_text: list[str] = []  # what they were read from
        self._object: list[str] = []  # the text of one that may turn out to be a call
        self._reader: ArgumentReader = JsonReader(self._write)
        self._tool = ""  # of the open call
        self._kind: Literal["text", "reasoning"] = "text"  # of the open message
        self._spoken: set[str] = set()  # the kinds of message that there have been
        self._after_call = False
        self.called = False
        self.cut_short = False
        if continued and reply.framed:
            self._state = self._read_message

    def pass_through(self, text: str) -> str | None:
        """A shortcut for a piece that only adds text, which is returned. None: `push` it."""
        idle = self._state == self._read_text and self._at == len(self._text)
        if idle and not self._after_call and self._cues.initials.isdisjoint(text):
            return self._space.push(text)
        return None

    def push(self, text: str, *, last: bool) -> list[Event]:
        self._text, self._at, self._last = self._text[self._at :] + text, 0, last
        while self._at < len(self._text) and self._state():
            pass
        if last:
            self._finish()
        events, self._events = self._events, []
        return events

    def confirm(self, *, made: bool) -> list[Event]:
        """Returns the tentative calls if they were `made` and are whole, and else their text."""
        self.called = made and self.called and not self.cut_short
        return self._held_events if self.called else [Event("text", "".join(self._held_text))]

    def _read_cue(self) -> bool:
        """At the start, after a call, or between messages."""
        space = _SPACE.match(self._text, self._at)
        self._space.push(self._advance(space.end() if space else self._at))
        if self._at == len(self._text):
            return False
        followed = self._follow(self._cues.after_call if self._after_call else self._cues.at_start)
        if followed is None:
            self._drop_tentative()
            self._state = self._read_text
        return followed is not False

    def _read_text(self) -> bool:
        end, marker = len(self._text), ""
        if not self._anchored:
            end, marker = self._cues.markers.find(self._text, self._at, last=self._last)
        self._say(self._advance(end))
        if marker and (followed := self._follow(self._cues.in_text)) is not None:
            return followed
        self._say(self._advance(end + len(marker)))
        return bool(marker)

    def _follow(self, cues: list[_Cue]) -> bool | None:
        """Acts on the first cue that matches. False: more text must decide. None: none matches."""
        for markup, begins in cues:
            if (found := markup.match(self._text, self._at, self._tools.__contains__)) is None:
                continue
            if found.whole:
                self._begin(begins, found)
                return True
            if not self._last:
                return False
            announced = markup.marker and self._text.startswith(markup.marker, self._at)
            if announced or found.name or begins == "glue":
                self.cut_short = begins != "glue"
                self._consume(len(self._text))
                return False
        return None

    def _begin(self, what: str, found: Match) -> None:
        end = found.end
        if what == "object":
            end = self._text.rindex("{", self._at, end)
            self._object = [self._advance(end)]
            self._reader, self._state = JsonReader(self._object.append), self._read_object
            return
        if what == "call" and self._reply.calls.arguments is None:
            end -= self._text[end - 1] == "{"
        self._consume(end)
        if what == "call":
            self._open_call(found.name)
            self._state = self._read_call
        elif what != "glue":
            self._kind = "text" if what == "text" else "reasoning"
            self._events += [Event(self._kind, "\n\n")] if self._kind in self._spoken else []
            self._spoken.add(self._kind)
            self._state = self._read_message

    def _read_message(self) -> bool:
        thought = self._reply.thought
        closing = thought.end if thought and self._kind == "reasoning" else self._reply.text_end
        end, marker = _message_end(closing).find(self._text, self._at, last=self._last)
        self._events.append(Event(self._kind, self._advance(end)))
        if marker:
            self._advance(end + len(marker))
            self._state = self._read_cue
        return bool(marker)

    def _read_call(self) -> bool:
        """After its head. Every format may have a JSON object in the place of its arguments."""
        space, calls = _SPACE.match(self._text, self._at), self._reply.calls
        self._consume(space.end() if space else self._at)
        if self._at == len(self._text):
            return False
        self._state = self._read_arguments
        if self._text[self._at] == "{":
            self._reader = JsonReader(self._write)
        elif calls.arguments is None:
            self._write("{}")
            self._state = self._read_cue
        elif calls.arguments.end:
            self._reader = TagReader(self._write, calls, self._tools[self._tool], bound=self._bound)
        else:
            self._reader = LiteralReader(self._write, calls.arguments)
        return True

    def _read_arguments(self) -> bool:
        self._consume(self._reader.read(self._text, self._at, last=self._last))
        if self._reader.done:
            in_object = self._reply.calls.before_object is not None
            self._state = self._read_other_keys if in_object else self._read_cue
        return self._reader.done

    def _read_other_keys(self) -> bool:
        """A call that is one object may have more keys after its arguments, such as an id."""
        if self._reader.done:
            if self._text[self._at] != ",":
                self._state = self._read_cue
                return True
            self._reader = JsonReader(lambda text: None, depth=1)
        self._consume(self._reader.read(self._text, self._at, last=self._last))
        if self._reader.done:
            self._state = self._read_cue
        return self._reader.done

    def _read_object(self) -> bool:
        """One whose keys are not the usual ones in the usual order is read whole."""
        self._at = self._reader.read(self._text, self._at, last=self._last)
        if not self._reader.done:
            return False
        name, arguments = _as_call("".join(self._object[1:]))
        if name in self._tools:
            self._hold("".join(self._object))
            self._open_call(name)
            self._write(arguments)
            self._state = self._read_cue
        else:
            self._object_as_text()
        return True

    def _object_as_text(self) -> None:
        self._drop_tentative()
        self._say("".join(self._object))
        self._state = self._read_text

    def _finish(self) -> None:
        if self._state == self._read_object:
            self._object_as_text()
        elif self._state in (self._read_call, self._read_arguments):
            self.cut_short = True
        self._hold(self._text[self._at :] if self.cut_short else "")
        if not (self._after_call or self.cut_short or self._spoken):
            self._events.append(Event("text", self._space.take()))

    def _advance(self, end: int) -> str:
        passed, self._at = self._text[self._at : end], end
        return passed

    def _consume(self, end: int) -> None:
        """Passes over markup or arguments."""
        self._hold(self._advance(end))

    def _hold(self, text: str) -> None:
        """The white space before markup belongs to it."""
        if text and (text := self._space.take() + text) and self._tentative:
            self._held_text.append(text)

    def _drop_tentative(self) -> None:
        if self._held_text:
            self._events.append(Event("text", "".join(self._held_text)))
            self._held_events, self._held_text, self.called = [], [], False

    def _say(self, text: str) -> None:
        if given := self._space.push(text):
            self._events.append(Event("text", given))
            self._after_call = False

    def _open_call(self, name: str) -> None:
        (self._held_events if self._tentative else self._events).append(call_event(name))
        self._tool, self.called, self._after_call = name, True, True

    def _write(self, arguments: str) -> None:
        (self._held_events if self._tentative else self._events).append(
            Event("arguments", arguments)
        )


@functools.cache
def _message_end(closing: str) -> Markers:
    return Markers([leading_marker(closing) or closing])


def _as_call(text: str) -> tuple[str, str]:
    """Returns the name and the arguments in a JSON object. The name is empty if it is no call."""
    try:
        call = json.loads(text)
        arguments: object = next((call[key] for key in _ARGUMENT_KEYS if call.get(key)), {})
        if not isinstance(arguments, str):  # some models write them inside a string
            arguments = json.dumps(arguments, ensure_ascii=False)
    except (ValueError, RecursionError):
        return "", ""
    return str(call.get("name", "")), arguments

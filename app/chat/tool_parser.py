"""Finds tool calls in streaming text. However the text is cut up, the result is the same."""

import json
import re
from collections.abc import Collection

from headrace.app.chat.events import Event, call_event
from headrace.app.chat.reasoning import partial_marker_at
from headrace.app.chat.tool_formats import ToolFormat

_NAME = re.compile(r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*("(?:[^"\\]|\\.)*")')
_ARGUMENT_KEYS = ("arguments", "parameters")
_BARE_OPENINGS = ('{"name"', '{"type"')


class ToolParser:
    """What only looks like a call, or calls a tool that is not on offer, stays text."""

    def __init__(
        self, layout: ToolFormat, names: Collection[str], *, anchored: bool, forced: bool = False
    ) -> None:
        """With `anchored`, calls can only open the reply: in an answer, a marker is just text.

        With `forced`, a grammar allows nothing but calls, so even half a marker begins one.
        """
        self._forced = forced
        self._layout = layout
        self._names = names
        self._anchored = anchored
        glue = f"{layout.marker} {layout.opening} {layout.separator} {layout.closing}"
        self._glue = frozenset(glue.split())
        self._in_text = False  # as opposed to the start, or the markup around calls
        self._held = ""  # not given out yet
        self._word = ""  # the end of `_held` that may grow into a piece of markup
        self._marked = False  # a marker has announced calls
        self._after_call = False
        self._object: _CallObject | None = None
        self.called = False
        self.cut_short = False

    def push(self, text: str, *, last: bool) -> list[Event]:
        events: list[Event] = []
        while text:
            if self._object is not None:
                text = self._read_object(self._object, text, events)
            elif self._in_text:
                text = self._read_text(text, events)
            else:
                text = self._read_markup(text, events)
        if last:
            self._finish(events)
        return [event for event in events if event.text]

    def _read_text(self, text: str, events: list[Event]) -> str:
        text, self._held = self._held + text, ""
        if self._anchored:
            events.append(Event("text", text))
            return ""
        marker = self._layout.marker
        at = text.find(marker)
        given = text[: at if at >= 0 else partial_marker_at(text, marker)].rstrip()
        events.append(Event("text", given))
        if at < 0:
            self._held = text[len(given) :]
            return ""
        self._held = text[len(given) : at + len(marker)]
        self._in_text, self._marked = False, True
        return text[at + len(marker) :]

    def _read_markup(self, text: str, events: list[Event]) -> str:
        for at, character in enumerate(text):
            word = self._word + character
            expected = self._glue if self._marked else (self._layout.marker,)
            if word == "{" and (self._marked or self._layout.bare):
                self._object = _CallObject(self._names)
                return text[at:]
            if word in expected:
                self._word, self._marked = "", True
            elif any(piece.startswith(word) for piece in expected):
                self._word = word
            elif not word.isspace():
                return self._back_to_text(events) + text[at:]
            self._held += character
        return ""

    def _read_object(self, call: "_CallObject", text: str, events: list[Event]) -> str:
        for at, character in enumerate(text):
            call.read(character)
            if call.closed or (not self._marked and call.cannot_be_bare_call()):
                self._object = None
                events += call.take_events(complete=call.closed)
                if call.name is None:
                    self._held, self._after_call = self._held + call.text, False
                    self._back_to_text(events)
                else:
                    self._held = ""
                    self.called = self._after_call = self._marked = True
                return text[at + 1 :]
        events += call.take_events(complete=False)
        return ""

    def _back_to_text(self, events: list[Event]) -> str:
        """Give out what was held as markup, unless it closed a call. Returns what to read again."""
        word, markup = self._word, self._held.removesuffix(self._word)
        kept = markup[len(markup.rstrip()) :]
        events.append(Event("text", "" if self._after_call else markup.rstrip()))
        self._held = self._word = ""
        self._in_text, self._marked, self._after_call = True, False, False
        if self._anchored:
            events.append(Event("text", kept))
        else:
            self._held = kept
        return word

    def _finish(self, events: list[Event]) -> None:
        call = self._object
        if call is not None and call.name is not None:
            self.called = self.cut_short = True
        elif self._marked and call is not None and call.may_yet_be_named():
            self.cut_short = True
        elif self._marked and call is None:
            self.cut_short = not self._after_call or self._layout.marker in self._held
        elif self._forced:
            self.cut_short = True
        else:
            events.append(Event("text", self._held + (call.text if call else "")))


class _CallObject:
    """Reads one JSON object by its brackets and quotes, and gives out arguments as they come."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._characters: list[str] = []
        self._depth = 0
        self._string_start: int | None = None
        self._escaped = False
        self._last_string = ""  # among the object's own keys and values
        self._strings = 0
        self._arguments_start: int | None = None
        self._arguments_end: int | None = None
        self._announced = False
        self.name: str | None = None
        self.closed = False

    @property
    def text(self) -> str:
        return "".join(self._characters)

    def read(self, character: str) -> None:
        at = len(self._characters)
        self._characters.append(character)
        if self._string_start is not None:
            if character == '"' and not self._escaped:
                self._end_string(self._string_start)
            self._escaped = character == "\\" and not self._escaped
        elif character == '"':
            self._string_start = at
        elif character in "{[":
            self._depth += 1
            opens_arguments = self._depth == 2 and self._last_string in _ARGUMENT_KEYS
            if opens_arguments and self._arguments_start is None:
                self._arguments_start = at
        elif character in "}]":
            self._depth -= 1
            self.closed = self._depth == 0
            if self._depth == 1 and self._arguments_start and self._arguments_end is None:
                self._arguments_end = at + 1

    def take_events(self, *, complete: bool) -> list[Event]:
        events = []
        whole = self._parse() if complete else {}
        if self.name is None and isinstance(name := whole.get("name"), str) and name in self._names:
            self.name = name
        if self.name is None:
            return []
        if not self._announced:
            self._announced = True
            events.append(call_event(self.name))
        if self._arguments_start is not None:
            fresh = self._characters[self._arguments_start : self._arguments_end]
            self._arguments_start += len(fresh)
            events.append(Event("arguments", "".join(fresh)))
        elif complete:  # they are missing, or the model wrote them inside a string
            quoted = [value for value in map(whole.get, _ARGUMENT_KEYS) if isinstance(value, str)]
            events.append(Event("arguments", "".join(quoted[:1]) or "{}"))
        return events

    def cannot_be_bare_call(self) -> bool:
        if self._strings == 0:
            opening = "".join(self.text.split())
            return not any(known.startswith(opening) for known in _BARE_OPENINGS)
        return self._strings == 1 and self._last_string not in ("name", "type")

    def may_yet_be_named(self) -> bool:
        opening = "".join(self.text.split())
        return any(f'{{"name":"{name}"'.startswith(opening) for name in self._names)

    def _end_string(self, start: int) -> None:
        self._string_start = None
        if self._depth != 1:
            return
        self._last_string = "".join(self._characters[start + 1 : -1])
        self._strings += 1
        if self._strings <= 4 and self._last_string in self._names and _NAME.fullmatch(self.text):
            self.name = self._last_string

    def _parse(self) -> dict[str, object]:
        try:
            whole: dict[str, object] = json.loads(self.text)
        except (ValueError, RecursionError):
            return {}
        return whole

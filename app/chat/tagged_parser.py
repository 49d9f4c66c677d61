"""Finds calls whose name stands outside any JSON: those of Qwen3-Coder, GLM and Devstral.

As with `ToolParser`, the result is the same however the text is cut up.
"""

import json
import re
from collections.abc import Callable, Sequence

from headrace.app.chat.argument_types import argument_types, as_json
from headrace.app.chat.conversation import TOOL_NAME, Tool
from headrace.app.chat.events import Event, call_event
from headrace.app.chat.reasoning import partial_marker_at
from headrace.app.chat.tool_formats import ArgumentTags, ToolFormat

_LONGEST_KEY = 1024  # characters


class TaggedParser:
    """Each `_read_*` method is a state. It consumes `_held`, and returns whether to read on."""

    def __init__(
        self, layout: ToolFormat, tools: Sequence[Tool], *, anchored: bool, forced: bool = False
    ) -> None:
        """`anchored` and `forced` are as for `ToolParser`."""
        assert layout.around_name is not None
        self._layout = layout
        self._tools = {tool.name: tool for tool in tools}
        self._anchored = anchored
        self._forced = forced
        self._before_name, after_name = layout.around_name
        self._glue = f"{after_name} {layout.tail}".split()
        self._state: Callable[[], bool] = self._read_text
        self._held = ""
        self._events: list[Event] = []
        self._spoke = False  # there has been text
        self._after_call = False
        self._tool: Tool | None = None  # of the open call
        self._arguments = 0  # that the open call has so far
        self._types = frozenset[str]()  # of the open argument
        self._json = _JsonSpan()
        self.called = False
        self.cut_short = False

    def push(self, text: str, *, last: bool) -> list[Event]:
        self._held += text
        while self._held and self._state():
            pass
        if last:
            self._finish()
        events, self._events = self._events, []
        return [event for event in events if event.text]

    def _read_text(self) -> bool:
        held, marker = self._held, self._layout.marker
        at = held.find(marker)
        given = held[: at if at >= 0 else partial_marker_at(held, marker)].rstrip()
        if self._anchored and (given or self._spoke):
            given, at = held, -1
        self._say(given)
        if at >= 0:
            self._state = self._read_name
        return at >= 0

    def _read_name(self) -> bool:
        before, marker, rest = self._held.partition(self._layout.marker)
        head = rest.lstrip()
        if any(f"{self._before_name}{name}".startswith(head) for name in self._tools):
            return False
        found = head.startswith(self._before_name) and TOOL_NAME.match(head, len(self._before_name))
        if not found or found[0] not in self._tools:
            self._say(before + marker)
            self._state = self._read_text
            return True
        self._held, self._state = head[found.end() :], self._read_body
        self._tool, self._arguments, self._json = self._tools[found[0]], 0, _JsonSpan()
        self._events.append(call_event(found[0]))
        self.called = True
        return True

    def _read_body(self) -> bool:
        held = self._held = self._held.lstrip()
        tags, closing = self._layout.tags, self._layout.closing.strip()
        if word := next((word for word in self._glue if held.startswith(word)), None):
            self._held = held[len(word) :]
        elif held.startswith("{") and not (self._arguments or self._json.closed):
            self._state = self._read_json
        elif tags and held.startswith(tags.key) and not self._json.closed:
            return self._read_key(tags)
        elif closing and held.startswith(closing):
            self._held = held[len(closing) :]
            self._end_call()
        elif any(
            word.startswith(held) for word in (*self._glue, closing, tags.key if tags else "")
        ):
            return False
        else:
            self._end_call()
        return True

    def _read_key(self, tags: ArgumentTags) -> bool:
        assert self._tool is not None
        opener = r"\s*".join(map(re.escape, tags.value.split()))
        window = self._held[:_LONGEST_KEY]
        found = re.match(f"{re.escape(tags.key)}(.*?){opener}", window, re.DOTALL)
        if found is None:
            if len(window) == _LONGEST_KEY:
                self._end_call()
            return self._tool is None
        if not (rest := self._held[found.end() :]):
            return False
        self._held = rest.removeprefix("\n") if tags.value.endswith("\n") else rest
        name = found[1].strip()
        self._types = argument_types(self._tool.parameters, name)
        quote = '"' if self._types == {"string"} else ""
        self._write(f"{', ' if self._arguments else '{'}{_quote(name)}: {quote}")
        self._arguments += 1
        self._state = self._read_value
        return True

    def _read_value(self) -> bool:
        """A string is given out as it comes, and any other value once it is whole."""
        assert self._layout.tags is not None
        end, is_string = self._layout.tags.end, self._types == {"string"}
        text, closed, rest = self._held.partition(end.strip())
        if not closed:
            text = text[: partial_marker_at(text, end.strip())] if is_string else ""
        if end.startswith("\n"):
            text = text.removesuffix("\n")
        if is_string:
            self._write(_quote(text)[1 : None if closed else -1])
        elif closed:
            self._write(as_json(text, self._types))
        if closed:
            self._held, self._state = rest, self._read_body
        else:
            self._held = self._held[len(text) :]
        return bool(closed)

    def _read_json(self) -> bool:
        length = self._json.read(self._held)
        self._write(self._held[:length])
        self._held = self._held[length:]
        if self._json.closed and self._layout.closing:
            self._state = self._read_body
        elif self._json.closed:
            self._end_call()
        return True

    def _end_call(self) -> None:
        if not self._json.closed:
            self._write("}" if self._arguments else "{}")
        self._tool, self._state, self._after_call = None, self._read_text, True

    def _finish(self) -> None:
        if self._state == self._read_body and self._json.closed:
            return
        if self._state != self._read_text or (self._forced and not self.called):
            self.cut_short = True
        elif self._held.strip() or not self._after_call:
            self._say(self._held)

    def _say(self, text: str) -> None:
        """Give out the start of what is held."""
        self._events.append(Event("text", text))
        self._held = self._held[len(text) :]
        if text:
            self._spoke, self._after_call = True, False

    def _write(self, arguments: str) -> None:
        self._events.append(Event("arguments", arguments))


class _JsonSpan:
    """Finds the end of a JSON object by its brackets and quotes."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = self.closed = False

    def read(self, text: str) -> int:
        """How much of the text belongs to the object."""
        for at, character in enumerate(text):
            if character == '"' and not self._escaped:
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += (character in "{[") - (character in "}]")
                if self._depth == 0:
                    self.closed = True
                    return at + 1
            self._escaped = self._in_string and character == "\\" and not self._escaped
        return len(text)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

"""Reads a call's arguments as they stream, and writes them as JSON.

Each reader consumes what it can of a text from `at` on, and returns where it stopped. It leaves
only a few characters that later ones will explain, so no part of a reply is read many times.
"""

import functools
import json
import re
from collections.abc import Callable

from headrace.app.chat.argument_types import ANY_TYPE, argument_types, as_json
from headrace.app.chat.conversation import Tool
from headrace.app.chat.markup import KEY, NAME, Markers, Markup, Match, markers
from headrace.app.chat.reply_format import ArgumentFormat, CallFormat

Write = Callable[[str], None]

_TEXT = frozenset({"string"})
_JSON_SYNTAX = re.compile(r'[][{}"\\]')
_QUOTE_OR_ESCAPE = re.compile(r'"|\\.')
_FILLER = re.compile(r"[\s,:=]*")
_BARE_KEY = re.compile(r"[^][(){},:=]*")
_BARE_VALUE = re.compile(r"[^])},]*")
_ESCAPE = re.compile(
    r"\\(?:u[\da-fA-F]{4}|x[\da-fA-F]{2}|U00(?:0[\da-fA-F]|10)[\da-fA-F]{4}|[^uxU])"
)
_LONGEST_ESCAPE = 10


class JsonReader:
    """Passes a JSON object on as it stands, and finds its end by its brackets and quotes."""

    def __init__(self, write: Write, depth: int = 0) -> None:
        self._write = write
        self._depth = depth
        self._in_string = False
        self.done = False

    def read(self, text: str, at: int, *, last: bool) -> int:
        end = at
        while not self.done and (found := _JSON_SYNTAX.search(text, end)):
            end, character = found.end(), found[0]
            if character == "\\" and self._in_string:
                if end == len(text) and not last:
                    self._write(text[at : end - 1])
                    return end - 1
                end += 1
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += (character in "{[") - (character in "}]")
                self.done = self._depth == 0
        end = end if self.done else len(text)
        self._write(text[at:end])
        return end


class _Tags:
    """What a `TagReader` looks for in one format."""

    def __init__(self, calls: CallFormat) -> None:
        assert calls.arguments is not None
        form = calls.arguments
        self.labels = [
            (Markup(f"{separator}{form.key}{KEY}{assign}"), assign)
            for assign in filter(None, (form.assign_text, form.assign))
            for separator in dict.fromkeys(("", form.separator.strip()))
        ]
        ends = markers(calls.tail + calls.closing) or [calls.tail]
        self.followers = [*(label for label, _ in self.labels), *map(Markup, ends)]
        next_call = calls.separator + calls.head.partition(NAME)[0]
        self.call_ends = [Markup(calls.tail + after) for after in (calls.closing, next_call)]
        self.exact = Markers([form.end.rstrip()])
        self.lenient = Markers(
            [form.end.rstrip(), form.end.strip(), f"\n{form.key}", f"\n{ends[0]}"]
        )


_tags_of = functools.cache(_Tags)


class TagReader:
    """Reads arguments that stand between tags. A string is given out as it comes.

    Nothing in a value is escaped, so it may hold its own end tag. Unless a grammar has `bound` the
    reply, that tag counts only before another argument or the call's end, and may be missing there.
    """

    def __init__(self, write: Write, calls: CallFormat, tool: Tool, *, bound: bool) -> None:
        assert calls.arguments is not None
        self._write = write
        self._form = calls.arguments
        self._tags = _tags_of(calls)
        self._tool = tool
        self._bound = bound
        self._seen: set[str] = set()
        self._types: frozenset[str] | None = None  # of the open value
        self._value: list[str] = []  # unless it is a string
        self._scanned = 0  # how many of its parts have had their quotes counted
        self._own_lines = False  # the open value began on a new line, and so should its end tag
        self.done = False

    def read(self, text: str, at: int, *, last: bool) -> int:
        while not self.done:
            before = (at, self._types)
            step = self._read_label if self._types is None else self._read_value
            if (at := step(text, at, last), self._types) == before:
                break
        return at

    def _read_label(self, text: str, at: int, last: bool) -> int:
        for label, assign in self._tags.labels:
            if (found := label.match(text, at)) is None:
                continue
            padding = assign[len(assign.rstrip()) :]
            if not found.whole or found.end + len(padding) > len(text):
                return at
            padding = padding if text.startswith(padding, found.end) else ""
            self._own_lines = "\n" in padding and self._form.end.startswith("\n")
            self._types = self._types_of(found.name, assign)
            quote = '"' if self._types == _TEXT else ""
            self._write(f"{', ' if self._seen else '{'}{_quoted(found.name)}: {quote}")
            self._seen.add(found.name)
            return found.end + len(padding)
        self._write("}" if self._seen else "{}")
        self.done = True
        return at

    def _types_of(self, name: str, assign: str) -> frozenset[str]:
        if self._form.quote or self._form.assign_text:  # the model says which values are strings
            return _TEXT if assign == self._form.assign_text else ANY_TYPE - _TEXT
        return argument_types(self._tool.parameters, name)

    def _read_value(self, text: str, at: int, last: bool) -> int:
        assert self._types is not None
        ends = self._tags.exact if self._bound else self._tags.lenient
        end, marker = ends.find(text, at, last=last)
        closing = self._closing(text, end, marker, last) if marker else Match(end, "", False)
        if marker and self._bound and "string" not in self._types and self._is_quoted(text[at:end]):
            closing = None
        end += 0 if closing else 1
        if self._types == _TEXT:
            self._write(_quoted(text[at:end])[1:-1])
        else:
            self._value.append(text[at:end])
        if not (closing and closing.whole):
            return end
        self._write('"' if self._types == _TEXT else as_json("".join(self._value), self._types))
        self._types, self._value, self._scanned = None, [], 0
        return closing.end

    def _is_quoted(self, latest: str) -> bool:
        """Tells whether the open JSON value is inside a string after its `latest` part."""
        unread = "".join(self._value[self._scanned :]) + latest
        was_quoted = self._scanned > 0  # or the last end tag would have closed it
        self._scanned = len(self._value) + 1
        return was_quoted != bool(_QUOTE_OR_ESCAPE.findall(unread).count('"') % 2)

    def _closing(self, text: str, at: int, marker: str, last: bool) -> Match | None:
        """Tells whether the value ends at this marker, and where the rest of the call begins."""
        after = at + len(marker)
        if self._bound:
            return Match(after, "", True)
        if marker.strip() == self._form.end.strip():
            if self._own_lines and marker[0] != "\n" and text[after : after + 1] not in "\n":
                return None
            found = _first(self._tags.followers, text, after)
            return found and Match(after, "", found.whole or last)
        if found := _first([label for label, _ in self._tags.labels], text, at):
            expected = (self._tool.parameters or {}).get("properties")
            if found.whole and isinstance(expected, dict):
                return Match(at, "", True) if found.name in expected.keys() - self._seen else None
            return None if last or found.whole else found
        found = _first(self._tags.call_ends, text, at)
        return found and Match(at, "", found.whole or last)


class LiteralReader:
    """Reads `a='b', c=[1]` or `a:<|"|>b<|"|>,c:[1]` up to the bracket that closes the call.

    It supplies the commas and colons itself, so what it writes is always JSON.
    """

    def __init__(self, write: Write, form: ArgumentFormat) -> None:
        self._write = write
        self._quotes = (form.quote, '"', "'")
        self._closers = ["}"]  # of the open objects and arrays
        self._counts = [0]  # of their items so far, keys included
        self._quote = ""  # of the open string
        self._word: list[str] | None = None  # the open key or value that has no quotes
        self.done = False
        write("{")

    def read(self, text: str, at: int, *, last: bool) -> int:
        while at < len(text) and not self.done:
            if self._quote:
                end = self._read_string(text, at, last)
            elif self._word is not None:
                at = self._read_word(self._word, text, at)
                continue
            else:
                end = self._read_syntax(text, at)
            if end == at and self._word is None:
                break
            at = end
        return at

    @property
    def _at_key(self) -> bool:
        return self._closers[-1] == "}" and self._counts[-1] % 2 == 0

    def _begin_item(self, text: str) -> None:
        in_pair = self._closers[-1] == "}" and not self._at_key
        self._write((": " if in_pair else ", " if self._counts[-1] else "") + text)
        self._counts[-1] += 1

    def _read_syntax(self, text: str, at: int) -> int:
        if (filler := _FILLER.match(text, at)) and filler[0]:
            return filler.end()
        character = text[at]
        if character in ")]}":
            unpaired = self._closers[-1] == "}" and not self._at_key
            self._write((": null" if unpaired else "") + self._closers.pop())
            self._counts.pop()
            self.done = not self._closers
            return at if self.done else at + 1  # the last bracket is the call's tail
        if character in "([{":
            if self._at_key:
                self._begin_item(_quoted(str(self._counts[-1] // 2)))
            self._begin_item("{" if character == "{" else "[")
            self._closers.append("}" if character == "{" else "]")
            self._counts.append(0)
            return at + 1
        for quote in filter(None, self._quotes):
            if text.startswith(quote, at):
                self._begin_item('"')
                self._quote = quote
                return at + len(quote)
            if quote.startswith(text[at : at + len(quote)]):
                return at
        self._word = []
        return at

    def _read_word(self, word: list[str], text: str, at: int) -> int:
        found = (_BARE_KEY if self._at_key else _BARE_VALUE).match(text, at)
        assert found is not None
        word.append(found[0])
        if found.end() < len(text):
            whole, self._word = "".join(word).strip(), None
            self._begin_item(_quoted(whole) if self._at_key else as_json(whole, ANY_TYPE))
        return found.end()

    def _read_string(self, text: str, at: int, last: bool) -> int:
        end, marker = _string_ends(self._quote).find(text, at, last=last)
        self._write(_quoted(text[at:end])[1:-1])
        if marker == self._quote:
            self._write('"')
            self._quote = ""
        elif marker and (escape := _ESCAPE.match(text, end)):
            self._write(self._json_escape(escape[0]))
            return escape.end()
        elif marker and len(text) - end < _LONGEST_ESCAPE and not last:
            return end
        elif marker:
            self._write("\\\\")
        return end + len(marker)

    def _json_escape(self, escape: str) -> str:
        kind = escape[1]
        if kind in "xU":
            return json.dumps(chr(int(escape[2:], 16)))[1:-1]
        if kind in 'u"\\bfnrt' or (kind == "/" and self._quote == '"'):
            return escape
        return "'" if kind == "'" else _quoted(escape)[1:-1]


ArgumentReader = JsonReader | TagReader | LiteralReader


@functools.cache
def _string_ends(quote: str) -> Markers:
    return Markers([quote, "\\"] if len(quote) == 1 else [quote])


def _first(options: list[Markup], text: str, at: int) -> Match | None:
    return next(filter(None, (option.match(text, at) for option in options)), None)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

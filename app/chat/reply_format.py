"""How a model writes its thoughts, text and calls, as data. Parsers and grammars both read it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.app.chat.markup import ID, NAME, leading_marker
from headrace.engine.params import Reasoning

_PLAIN_KEY = re.compile(r"[\w$@.-]+")
_OBJECT_HEAD = re.compile(r'(.*)\{\s*(?:"[^{}]*)?"\{name\}"[^{}]*:\s*', re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class ArgumentFormat:
    """Arguments that are no JSON object. Each is: `key`, its name, `assign`, its value, `end`.

    With an `end` they stand between tags. Without one they are literals, as in `f(a='b', c=1)`.
    """

    key: str = ""
    assign: str
    assign_text: str = ""  # in place of `assign` before a string, where the two differ
    end: str = ""
    separator: str = ""
    quote: str = ""  # around a string. Within a single character, backslashes escape.
    python: bool = False  # True, False and None
    nested: bool = False  # objects and arrays are written in this way too, and not as JSON

    @property
    def escapes(self) -> bool:
        return len(self.quote) == 1

    def write(self, values: dict[str, Any]) -> str:
        return self.separator.join(
            f"{self.label(name, text=isinstance(value, str))}{self.value(value)}{self.end}"
            for name, value in values.items()
        )

    def label(self, name: str, *, text: bool) -> str:
        """Returns all that comes before a value."""
        plain = self.key or _PLAIN_KEY.fullmatch(name)
        assign = self.assign_text if text and self.assign_text else self.assign
        return f"{self.key}{name if plain else self.value(name)}{assign}"

    def value(self, value: object) -> str:
        if isinstance(value, str) and self.escapes:
            escaped = _json(value)[1:-1].replace('\\"', '"').replace(self.quote, f"\\{self.quote}")
            return f"{self.quote}{escaped}{self.quote}"
        if isinstance(value, str):
            return f"{self.quote}{value}{self.quote}"
        if self.nested and isinstance(value, dict):
            return f"{{{self.write(value)}}}"
        if self.nested and isinstance(value, list):
            return f"[{self.separator.join(map(self.value, value))}]"
        return str(value) if self.python and isinstance(value, bool | None) else _json(value)


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are laid out as: `opening`, call, (`separator`, call)..., `closing`.

    A call is `head`, its arguments and `tail`, in which NAME and ID stand for its name and id.
    """

    opening: str = ""
    head: str
    arguments: ArgumentFormat | None = None  # None: a JSON object
    tail: str = ""
    separator: str = ""
    closing: str = ""
    parallel: bool = True  # a reply may hold several
    other_heads: tuple[str, ...] = ()  # which the model was trained to write too
    slips: tuple[str, ...] = ()  # which are read in place of `opening` and `head`, but never forced
    numbered: bool = False  # an id counts the calls; otherwise it is nine letters and digits
    lead: str = field(default="", compare=False)  # the white space before `opening`
    sorted_keys: bool = field(default=False, compare=False)

    @property
    def heads(self) -> tuple[str, ...]:
        return (self.head, *self.other_heads)

    @property
    def marker(self) -> str:
        """What announces the calls. Without one, they can only open a reply."""
        return leading_marker(self.opening + self.head)

    @property
    def before_object(self) -> str | None:
        """If a call is one JSON object that holds its name, the part of `head` before that."""
        found = None if self.arguments else _OBJECT_HEAD.fullmatch(self.head)
        return found[1] if found else None

    @property
    def markup(self) -> str:
        """All its fixed text, in which to look for special tokens."""
        texts = [self.opening, *self.heads, *self.slips, self.tail, self.separator, self.closing]
        if form := self.arguments:
            texts += [form.key, form.assign, form.assign_text, form.end, form.quote]
        return " ".join(texts)

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """Returns the text of these calls, each a name and its arguments in JSON."""
        written = []
        for number, (name, arguments) in enumerate(calls):
            if self.arguments and isinstance(values := json.loads(arguments), dict):
                arguments = self.arguments.write(values)
            call_id = str(number) if self.numbered else f"call{number:05}"
            head, tail = (
                t.replace(ID, call_id).replace(NAME, name) for t in (self.head, self.tail)
            )
            written.append(f"{head}{arguments}{tail}")
        return f"{self.opening}{self.separator.join(written)}{self.closing}"


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """A reply is a thought, then text, then calls, and may lack any of them."""

    calls: CallFormat
    thought: Reasoning | None = None  # None: all that the model writes is its answer
    thinks: bool = False  # any model may open a think block; this one was taught to
    text_start: str = ""  # where there is one, every part of a reply is a message with a header
    text_end: str = ""
    other_text_starts: tuple[str, ...] = ()  # which the model may write instead

    @property
    def framed(self) -> bool:
        return bool(self.text_start)

    @property
    def markup(self) -> str:
        """The fixed text around thoughts and text."""
        thought = (self.thought.start, self.thought.end) if self.thought else ()
        return " ".join([*thought, self.text_start, self.text_end, *self.other_text_starts])


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

"""Writes llguidance's dialect of Lark. Each method returns an expression for use in a rule."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from headrace.engine.decoding.schemas.fitting import Fitted

ANY_TEXT = "ANY_TEXT"

# One line break and its indentation, or one space: pretty-printing fits, and idling does not.
_JSON_WHITESPACE = r" |\n[ \t]{0,20}"


class LarkWriter:
    """Raises ValueError for what it cannot write."""

    def __init__(
        self,
        special_ids: Mapping[str, int],
        fit: Callable[[dict[str, Any], bool], Fitted] = lambda schema, strict: Fitted(schema),
    ) -> None:
        """`fit` is given each JSON schema and whether it is strict, and says what to enforce."""
        self.has_schemas = self.has_rules = False  # rules of the user's own, that is
        self.passed_over: set[str] = set()
        self._fit = fit
        self._special_ids = special_ids
        self._lines = [f"{ANY_TEXT}: /(?s:.*)/"]
        self._parts: list[dict[str, Any]] = []
        longest_first = sorted(special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def finish(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._lines])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._parts]})

    def rule(self, body: str, attribute: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{attribute}: {body}")
        return name

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def literal(self, text: str) -> str:
        """This text, with any special token in it as that token."""
        pieces = [
            f"<[{self._special_ids[piece]}]>" if piece in self._special_ids else _quote(piece)
            for piece in self._special.split(text)
            if piece
        ]
        return " ".join(pieces) or '""'

    def marker(self, text: str) -> str:
        """A literal that wins over any longer match which begins with it."""
        if self._special.search(text):
            return self.literal(text)
        return self.rule(_quote(text), "[lazy]")

    def text_through(self, end: str, text: str = ANY_TEXT) -> str:
        """`text` up to the first `end`, and `end` itself, whether spelled out or as tokens."""
        spelled = self.rule(f"{text} {_quote(end)}", "[lazy]")
        special = self._special.search(end)
        if special is None:
            return spelled
        before = self._terminal(f"{text} {_quote(end[: special.start()])}")
        return self.either([spelled, f"{before} {self.literal(end[special.start() :])}"])

    def choice(self, options: Iterable[str]) -> str:
        return self._terminal(" | ".join(map(_quote, options)))

    def regex(self, pattern: str) -> str:
        if not pattern:
            raise ValueError("the pattern is empty")
        return self._terminal(f"/{regex_to_lark(pattern, 'd')}/")

    def regex_without(self, pattern: str, excluded: Iterable[str]) -> str:
        holding = self._terminal(f"{ANY_TEXT} {self.choice(excluded)} {ANY_TEXT}")
        return self._terminal(f"{self.regex(pattern)} & ~{holding}")

    def json_schema(self, schema: object, *, strict: bool = True) -> str:
        """Unless `strict`, keywords that cannot be enforced are passed over instead of refused."""
        if schema is True:
            schema = {}
        if not isinstance(schema, dict):
            raise ValueError("a JSON schema must be an object")
        self.has_schemas = True
        fitted = self._fit(schema, strict)
        self.passed_over |= fitted.passed_over
        options = {"whitespace_pattern": _JSON_WHITESPACE}
        return self._part(json_schema=fitted.schema | {"x-guidance": options})

    def grammar(self, lark_or_gbnf: str) -> str:
        self.has_rules = True
        try:
            return self._part(lark_grammar=any_to_lark(lark_or_gbnf))
        except RecursionError:
            raise
        except Exception as error:  # the converter raises bare exceptions
            message = f"it is neither Lark with a `start:` rule nor valid GBNF ({error})"
            raise ValueError(message) from error

    def _terminal(self, body: str) -> str:
        name = f"TERMINAL_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _part(self, **grammar: object) -> str:
        name = f"part_{len(self._parts)}"
        self._parts.append({"name": name, **grammar})
        return f"@{name}"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

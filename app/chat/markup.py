"""Finds a format's fixed text in a stream, which may stop in the middle of it."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

# Places in a format's text, for a tool's name, a call's id and an argument's name.
NAME, ID, KEY = "{name}", "{id}", "{key}"

_MARKER = r"<[^<>\s{]+(?: \w+)?>|\[[A-Z_/]+\]"
_LEADING = re.compile(rf"{_MARKER}|<[^<>\s{{]+")
_ATOM = re.compile(rf"{_MARKER}|\{{name\}}|\{{id\}}|\w+|.", re.DOTALL)
_WORD = re.compile(
    rf"{_MARKER}|\{{key\}}|(?:\{{name\}}|\{{id\}})(?:\{{id\}}|[\w.:/-])*|[][{{}}:,]|[^][{{}}:,\s]+"
)
# Every run is bounded, so that little is ever held back and read again.
_SPACE = re.compile(r"\s{0,64}")
_NAME_RUN = re.compile(r"[\w.:/-]{0,200}")
_LONGEST_KEY = 256


def leading_marker(text: str) -> str:
    """Returns the tag or control token with which the text begins, if there is one."""
    found = _LEADING.match(text)
    return found[0] if found else ""


def markers(text: str) -> list[str]:
    """Returns the tags and control tokens in a text."""
    return re.findall(_MARKER, text)


def atoms(text: str) -> list[str]:
    """Splits a text into markers, words and single characters."""
    return _ATOM.findall(text)


def partial_marker_at(text: str, marker: str) -> int:
    """Where an unfinished `marker` begins at the end of `text`; its length if nowhere."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


class Markers:
    """Finds the first of several markers."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = list(dict.fromkeys(filter(None, texts)))
        self._pattern = re.compile("|".join(map(re.escape, self._texts)) or "(?!)")

    def find(self, text: str, at: int, *, last: bool) -> tuple[int, str]:
        """Returns where the plain text after `at` ends, and the marker there if it is whole."""
        if found := self._pattern.search(text, at):
            return found.start(), found[0]
        starts = () if last else (partial_marker_at(text, marker) for marker in self._texts)
        return max(at, min(starts, default=len(text))), ""


class Match(NamedTuple):
    end: int
    name: str  # what stood in the place of NAME or KEY
    whole: bool  # otherwise the text ran out, and more of it will decide


class Markup:
    """Fixed text with places in it. It matches whatever white space stands between its words."""

    def __init__(self, text: str) -> None:
        self.marker = leading_marker(text)
        self._words = _WORD.findall(text)

    def match(
        self, text: str, at: int, accepts: Callable[[str], bool] = lambda name: True
    ) -> Match | None:
        name = ""
        for index, word in enumerate(self._words):
            at = _run_end(_SPACE, text, at)
            if word == KEY:
                closer = self._words[index + 1][0]
                pattern = re.compile(rf"[^\n{re.escape(closer)}]{{0,{_LONGEST_KEY}}}")
                end = _run_end(pattern, text, at)
                name = text[at:end].strip()
            elif word.startswith((NAME, ID)):
                if (end := _run_end(_NAME_RUN, text, at)) == len(text):
                    return Match(end, name, False)
                if not (found := _pattern(word).fullmatch(text, at, end)):
                    return None
                if NAME in word and not accepts(name := found["name"]):
                    return None
            elif text.startswith(word, at):
                end = at + len(word)
            else:
                ran_out = len(text) - at < len(word) and word.startswith(text[at:])
                return Match(len(text), name, False) if ran_out else None
            at = end
        return Match(at, name, True)


class TrailingSpace:
    """Holds back the white space at the end of a stream until more text follows it."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def push(self, text: str) -> str:
        """Returns what can be given out now."""
        given = text.rstrip()
        before = self.take() if given and self._held else ""
        if len(given) < len(text):
            self._held.append(text[len(given) :])
        return before + given

    def take(self) -> str:
        held, self._held = "".join(self._held), []
        return held


def _run_end(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


@functools.cache
def _pattern(word: str) -> re.Pattern[str]:
    pattern = re.escape(word).replace(re.escape(NAME), "(?P<name>.+)")
    return re.compile(pattern.replace(re.escape(ID), r"[\w-]+"))

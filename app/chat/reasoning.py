"""Separates a think block from the answer after it, as the text streams."""

from collections.abc import Iterable

from headrace.app.chat.markup import TrailingSpace, partial_marker_at
from headrace.engine.params import Reasoning


class ThoughtSplitter:
    """Agrees with the engine's `StopMatcher` on where the answer begins."""

    def __init__(self, markers: Reasoning) -> None:
        self._markers = markers
        self._undecided = not markers.opened
        self._trimming = markers.opened  # the white space after a marker belongs to neither part
        self._held = ""  # what may be the beginning of a marker
        self._space = TrailingSpace()
        self.opened = markers.opened  # there is a think block
        self.closed = False

    @property
    def done(self) -> bool:
        """All further text is the answer."""
        return not (self._undecided or self._trimming) and self.opened == self.closed

    def push(self, text: str, *, last: bool) -> tuple[str, str]:
        """What can now be given out of the thought, and of the answer."""
        start, end = self._markers.start, self._markers.end
        if self.opened and not (self.closed or self._trimming or self._held or end[0] in text):
            return self._space.push(text), ""
        text, self._held = self._held + text, ""
        if self._undecided:
            opening = text.lstrip()
            if start.startswith(opening) and opening != start and not last:
                self._space.push(text[: len(text) - len(opening)])
                self._held = opening
                return "", ""
            self._undecided, text = False, self._space.take() + text
            if opening.startswith(start):
                self.opened = self._trimming = True
                text = opening.removeprefix(start)
        if self.opened == self.closed:
            return "", self._trim(text)
        thought, closed, answer = text.partition(end)
        if not (closed or last):
            safe = partial_marker_at(thought, end)
            thought, self._held = thought[:safe], thought[safe:]
        given = self._space.push(self._trim(thought))
        if not closed:
            return given, ""
        self.closed = self._trimming = True
        return given, self._trim(answer)

    def _trim(self, text: str) -> str:
        if self._trimming:
            text = text.lstrip()
            self._trimming = not text
        return text


class ThoughtCounter:
    """Counts the tokens of a think block, its markers and the white space after it included."""

    def __init__(self, markers: Reasoning) -> None:
        self._splitter = ThoughtSplitter(markers)
        self._seen = 0
        self.count = 0
        self.done = False

    def push(self, tokens: Iterable[str]) -> None:
        for token in tokens:
            self._splitter.push(token, last=False)
            self.done = self._splitter.done
            if self.done:
                return
            self._seen += 1
            if self._splitter.opened:
                self.count = self._seen

"""Separates a think block from the answer after it, as the text streams."""

from collections.abc import Iterable

from headrace.engine.params import Reasoning


class ThoughtSplitter:
    """Agrees with the engine's `StopMatcher` on where the answer begins."""

    def __init__(self, markers: Reasoning) -> None:
        self._markers = markers
        self._undecided = not markers.opened
        self._thinking = markers.opened
        self._trimming = markers.opened  # the white space after a marker belongs to neither part
        self._held = ""
        self.opened = markers.opened  # there is a think block

    @property
    def done(self) -> bool:
        """All further text is the answer."""
        return not (self._undecided or self._thinking or self._trimming)

    def push(self, text: str, *, last: bool) -> tuple[str, str]:
        """What can now be given out of the thought, and of the answer."""
        text, self._held = self._held + text, ""
        start, end = self._markers.start, self._markers.end
        if self._undecided:
            if start.startswith(opening := text.lstrip()) and opening != start and not last:
                self._held = text
                return "", ""
            self._undecided = False
            if opening.startswith(start):
                self.opened = self._thinking = self._trimming = True
                text = opening.removeprefix(start)
        if not self._thinking:
            return "", self._trim(text)
        thought, closed, answer = text.partition(end)
        safe = len(thought) if closed or last else partial_marker_at(thought, end)
        given = thought[:safe].rstrip()
        if not closed:
            self._held = thought[len(given) :]
            return self._trim(given), ""
        given = self._trim(given)
        self._thinking, self._trimming = False, True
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


def partial_marker_at(text: str, marker: str) -> int:
    """Where an unfinished `marker` begins at the end of `text`; its length if nowhere."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at

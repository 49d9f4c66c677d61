"""Finds stop strings in a stream of text, and lets nothing of one out."""

from dataclasses import replace
from enum import Enum, auto

from headrace.engine.params import SamplingParams


class _Phase(Enum):
    UNDECIDED = auto()  # a think block may still open
    THINKING = auto()
    AFTER_THINKING = auto()  # the white space before the answer
    ANSWER = auto()


class StopMatcher:
    """Its state is immutable values, so a shallow copy is a fork."""

    def __init__(self, params: SamplingParams) -> None:
        self._stops = params.stop_strings
        self._initials = frozenset(stop[0] for stop in self._stops)
        self._include = params.include_stop_str_in_output
        self._reasoning = reasoning = params.reasoning
        if reasoning and reasoning.answer:  # all that comes before the answer is passed over
            self._reasoning = replace(reasoning, end=reasoning.answer, opened=True)
        self._held = ""
        self._thought_tail = ""
        self._phase = _Phase.ANSWER
        if self._reasoning:
            self._phase = _Phase.THINKING if self._reasoning.opened else _Phase.UNDECIDED

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def push(self, text: str, *, armed: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to send, and the stop string that ends it, if any."""
        if not self._stops:
            return text, None
        thought, text = self._split_thought(self.flush() + text)
        matches = [
            (at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0
        ]
        if matches and armed:
            end, start, stop = min(matches)  # the first to end, however the text was cut up
            return thought + text[: end if self._include else start], stop
        safe = self._start_of_partial_stop(text)
        self._held += text[safe:]
        return thought + text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _start_of_partial_stop(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                    return start
        return len(text)

    def _split_thought(self, text: str) -> tuple[str, str]:
        """What belongs to the think block, and what to the answer."""
        if self._reasoning is None or self._phase is _Phase.ANSWER:
            return "", text
        start, end = self._reasoning.start, self._reasoning.end
        if self._phase is _Phase.UNDECIDED:
            if text.lstrip().startswith(start):
                self._phase = _Phase.THINKING
            elif start.startswith(text.lstrip()):
                self._held = text
                return "", ""
            else:
                self._phase = _Phase.ANSWER
                return "", text
        rest = text
        if self._phase is _Phase.THINKING:
            seen = self._thought_tail + text
            self._thought_tail = seen[-len(end) :]
            _, closed, rest = seen.partition(end)
            if not closed:
                return text, ""
        answer = rest.lstrip()
        self._phase = _Phase.ANSWER if answer else _Phase.AFTER_THINKING
        return text[: len(text) - len(answer)], answer

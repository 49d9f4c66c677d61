"""Decides how many tokens each sequence should guess, and guesses them by prompt lookup."""

from array import array
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from headrace.engine.cache.context import Context
from headrace.engine.scheduling.cost import CostModel, Work
from headrace.engine.scheduling.sequence import Sequence

_NGRAM_SIZES = (4, 2)  # the longer match is the better guess
_PRIOR = 0.6  # the acceptance rate assumed of a new sequence, with the weight of two trials
_MEMORY = 0.96  # of past trials, per step; so a sequence that backed off tries again in time


@dataclass(slots=True)
class _Record:
    accepted: float = 0.0
    tried: float = 0.0
    ngram_ends: dict[bytes, int] = field(default_factory=dict)  # the latest of each
    indexed: int = 1

    @property
    def acceptance(self) -> float:
        return (self.accepted + 2 * _PRIOR) / (self.tried + 2)

    def look_up(self, tokens: "array[int]", count: int) -> list[int]:
        """What followed the sequence's last few tokens when they occurred before."""
        for end in range(self.indexed, len(tokens)):
            for size in _NGRAM_SIZES:
                self.ngram_ends[tokens[max(0, end - size) : end].tobytes()] = end
        self.indexed = len(tokens)
        for size in _NGRAM_SIZES:
            if found := self.ngram_ends.get(tokens[-size:].tobytes()):
                return (tokens[found : found + count].tolist() * count)[:count]  # a short loop
        return []


class Speculator:
    """With a draft model the guesses are placeholders, which the runner fills in."""

    def __init__(self, cost: CostModel, most: int, draft_share: float | None) -> None:
        self.drafts = 0
        self.drafted = 0
        self.accepted = 0
        self._cost = cost
        self._most = most
        self.draft_share = draft_share  # a draft model's step, as a part of the target's
        self._records: WeakKeyDictionary[Context, _Record] = WeakKeyDictionary()

    def propose(self, sequences: list[Sequence]) -> None:
        """Set the drafts of the sequences that are about to decode.

        Guessing needs the last token, so while others run ahead, a sequence that guesses sits
        out every other step. It then guesses only if that should win more than one token.
        """
        self._deepen(sequences)
        if any(sequence.in_flight and not sequence.drafts for sequence in sequences):
            for sequence in sequences:
                if sequence.drafts:
                    rate = self._records[sequence.context].acceptance
                    if sum(rate ** (depth + 1) for depth in range(len(sequence.drafts))) <= 1:
                        sequence.drafts = []

    def _deepen(self, sequences: list[Sequence]) -> None:
        """One token at a time, while that raises tokens per second."""
        keys = sum(len(sequence.context.tokens) for sequence in sequences)
        work = Work(len(sequences), len(sequences), keys, keys)
        seconds, expected = self._cost.seconds(work), float(len(sequences))
        draft_step = seconds * (self.draft_share or 0.0)
        guessing = [self._guess(s) for s in sequences if s.request.may_speculate]
        for depth in range(1, self._most + 1):
            guessing = [(s, rate, guess) for s, rate, guess in guessing if len(guess) >= depth]
            if not guessing:
                return
            count, keys = len(guessing), sum(s.scheduled for s, _, _ in guessing)
            deeper = Work(
                work.tokens + count, work.logit_rows + count, work.keys, work.pairs + keys
            )
            each = (self._cost.seconds(deeper) - self._cost.seconds(work) + draft_step) / count
            guessing = [
                entry for entry in guessing if entry[1] ** depth * seconds > expected * each
            ]
            for sequence, rate, guess in guessing:
                sequence.drafts = guess[:depth]
                work = work.plus(1, sequence.scheduled, 1)._replace(keys=work.keys)
                seconds, expected = seconds + each, expected + rate**depth

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        record = self._records[sequence.context]
        record.accepted += accepted
        record.tried += min(accepted + 1, drafted)
        self.drafts += 1
        self.drafted += drafted
        self.accepted += accepted

    def _guess(self, sequence: Sequence) -> tuple[Sequence, float, list[int]]:
        if (record := self._records.get(sequence.context)) is None:
            record = self._records[sequence.context] = _Record()
        record.accepted *= _MEMORY
        record.tried *= _MEMORY
        count = min(self._most, sequence.request.max_tokens - sequence.generated - 1)
        if self.draft_share is not None:
            return sequence, record.acceptance, [0] * count
        return sequence, record.acceptance, record.look_up(sequence.context.tokens, count)

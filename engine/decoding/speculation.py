"""Decides how many tokens each sequence should guess, from how guesses and steps have fared."""

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from headrace.engine.cache.context import Context
from headrace.engine.decoding.step_times import StepTimes
from headrace.engine.models.drafters.base import Drafter, Guesser
from headrace.engine.scheduling.cost import CostModel, Work
from headrace.engine.scheduling.sequence import Plan, Sequence

_PRIOR = 0.6  # the acceptance rate assumed of a drafter that has not been tried lately
# What an assumed rate weighs. More clings to bad guesses; less gives up on middling ones.
_PRIOR_TRIALS = 2
# Of past trials, per step, so that what has backed off tries again in time.
_MEMORY = 0.99
_TRIAL_MEMORY = 0.97  # a sequence forgets faster while it drafts, since its text changes
_CANDIDATES_A_STEP = 16  # that are weighed on average, while no depth pays


@dataclass(slots=True)
class _Trials:
    accepted: float = 0.0
    tried: float = 0.0

    def fade(self, memory: float) -> None:
        self.accepted *= memory
        self.tried *= memory

    def rate(self, prior: float) -> float:
        return (self.accepted + _PRIOR_TRIALS * prior) / (self.tried + _PRIOR_TRIALS)


class _Candidate(NamedTuple):
    sequence: Sequence
    rate: float  # of acceptance
    guess: list[int]


class Speculator:
    def __init__(self, cost: CostModel, drafter: Drafter, most: int) -> None:
        self.drafts = 0
        self.drafted = 0
        self.accepted = 0
        self.times = StepTimes(cost, drafter)
        self._drafter = drafter
        self._most = most
        self._last_depth: int | None = None  # None after a step with prompts
        self._rest = 0  # steps until it weighs drafting again
        self._trials = _Trials()  # of all sequences, which is what a new one starts from
        self._records: WeakKeyDictionary[Context, tuple[_Trials, Guesser]] = WeakKeyDictionary()

    def propose(self, sequences: list[Sequence], room: int) -> None:
        """Sets the drafts of the sequences that are about to decode, up to `room` tokens in all.

        Guessing needs the last token, so while others run ahead, a sequence that guesses sits
        out every other step. It then guesses only if that should win more than one token.
        """
        if not sequences:
            return
        self._trials.fade(_MEMORY)
        if self._rest:
            self._rest -= 1
            return
        prior = self._trials.rate(_PRIOR)
        candidates = [self._candidate(s, prior) for s in sequences if s.request.may_speculate]
        levels = self._best_levels(sequences, candidates, room)
        self._rest = 0 if levels else len(candidates) // _CANDIDATES_A_STEP
        for depth, level in enumerate(levels, 1):
            for sequence, _, guess in level:
                sequence.drafts = guess[:depth]
        if levels and any(sequence.in_flight and not sequence.drafts for sequence in sequences):
            for sequence, rate, _ in levels[0]:
                if sum(rate ** (depth + 1) for depth in range(len(sequence.drafts))) <= 1:
                    sequence.drafts = []

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        own = self._records[sequence.context][0]
        own.fade(_TRIAL_MEMORY)
        for trials in (self._trials, own):
            trials.accepted += accepted
            trials.tried += min(accepted + 1, drafted)
        self.drafts += 1
        self.drafted += drafted
        self.accepted += accepted

    def time_step(self, plan: Plan, seconds: float) -> None:
        """Hears how long after the step before it this one ended, the host's work included."""
        chunks, depth = plan.chunks, None
        if all(chunk.sequence.generated and chunk.end - chunk.start == 1 for chunk in chunks):
            depth = max((len(chunk.drafts) for chunk in chunks), default=0)
        # The first plain step of a run could not be prepared ahead, as the rest are.
        if depth or depth == self._last_depth == 0:
            self.times.learn(len(plan.decodes) + len(chunks), plan.work, depth, seconds)
        self._last_depth = depth

    def _best_levels(
        self, sequences: list[Sequence], candidates: list[_Candidate], room: int
    ) -> list[list[_Candidate]]:
        """Returns those that guess a first token, a second and so on, for the most tokens a second.

        The cost model says who could gain at each depth, and measurements say which depth does.
        """
        count, times = len(sequences), self.times
        keys = sum(len(sequence.context.tokens) for sequence in sequences)
        work, expected = Work(count, count, keys, keys), float(count)
        seconds = times.estimate(count, work, 0)
        best, best_depth = expected / (seconds * times.correction(count, 0)), 0
        levels: list[list[_Candidate]] = []
        for depth in range(1, self._most + 1):
            if not (candidates := [each for each in candidates if len(each.guess) >= depth][:room]):
                break
            added = times.estimate(count, _deeper(work, candidates), depth) - seconds
            least = expected * added / len(candidates) / seconds
            if not (candidates := [each for each in candidates if each.rate**depth > least]):
                break
            levels.append(candidates)
            work, room = _deeper(work, candidates), room - len(candidates)
            expected += sum(each.rate**depth for each in candidates)
            seconds = times.estimate(count, work, depth)
            if (speed := expected / (seconds * times.correction(count, depth))) > best:
                best, best_depth = speed, depth
        return levels[:best_depth]

    def _candidate(self, sequence: Sequence, prior: float) -> _Candidate:
        context = sequence.context
        if (record := self._records.get(context)) is None:
            record = self._records[context] = _Trials(), self._drafter.new_guesser()
        trials, guesser = record
        trials.fade(_MEMORY)
        count = min(self._most, sequence.request.max_tokens - sequence.generated - 1)
        return _Candidate(sequence, trials.rate(prior), guesser(context.tokens, count))


def _deeper(work: Work, candidates: list[_Candidate]) -> Work:
    count, keys = len(candidates), sum(each.sequence.scheduled for each in candidates)
    return Work(work.tokens + count, work.logit_rows + count, work.keys, work.pairs + keys)

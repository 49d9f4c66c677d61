"""Beam search on forked blocks, as transformers does it with `early_stopping=False`."""

from collections.abc import Sequence as Items
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from headrace.engine.backends.sampling import SamplerOutput
from headrace.engine.decoding.hypothesis import Hypothesis
from headrace.engine.decoding.sampling import drawn_token
from headrace.engine.decoding.search import Emit, Search
from headrace.engine.outputs import Output, TokenLogprobs
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.scheduling.sequence import Sequence
from headrace.engine.worker.step import Draw, SamplingState


class _Option(NamedTuple):
    """A token that may extend a beam."""

    logprob: float  # after bias, penalties and mask: what the search ranks by
    report: TokenLogprobs


@dataclass(eq=False)
class _Beam:
    hypothesis: Hypothesis
    score: float = 0.0  # the sum of logprobs; divided by the length penalty once finished
    unsent: list[Output] = field(default_factory=list)  # a piece for each token
    options: list[_Option] = field(default_factory=list)


class Beams(Search):
    def __init__(
        self, root: Hypothesis, sampling: SamplingState, queues: SequenceQueues, emit: Emit
    ) -> None:
        params = root.params
        # Enough options that a full width goes on even if the best of them all end.
        self._options = params.width + max(params.width, len(root.endings.tokens))
        ranking = replace(
            sampling,
            temperature=sampling.temperature if params.temperature else 0.0,
            top_k=0,
            top_p=1.0,
            min_p=0.0,
            top_logprobs=max(self._options, params.logprobs or 0),
            processed=True,
        )
        super().__init__(root, ranking, queues, emit)
        self._live: dict[Sequence, _Beam] = {}
        self._finished: list[_Beam] = []  # best first
        self._reports_raw = params.logprobs_mode != "processed"

    def hypothesis(self, sequence: Sequence) -> Hypothesis:
        return self._live[sequence].hypothesis

    def cut_short(self, sequence: Sequence) -> None:
        for beam in self._live.values():
            beam.unsent.append(beam.hypothesis.cut_short())
            self._finished.append(replace(beam, score=self._penalized(beam)))
        self._finished.sort(key=lambda beam: -beam.score)
        self._rebranch([])
        self._send_best()

    def draws(self, sequence: Sequence, drafts: int) -> list[Draw]:
        beam = self._live.setdefault(sequence, _Beam(self._root))
        ranking = Draw(0, mask=beam.hypothesis.mask())
        if self._params.logprobs is not None and self._reports_raw:
            return [ranking, Draw(0, raw=True)]
        return [ranking]

    def accept(
        self, sequence: Sequence, drawn: SamplerOutput, index: int, drafts: Items[int] = ()
    ) -> int:
        self._live[sequence].options = self._read_options(drawn, index)
        # A preempted beam must catch up first, since its children will share its blocks.
        if any(s.context.computed < s.context.length for s in self._live):
            return 0
        generated = len(self._live)
        survivors = self._select()
        if survivors and self._can_improve(survivors[0][1]):
            self._rebranch(survivors)
            self._send_common_prefix()
        else:
            self._rebranch([])
            self._send_best()
        return generated

    def _read_options(self, drawn: SamplerOutput, row: int) -> list[_Option]:
        drawn_token(drawn, row)
        ranked, wanted = drawn.top(row), self._params.logprobs
        reported = drawn.top(row, raw=self._reports_raw)
        top = drawn.top(row + 1) if wanted is not None and self._reports_raw else ranked
        options = []
        for (token, logprob), (_, value) in zip(ranked[: self._options], reported, strict=False):
            rank = 0 if wanted is None else 1 + sum(other > value for _, other in top)
            options.append(_Option(logprob, TokenLogprobs(token, value, rank, top[: wanted or 0])))
        return options

    def _select(self) -> list[tuple[Sequence, _Beam]]:
        """Extend the beams: hold those that end, and return the rest with their parents."""
        candidates = [
            (beam.score + option.logprob, sequence, beam, option.report)
            for sequence, beam in self._live.items()
            for option in beam.options
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        survivors: list[tuple[Sequence, _Beam]] = []
        for place, (score, sequence, parent, report) in enumerate(candidates):
            hypothesis = parent.hypothesis.fork()
            piece = hypothesis.advance(report.token_id)
            if self._params.logprobs is not None:
                piece.logprobs = [report]
            beam = _Beam(hypothesis, score, [*parent.unsent, piece])
            if not piece.finish_reason:
                survivors.append((sequence, beam))
            elif place < self._width:
                self._finished.append(replace(beam, score=self._penalized(beam)))
            at_limit = hypothesis.length == hypothesis.max_tokens and place + 1 >= self._width
            if len(survivors) == self._width or at_limit:
                break
        self._finished.sort(key=lambda beam: -beam.score)
        del self._finished[self._width :]
        return survivors

    def _penalized(self, beam: _Beam) -> float:
        return beam.score / float(beam.hypothesis.length**self._params.length_penalty)

    def _can_improve(self, best: _Beam) -> bool:
        return len(self._finished) < self._width or self._penalized(best) > self._finished[-1].score

    def _rebranch(self, survivors: list[tuple[Sequence, _Beam]]) -> None:
        """A parent's first child takes over its sequence, and the others fork it."""
        parents = {parent for parent, _ in survivors}
        for sequence in self._live.keys() - parents:
            self._queues.retire(sequence)
        self._live = {}
        for parent, beam in survivors:
            taken = parent in self._live
            self._live[self._queues.fork(parent, len(self._live)) if taken else parent] = beam
        for sequence, beam in self._live.items():
            sequence.append(beam.unsent[-1].token_ids[0])
            sequence.awaits_mask = beam.hypothesis.constraint is not None

    def _send_common_prefix(self) -> None:
        """What every live and held beam agrees on is part of every choice, whichever win."""
        beams = [*self._live.values(), *self._finished]
        common = 0
        for first, *others in zip(*(beam.unsent for beam in beams), strict=False):
            if any(other is not first for other in others):
                break
            common += 1
        if common:
            for index in range(self._params.n):
                self._emit(_join(index, beams[0].unsent[:common]))
            for beam in beams:
                del beam.unsent[:common]

    def _send_best(self) -> None:
        """A narrow grammar can leave fewer hypotheses than choices; they then repeat."""
        for index in range(self._params.n):
            self._emit(_join(index, self._finished[index % len(self._finished)].unsent))


def _join(index: int, pieces: list[Output]) -> Output:
    output = Output(index)
    for piece in pieces:
        output.extend(piece)
    return output

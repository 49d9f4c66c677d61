"""Independent choices: one prefill, then each draws its own tokens."""

from headrace.engine.backends.batch import SamplerOutput, SampleRow, pending_token
from headrace.engine.decoding.hypothesis import Hypothesis
from headrace.engine.decoding.sampling import drawn_token, read_logprobs
from headrace.engine.decoding.search import Emit, Search
from headrace.engine.outputs import Output
from headrace.engine.scheduling.queues import Seating
from headrace.engine.scheduling.sequence import Chunk, Sequence


class Choices(Search):
    def __init__(self, root: Hypothesis, seating: Seating, emit: Emit) -> None:
        super().__init__(root, seating, emit)
        self._hypotheses = [root]
        self._scored = self._params.logprobs is not None

    def rows(self, chunk: Chunk) -> list[SampleRow]:
        sequence, rules = chunk.sequence, self._rules
        # A constrained sequence neither runs ahead nor is speculated.
        constraint = self._hypotheses[sequence.choice].constraint
        if len(self._hypotheses) < self._params.width:
            choices = range(self._params.width)
            rows = [rules.row(sequence, choice, constraint=constraint) for choice in choices]
        elif chunk.end > len(sequence.context.tokens):
            rows = [rules.row(sequence, sequence.choice, [pending_token(sequence.last_row)])]
        else:
            rows = [rules.row(sequence, sequence.choice, constraint=constraint)]
            for count in range(1, len(chunk.drafts) + 1):
                rows.append(rules.row(sequence, sequence.choice, chunk.drafts[:count]))
                rows[-1].source = count
        return rows

    def accept(self, chunk: Chunk, draws: SamplerOutput) -> int:
        sequence, row = chunk.sequence, chunk.first_row
        if len(self._hypotheses) < self._params.width:
            others = range(1, self._params.width)
            self._hypotheses += [self._root.fork() for _ in others]
            family = [sequence, *(self._seating.fork(sequence, choice) for choice in others)]
            for member in family:
                self._advance(member, draws, row + member.choice)
            return len(family)
        token, accepted = self._advance(sequence, draws, row), 0
        # A draft stands only if it is the very token drawn, so speculation changes no answer.
        while accepted < len(chunk.drafts) and token == chunk.drafts[accepted]:
            if sequence.retired:
                break
            sequence.confirm_draft()
            accepted += 1
            token = self._advance(sequence, draws, row + accepted)
        return 1 + accepted

    def _advance(self, sequence: Sequence, draws: SamplerOutput, row: int) -> int:
        token = drawn_token(draws, row)
        sequence.append(token)
        piece = self._hypotheses[sequence.choice].advance(token)
        piece.index = sequence.choice
        if self._scored:
            piece.logprobs = [read_logprobs(draws, row)]
        if piece.finish_reason:
            self._seating.retire(sequence)
        self._deliver(piece)
        return token

    def _deliver(self, piece: Output) -> None:
        self._emit(piece)


class BestOf(Choices):
    """Samples more choices than were asked for, and keeps the likeliest per token."""

    def __init__(self, root: Hypothesis, seating: Seating, emit: Emit) -> None:
        super().__init__(root, seating, emit)
        self._scored = True
        self._outputs = [Output(choice) for choice in range(self._params.width)]
        self._unfinished = self._params.width

    def rows(self, chunk: Chunk) -> list[SampleRow]:
        rows = super().rows(chunk)
        for row in rows:
            row.top_logprobs = max(row.top_logprobs, 0)
        return rows

    def _deliver(self, piece: Output) -> None:
        self._outputs[piece.index].extend(piece)
        self._unfinished -= piece.finish_reason is not None
        if self._unfinished:
            return
        ranked = sorted(self._outputs, key=_mean_logprob, reverse=True)
        for index, output in enumerate(ranked[: self._params.n]):
            output.index = index
            if self._params.logprobs is None:
                output.logprobs = None
            self._emit(output)


def _mean_logprob(output: Output) -> float:
    return sum(scored.logprob for scored in output.logprobs or ()) / len(output.token_ids)

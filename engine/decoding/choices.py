"""Independent choices: one prefill, then each draws its own tokens."""

from collections.abc import Sequence as Items
from dataclasses import replace

from headrace.engine.backends.sampling import SamplerOutput
from headrace.engine.decoding.hypothesis import Hypothesis
from headrace.engine.decoding.sampling import drawn_token, read_logprobs
from headrace.engine.decoding.search import Emit, Search
from headrace.engine.outputs import Output
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.scheduling.sequence import Sequence
from headrace.engine.worker.step import Draw, SamplingState


class Choices(Search):
    def __init__(
        self, root: Hypothesis, sampling: SamplingState, queues: SequenceQueues, emit: Emit
    ) -> None:
        super().__init__(root, sampling, queues, emit)
        self._hypotheses = [root]
        self._scored = sampling.top_logprobs >= 0
        self._endings = root.endings.tokens
        # Before so many tokens, one that is no ending needs only its text.
        watched = self._scored or root.stops or root.budget
        self._ordinary_until = 0 if watched else root.max_tokens - 1

    def hypothesis(self, sequence: Sequence) -> Hypothesis:
        return self._hypotheses[sequence.choice]

    def cut_short(self, sequence: Sequence) -> None:
        piece = self.hypothesis(sequence).cut_short()
        piece.index, piece.logprobs = sequence.choice, [] if self._scored else None
        self._queues.retire(sequence)
        self._emit(piece)

    def draws(self, sequence: Sequence, drafts: int) -> list[Draw]:
        mask = self._hypotheses[sequence.choice].mask()  # drafts count only while there is none
        if len(self._hypotheses) < self._width:
            return [Draw(choice, mask=mask) for choice in range(self._width)]
        return [Draw(sequence.choice, count, mask) for count in range(drafts + 1)]

    def accept(
        self, sequence: Sequence, drawn: SamplerOutput, index: int, drafts: Items[int] = ()
    ) -> int:
        if len(self._hypotheses) < self._width:
            return self._fork(sequence, drawn, index)
        budget = self._hypotheses[sequence.choice].budget
        if budget and budget.spent:  # the draws after the drafts had this token's mask too
            drafts = ()
        token, count = self._advance(sequence, drawn, index), 1
        for draft in drafts:
            # A draft stands only if it is the very token drawn, so speculation changes no answer.
            if draft != token or sequence.retired or (budget and budget.spent):
                break
            sequence.confirm_draft()
            token = self._advance(sequence, drawn, index + count)
            count += 1
        return count

    def accept_ordinary(self, sequence: Sequence, token: int) -> str | None:
        if sequence.generated >= self._ordinary_until or token < 0 or token in self._endings:
            return None
        sequence.append(token)
        hypothesis = self._hypotheses[sequence.choice]
        hypothesis.length += 1
        return hypothesis.detokenizer.push(token)

    def _fork(self, sequence: Sequence, drawn: SamplerOutput, index: int) -> int:
        others = range(1, self._width)
        self._hypotheses += [self._root.fork() for _ in others]
        for member in [sequence, *(self._queues.fork(sequence, choice) for choice in others)]:
            self._advance(member, drawn, index + member.choice)
        return self._width

    def _advance(self, sequence: Sequence, drawn: SamplerOutput, index: int) -> int:
        token = drawn_token(drawn, index)
        sequence.append(token)
        hypothesis = self._hypotheses[sequence.choice]
        piece = hypothesis.advance(token)
        sequence.awaits_mask = hypothesis.constraint is not None
        piece.index = sequence.choice
        if self._scored:
            piece.logprobs = [read_logprobs(drawn, index)]
        if piece.finish_reason:
            self._queues.retire(sequence)
        self._emit(piece)
        return token


class BestOf(Choices):
    """Samples more choices than were asked for, and keeps the likeliest per token."""

    def __init__(
        self, root: Hypothesis, sampling: SamplingState, queues: SequenceQueues, emit: Emit
    ) -> None:
        scored = replace(sampling, top_logprobs=max(sampling.top_logprobs, 0))
        super().__init__(root, scored, queues, self._hold)
        self._emit_winner = emit
        self._outputs = [Output(choice) for choice in range(self._width)]
        self._unfinished = self._width

    def _hold(self, piece: Output) -> None:
        self._outputs[piece.index].extend(piece)
        self._unfinished -= piece.finish_reason is not None
        if self._unfinished:
            return
        ranked = sorted(self._outputs, key=_mean_logprob, reverse=True)
        for index, output in enumerate(ranked[: self._params.n]):
            output.index = index
            if self._params.logprobs is None:
                output.logprobs = None
            self._emit_winner(output)


def _mean_logprob(output: Output) -> float:
    return sum(scored.logprob for scored in output.logprobs or ()) / len(output.token_ids)

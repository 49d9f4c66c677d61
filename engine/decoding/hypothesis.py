"""One continuation of a prompt: turns each token into text, and knows when it has ended."""

import copy
from dataclasses import dataclass, replace

from headrace.engine.backends.sampling import Mask
from headrace.engine.decoding.constraint import Constraint
from headrace.engine.decoding.detokenizer import Detokenizer
from headrace.engine.decoding.sampling import Endings
from headrace.engine.decoding.stops import StopMatcher
from headrace.engine.decoding.thinking_budget import ThinkingBudget
from headrace.engine.outputs import Output
from headrace.engine.params import SamplingParams


@dataclass(slots=True)
class Hypothesis:
    params: SamplingParams
    endings: Endings
    max_tokens: int
    detokenizer: Detokenizer
    stops: StopMatcher | None
    constraint: Constraint | None
    budget: ThinkingBudget | None = None
    length: int = 0

    def mask(self) -> Mask | None:
        """The tokens that may come next; None: all."""
        mask = self.endings.mask(self.constraint, self.length)
        return self.budget.narrow(mask) if self.budget else mask

    def advance(self, token_id: int) -> Output:
        """The piece of output that this token adds. The caller sets its index and logprobs."""
        self.length += 1
        if token_id in self.endings.tokens:
            shown = self.params.include_stop_str_in_output
            piece = Output(0, self.detokenizer.push(token_id) if shown else "", [token_id])
            piece.finish_reason = "stop"
            piece.stop_reason = None if token_id in self.endings.eos else token_id
        else:
            piece = Output(0, self.detokenizer.push(token_id), [token_id])
            if self.length == self.max_tokens:
                piece.finish_reason = "length"
            if self.budget is not None:
                self.budget.advance(token_id, piece.text)
            if self.constraint is not None:
                self.constraint.advance(token_id)
                if self.constraint.finished:
                    piece.finish_reason = "stop"
        return self._release_text(piece)

    def cut_short(self) -> Output:
        """The last piece, when there is no room for another token."""
        return self._release_text(Output(0, finish_reason="length"))

    def fork(self) -> "Hypothesis":
        return replace(
            self,
            detokenizer=self.detokenizer.fork(),
            stops=copy.copy(self.stops),
            budget=copy.copy(self.budget),
            constraint=self.constraint and self.constraint.fork(),
        )

    def _release_text(self, piece: Output) -> Output:
        if piece.finish_reason:
            piece.text += self.detokenizer.flush()
        if self.stops is not None:
            self._cut_at_stop(piece, self.stops)
        return piece

    def _cut_at_stop(self, piece: Output, stops: StopMatcher) -> None:
        piece.text, stop = stops.push(piece.text, armed=self.length >= self.params.min_tokens)
        if stop is not None:
            piece.finish_reason, piece.stop_reason = "stop", stop
        elif piece.finish_reason:
            piece.text += stops.flush()
        else:
            piece.lags = stops.holding and self.params.logprobs is not None

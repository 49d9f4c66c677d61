"""One continuation of a prompt: turns each token into text, and knows when it has ended."""

import copy
from dataclasses import dataclass

from headrace.engine.decoding.constraint import Constraint
from headrace.engine.decoding.detokenizer import Detokenizer
from headrace.engine.decoding.sampling import Rules
from headrace.engine.decoding.stops import StopMatcher
from headrace.engine.outputs import Output


@dataclass(slots=True)
class Hypothesis:
    rules: Rules
    max_tokens: int
    detokenizer: Detokenizer
    stops: StopMatcher
    constraint: Constraint | None
    length: int = 0

    def advance(self, token_id: int) -> Output:
        """The piece of output that this token adds. The caller sets its index and logprobs."""
        rules, piece = self.rules, Output(0, token_ids=[token_id])
        self.length += 1
        if token_id in rules.eos or token_id in rules.stop_token_ids:
            piece.finish_reason = "stop"
            piece.stop_reason = None if token_id in rules.eos else token_id
            shown = rules.params.include_stop_str_in_output
            text = self.detokenizer.push(token_id) if shown else ""
        else:
            text = self.detokenizer.push(token_id)
            if self.constraint is not None:
                self.constraint.advance(token_id)
            if self.constraint is not None and self.constraint.finished:
                piece.finish_reason = "stop"
            elif self.length == self.max_tokens:
                piece.finish_reason = "length"
        if piece.finish_reason:
            text += self.detokenizer.flush()
        piece.text, stop = self.stops.push(text, armed=self.length >= rules.params.min_tokens)
        if stop is not None:
            piece.finish_reason, piece.stop_reason = "stop", stop
        elif piece.finish_reason:
            piece.text += self.stops.flush()
        return piece

    def fork(self) -> "Hypothesis":
        constraint = self.constraint and self.constraint.fork()
        detokenizer, stops = self.detokenizer.fork(), copy.copy(self.stops)
        return Hypothesis(self.rules, self.max_tokens, detokenizer, stops, constraint, self.length)

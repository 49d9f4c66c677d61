"""How long replies have lately taken, from their first token to their last."""

from headrace.engine.frontend.generation import Generation, Observer
from headrace.engine.params import SamplingParams

_SMOOTHING = 0.1


class DecodeTimeEstimator(Observer):
    def __init__(self) -> None:
        self._token_seconds = 0.0
        self._reply_tokens = 0.0

    def ended(self, generation: Generation) -> None:
        if generation.caller.background:  # it sits out steps, so it says nothing of live replies
            return
        first, last = generation.first_token_at, generation.ended_at
        tokens = generation.generated_tokens / (generation.n * len(generation.prompts))
        if generation.error or first is None or last is None or tokens < 2:
            return
        weight = _SMOOTHING if self._reply_tokens else 1.0
        self._token_seconds += weight * ((last - first) / (tokens - 1) - self._token_seconds)
        self._reply_tokens += weight * (tokens - self._reply_tokens)

    def decode_seconds(self, params: SamplingParams) -> float:
        tokens = max(self._reply_tokens, params.min_tokens)
        if params.max_tokens is not None:
            tokens = params.max_tokens if params.ignore_eos else min(tokens, params.max_tokens)
        # max_tokens is the client's, and may be too large for a float.
        return min(tokens, 1 << 32) * self._token_seconds

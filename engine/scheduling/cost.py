"""Predicts how long a step takes, and learns from each one that ran."""

import math
from typing import NamedTuple

from headrace.engine.info import ModelInfo

# A modest CPU. Calibration at start-up, then real steps, correct it for the machine at hand.
_BYTES_PER_SECOND = 30e9
_FLOPS = 200e9
_LEARNING_RATE = 0.15


class Work(NamedTuple):
    """Counts what a step computes, in the units that `CostModel` prices."""

    tokens: int = 0
    logit_rows: int = 0
    keys: int = 0  # cached tokens read, once for each sequence
    pairs: int = 0  # of a query and a key
    encoder_flops: int = 0  # of images

    def plus(self, tokens: int, before: int, logit_rows: int = 0) -> "Work":
        """Returns this work with a chunk of `tokens` added, which follow `before` cached ones."""
        return Work(
            self.tokens + tokens,
            self.logit_rows + logit_rows,
            self.keys + before + tokens,
            self.pairs + tokens * (before + (tokens + 1) // 2),
            self.encoder_flops,
        )


class CostModel:
    """Predicts a step's seconds from its `Work`.

    Reading the weights overlaps with multiplying by them; attention and images come on top.
    """

    learns = True  # if not, no timing changes what is scheduled

    def __init__(self, info: ModelInfo, token_bytes: int) -> None:
        head = info.vocab_size * info.hidden_size
        self._weights = 2 * (info.body_parameters + head) / _BYTES_PER_SECOND
        self._rates = [  # seconds for each field of Work
            2 * info.body_parameters / _FLOPS,
            2 * head / _FLOPS,
            token_bytes / _BYTES_PER_SECOND,
            4 * info.attention_width / _FLOPS,
            1 / _FLOPS,
        ]

    def seconds(self, work: Work) -> float:
        token, row, key, pair, flop = self._rates
        matmuls = math.hypot(self._weights, token * work.tokens + row * work.logit_rows)
        return matmuls + key * work.keys + pair * work.pairs + flop * work.encoder_flops

    def added_seconds(self, work: Work) -> float:
        """Returns the time that `work` adds to steps that are busy anyway."""
        return sum(rate * amount for rate, amount in zip(self._rates, work, strict=True))

    def calibrate(self, one_token: float, many_tokens: float, tokens: int) -> None:
        """Rescale from two timed steps, one bound by memory and one by arithmetic."""
        memory = one_token / self._weights
        arithmetic = many_tokens / tokens / self._rates[0]
        self._weights = one_token
        scales = (arithmetic, arithmetic, memory, arithmetic, arithmetic)
        self._rates = [rate * scale for rate, scale in zip(self._rates, scales, strict=True)]

    def learn(self, work: Work, seconds: float) -> None:
        """Move each rate by its share of the error, so that all stay positive."""
        predicted = self.seconds(work)
        error = min(max(seconds / predicted, 0.25), 3.0) - 1  # one hiccup must not count for much
        step = _LEARNING_RATE * error / predicted
        parts = [rate * amount for rate, amount in zip(self._rates, work, strict=True)]
        arithmetic = parts[0] + parts[1]
        matmuls = math.hypot(self._weights, arithmetic)
        parts[0] *= arithmetic / matmuls
        parts[1] *= arithmetic / matmuls
        self._weights *= 1 + step * self._weights**2 / matmuls
        self._rates = [r * (1 + step * part) for r, part in zip(self._rates, parts, strict=True)]

"""A request's parameters, resolved against the model, and turned into rows for the sampler."""

import secrets
from collections.abc import Mapping
from collections.abc import Sequence as Items

import numpy as np
from numpy.typing import NDArray

from headrace.engine.backends.batch import Floats, Ints, Penalties, SamplerOutput, SampleRow
from headrace.engine.decoding.constraint import Constraint
from headrace.engine.errors import GenerationError
from headrace.engine.info import ModelInfo
from headrace.engine.outputs import TokenLogprobs
from headrace.engine.params import SamplingParams
from headrace.engine.scheduling.sequence import Sequence

_GREEDY_BELOW = 1e-5  # a lower temperature would overflow float32 logits
_SMALLEST_PENALTY = 1e-5  # and so would a lower repetition penalty
_64_BITS = (1 << 64) - 1


class Rules:
    def __init__(self, params: SamplingParams, info: ModelInfo, eos: frozenset[int]) -> None:
        def resolve(name: str, default: float) -> float:
            value = getattr(params, name)
            return float(info.sampling_defaults.get(name, default) if value is None else value)

        self.params = params
        self.eos = frozenset() if params.ignore_eos else eos
        self.stop_token_ids = frozenset(params.stop_token_ids)
        self._grammar_eos = min(eos, default=None)
        self._endings = np.array([*self.eos | self.stop_token_ids], np.uint32)
        self._seed = _mix((secrets.randbits(64) if params.seed is None else params.seed) & _64_BITS)
        temperature = resolve("temperature", 1)
        self._temperature = temperature if temperature >= _GREEDY_BELOW else 0.0
        self._top_k = int(min(max(resolve("top_k", 0), 0), info.vocab_size))
        self._top_p = resolve("top_p", 1)
        self._min_p = resolve("min_p", 0)
        self._repetition = max(resolve("repetition_penalty", 1), _SMALLEST_PENALTY)
        self._penalized = bool(
            params.presence_penalty or params.frequency_penalty or self._repetition != 1
        )
        banned = dict.fromkeys(self.eos | self.stop_token_ids, -np.inf)
        self._bias = _as_arrays(params.logit_bias)
        self._early_bias = _as_arrays({**params.logit_bias, **banned})
        self._top_logprobs = -1 if params.logprobs is None else params.logprobs

    def row(
        self,
        sequence: Sequence,
        choice: int,
        ahead: Items[int] = (),
        constraint: Constraint | None = None,
    ) -> SampleRow:
        """For the token that follows the sequence's own and those `ahead`."""
        params, generated = self.params, sequence.generated + len(ahead)
        mask, early = constraint.mask() if constraint else None, generated < params.min_tokens
        if mask is not None and (early or self.stop_token_ids):
            mask, early = self._settle_endings(mask, early=early)
        row = SampleRow(
            bias=self._early_bias if early else self._bias,
            mask=mask,
            top_logprobs=self._top_logprobs,
            processed=params.logprobs_mode == "processed",
        )
        if self._temperature:
            row.uniform = _uniform(self._seed, choice, sequence.context.length + len(ahead))
            row.temperature, row.top_k = self._temperature, self._top_k
            row.top_p, row.min_p = self._top_p, self._min_p
        if self._penalized:
            context = sequence.context
            history = np.array([*ahead], np.int32)
            history = np.concatenate([context.tokens[-context.window :], history], dtype=np.int32)
            row.penalties = Penalties(
                params.presence_penalty,
                params.frequency_penalty,
                self._repetition,
                history,
                max(0, len(history) - generated),
            )
        return row

    def _settle_endings(
        self, mask: NDArray[np.uint32], *, early: bool
    ) -> tuple[NDArray[np.uint32], bool]:
        """Where a grammar may end, a stop token may end it; where it must, min_tokens yields."""
        endings, eos = np.zeros_like(mask), self._grammar_eos
        np.bitwise_or.at(endings, self._endings // 32, np.uint32(1) << self._endings % 32)
        if eos is not None and mask[eos // 32] >> eos % 32 & 1:
            mask = mask | endings
        return mask, early and bool((mask & ~endings).any())


def drawn_token(draws: SamplerOutput, row: int) -> int:
    if (token := draws.token(row)) < 0:
        raise GenerationError(
            "no token could be drawn: the logits were not finite, or every token was ruled out"
        )
    return token


def read_logprobs(draws: SamplerOutput, row: int) -> TokenLogprobs:
    return TokenLogprobs(
        drawn_token(draws, row), draws.logprob(row), draws.rank(row), draws.top(row)
    )


def _as_arrays(bias: Mapping[int, float]) -> tuple[Ints, Floats] | None:
    if not bias:
        return None
    return np.array(list(bias), np.int32), np.array(list(bias.values()), np.float32)


def _uniform(seed: int, choice: int, position: int) -> float:
    """In [0, 1), from these three alone, so that no other request or restart can shift it."""
    return (_mix(_mix(seed ^ choice) ^ position) >> 11) / (1 << 53)


def _mix(x: int) -> int:
    """One round of SplitMix64."""
    x = (x + 0x9E3779B97F4A7C15) & _64_BITS
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _64_BITS
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _64_BITS
    return x ^ (x >> 31)

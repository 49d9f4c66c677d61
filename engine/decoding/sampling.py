"""A request's parameters, resolved against the model: how it draws, and which tokens end it."""

import secrets
from collections.abc import Mapping

import numpy as np

from headrace.engine.backends.sampling import Bias, Mask, SamplerOutput
from headrace.engine.decoding.constraint import Constraint
from headrace.engine.errors import GenerationError
from headrace.engine.info import ModelInfo
from headrace.engine.outputs import TokenLogprobs
from headrace.engine.params import SamplingParams
from headrace.engine.worker.step import SamplingState

_GREEDY_BELOW = 1e-5  # a lower temperature would overflow float32 logits
_SMALLEST_PENALTY = 1e-5  # and so would a lower repetition penalty


class Endings:
    """The tokens that end a choice."""

    def __init__(self, params: SamplingParams, eos: frozenset[int]) -> None:
        self.eos = frozenset() if params.ignore_eos else eos
        self.tokens = self.eos | frozenset(params.stop_token_ids)
        self._params = params
        self._grammar_eos = min(eos, default=None)

    def mask(self, constraint: Constraint | None, generated: int) -> Mask | None:
        """Where a grammar may end, a stop token may end it; where it must, min_tokens yields."""
        if constraint is None:
            return None
        mask, early = constraint.mask(), generated < self._params.min_tokens
        if not (early or self._params.stop_token_ids):
            return mask
        ids = np.array([*self.tokens], np.uint32)
        endings = np.zeros_like(mask)
        eos = self._grammar_eos
        np.bitwise_or.at(endings, ids // 32, np.uint32(1) << ids % 32)
        if eos is not None and mask[eos // 32] >> eos % 32 & 1:
            mask = mask | endings
        going_on = mask & ~endings
        return going_on if early and going_on.any() else mask


def resolve_sampling(
    params: SamplingParams, info: ModelInfo, endings: Endings, *, constrained: bool
) -> SamplingState:
    """A constrained request's `min_tokens` is part of its masks instead."""

    def resolve(name: str, default: float) -> float:
        value = getattr(params, name)
        return float(info.sampling_defaults.get(name, default) if value is None else value)

    temperature = resolve("temperature", 1)
    greedy = temperature < _GREEDY_BELOW
    repetition = max(resolve("repetition_penalty", 1), _SMALLEST_PENALTY)
    penalties = (params.presence_penalty, params.frequency_penalty, repetition)
    min_tokens = params.min_tokens if endings.tokens and not constrained else 0
    banned = dict.fromkeys(endings.tokens, -np.inf)
    suppressed = info.sampling_defaults.get("suppress_tokens", ())
    bias = {**params.logit_bias, **{i: -np.inf for i in suppressed if 0 <= i < info.vocab_size}}
    return SamplingState(
        seed=secrets.randbits(64) if params.seed is None else params.seed,
        temperature=0.0 if greedy else temperature,
        top_k=0 if greedy else int(min(max(resolve("top_k", 0), 0), info.vocab_size)),
        top_p=1.0 if greedy else resolve("top_p", 1),
        min_p=0.0 if greedy else resolve("min_p", 0),
        top_logprobs=-1 if params.logprobs is None else params.logprobs,
        processed=params.logprobs_mode == "processed",
        bias=_as_arrays(bias),
        min_tokens=min_tokens,
        early_bias=_as_arrays(bias | banned) if min_tokens else None,
        penalties=None if penalties == (0, 0, 1) else penalties,
    )


def drawn_token(drawn: SamplerOutput, index: int) -> int:
    if (token := drawn.tokens[index]) < 0:
        raise GenerationError(
            "no token could be drawn: the logits were not finite, or every token was ruled out"
        )
    return token


def read_logprobs(drawn: SamplerOutput, index: int) -> TokenLogprobs:
    return TokenLogprobs(
        drawn_token(drawn, index), drawn.logprob(index), drawn.rank(index), drawn.top(index)
    )


def _as_arrays(bias: Mapping[int, float]) -> Bias | None:
    if not bias:
        return None
    return np.array(list(bias), np.int32), np.array(list(bias.values()), np.float32)

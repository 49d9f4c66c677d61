"""How to give a model a sequence's next tokens. Caches differ in that, so a trial settles it."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from headrace.engine.models.fallback.compatibility import IncompatibleError
from headrace.engine.models.fallback.split import SplitModel

TRIAL_TOKENS = 8

_LONGEST_CHUNK = 512
_MOST_SCORES = 1 << 25  # that eager attention holds at once, [heads, chunk, context]: 128 MiB
_WRONG = 0.05  # a relative error that rounding does not explain
_NOISE = 1e-4


@dataclass(frozen=True)
class Feeder:
    model: SplitModel
    heads: int  # of attention
    caches: bool = True
    chunks: bool = True  # a cache that has seen tokens can take several more at once
    positions: bool = False  # the model does not work them out from its cache

    def feed(self, token_ids: Tensor, start: int, cache: Any) -> tuple[Tensor, Any]:
        """Hidden states [T, H] of the tokens from position `start` on, and the cache after them."""
        if not self.caches:
            return self.model.body(token_ids)[0], None
        scores = max(self.heads, 1) * (start + len(token_ids))  # for each token of a chunk
        longest = min(_LONGEST_CHUNK, max(1, _MOST_SCORES // scores))
        size = longest if self.chunks else 1 if start else len(token_ids)
        cache, parts = cache if start else self.model.new_cache(), []
        for chunk in token_ids.split(size):
            inputs = {"cache": cache}
            if self.positions:
                inputs["position_ids"] = start + torch.arange(len(chunk), device=chunk.device)[None]
            hidden, cache = self.model.body(chunk, **inputs)
            parts.append(hidden)
            start += len(chunk)
        return torch.cat(parts), cache


def choose_feeder(model: SplitModel, prompts: Tensor, heads: int) -> Feeder:
    """The fastest that agrees with whole prompts [2, TRIAL_TOKENS], run without a cache."""
    whole = torch.stack([model.body(prompt)[0] for prompt in prompts])
    if not relative_error(model.body(prompts[0, :3])[0], whole[0, :3]) < _WRONG:
        raise IncompatibleError("its attention is not causal")

    def error(feeder: Feeder, sizes: list[int]) -> float:
        try:
            return relative_error(_side_by_side(feeder, prompts, sizes)[:, 3:], whole[:, 3:])
        except Exception:  # its cache cannot be used in this way
            return math.inf

    feeder, singly = Feeder(model, heads), [3] + [1] * (TRIAL_TOKENS - 3)
    least = error(feeder, singly)
    if model.takes_positions and least > _NOISE:
        told = replace(feeder, positions=True)
        if (other := error(told, singly)) < least / 2:
            feeder, least = told, other
    if not least < _WRONG:
        return Feeder(model, heads, caches=False)
    return replace(feeder, chunks=error(feeder, [3, 3, TRIAL_TOKENS - 6]) < 3 * least + _NOISE)


def relative_error(ours: Tensor, theirs: Tensor) -> float:
    """Of the median token, as rounding may send one to another expert."""
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median())


def _side_by_side(feeder: Feeder, prompts: Tensor, sizes: list[int]) -> Tensor:
    """In turns and from copies, so that all that is remembered must be in the cache."""
    caches: list[Any] = [None] * len(prompts)
    columns, start = [], 0
    for chunks in prompts.split(sizes, dim=1):
        fed = [
            feeder.feed(chunk, start, copy.deepcopy(cache))
            for chunk, cache in zip(chunks, caches, strict=True)
        ]
        columns.append(torch.stack([hidden for hidden, _ in fed]))
        caches, start = [cache for _, cache in fed], start + chunks.shape[1]
    return torch.cat(columns, dim=1)

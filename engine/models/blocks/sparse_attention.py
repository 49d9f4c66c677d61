"""Attention in which each query sees only the groups of tokens that an indexer chooses for it."""

from typing import Any

import torch
from torch import Tensor

from headrace.engine.backends.layers import Convolution, Indexer, Norm, Rope
from headrace.engine.cache.specs import PagedLatent, RecurrentState
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.config import ModelConfig, UnsupportedError
from headrace.engine.models.parameters import Matrix, Vector
from headrace.engine.models.weights import Weights

_RATIOS = (2, 4, 8, 16)  # so that no group straddles two blocks of the usual size
_NORMS = ("q_layernorm.weight", "k_layernorm.weight")


class SparseAttention(SelfAttention):
    def __init__(self, config: ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self._indexer = GroupIndexer(config)
        self.children = [self._indexer]

    def attend(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, cache, ratio = context.ops, context.paged(self), self._indexer.ratio
        groups = self._indexer.forward(x, context)
        queries, keys, values = self.project(x, context)
        ops.store(keys, values, self.attention, cache, context.batch)
        return ops.attend_groups(queries, groups, ratio, self.attention, cache, context.batch)


class GroupIndexer(Block):
    """From [T, H] to each token's choice of groups: see `Indexer`. Every rank has all of it."""

    name = "indexer"

    def __init__(self, config: ModelConfig) -> None:
        heads, dim = config.size("indexer_n_heads"), config.size("indexer_head_dim")
        self.ratio = ratio = config.size("indexer_compress_ratio")
        chosen, rest = divmod(config.size("indexer_budget"), ratio)
        self._rope, hidden = config.rope(), config.hidden_size
        if rest or config.size("indexer_kv_heads") > 1 or 2 * len(self._rope.frequencies) > dim:
            raise ValueError("the indexer's sizes do not fit each other")
        if ratio not in _RATIOS or dim % ratio:
            raise UnsupportedError(f"its indexer has groups of {ratio} tokens and {dim} dimensions")

        self._sizes = heads, dim, ratio, chosen
        self._eps, self._offset = float(config["rms_norm_eps"]), config.get("norm_offset", 0.0)
        self._pool = _Pool(dim, self._rope, ratio)
        self.children = [self._pool]
        self.cache_spec = PagedLatent(dim // ratio, 0)
        self.attention_width = heads * dim // (2 * ratio)
        inputs = {"index_qk_proj": Matrix((heads + 1) * dim, hidden)}
        if config.get("split_indexer"):
            inputs = {"q_proj": Matrix(heads * dim, hidden), "k_proj": Matrix(dim, hidden)}
        self._inputs = list(inputs)
        self.parameters = inputs | dict.fromkeys(_NORMS, Vector((dim,)))

    def load(self, weights: Weights) -> None:
        query, key = (Norm(weights.vector(name) + self._offset, self._eps) for name in _NORMS)
        self._indexer = Indexer(*self._sizes, query, key)
        self._input, self._rope = weights.linear(*self._inputs), weights.on_device(self._rope)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, batch, cache, own = context.ops, context.batch, context.paged(self), self._indexer
        widths = own.dim, 2 * len(self._rope.frequencies)
        queries, key = context.split(ops.linear(x, self._input), own.heads * own.dim, own.dim)
        with_turns = ops.with_turns(key, self._rope, batch)
        mean, first_turns = context.split(self._pool.forward(with_turns, context), *widths)
        ops.store_index(mean, first_turns, own, cache, batch)
        turns = ops.columns(with_turns, own.dim, sum(widths))
        return ops.choose_groups(queries, turns, own, cache, batch)


class _Pool(Block):
    """The mean of the latest `ratio` keys, and the cosines and sines of the first of those.

    As a convolution, it keeps an unfinished group in the recurrent state, where a draft can be
    undone. An image's tokens do not turn by their place in the sequence, so turns are kept too.
    """

    def __init__(self, dim: int, rope: Rope, ratio: int) -> None:
        self._dim, self._shape = dim, (ratio, dim + 2 * len(rope.frequencies))
        self.cache_spec = RecurrentState((ratio - 1) * self._shape[1])

    def load(self, weights: Weights) -> None:
        taps = torch.zeros(self._shape, device=weights.backend.device)
        taps[:, : self._dim] = 1 / len(taps)
        taps[0, self._dim :] = 1
        self._convolution = Convolution(taps)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.ops.convolve(x, self._convolution, context.states(self), context.batch)

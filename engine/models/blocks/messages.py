"""How a later pass through looped layers reads the pass before it. Every rank has all of this."""

import torch
from torch import Tensor

from headrace.engine.backends.layers import DepthQueries, Norm
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.parameters import Matrix, Vector
from headrace.engine.models.weights import Weights

MESSAGES = ("q", "k", "v", "mlp")  # a layer gets one for each of these inputs
PAIRED_QUERIES = ("middle_cycle_cross_pass_queries", "middle_cycle_cross_pass_kv_queries")

_MERGED_QUERIES = "message_input.query"  # as transformers holds them
_GATES = ("forget_gate_proj", "message_gate_proj")


class MessageQueries(Block):
    """Holds the queries [4, H] that mix each looped layer's messages from the earlier pass."""

    def __init__(self, config: ModelConfig, looped: range) -> None:
        self._looped, self._hidden = looped, config.hidden_size
        self._by_layer = bool(config.get("message_queries_by_layer"))  # as llama.cpp has them
        self.parameters = (
            {f"layers.{i}.message_query": Vector((len(MESSAGES), self._hidden)) for i in looped}
            if self._by_layer
            else dict.fromkeys(PAIRED_QUERIES, Vector((2 * len(looped), self._hidden)))
        )

    def load(self, weights: Weights) -> None:
        self.of_layer = dict(zip(self._looped, map(DepthQueries, self._read(weights)), strict=True))

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return x

    def _read(self, weights: Weights) -> Tensor:
        """[layers, 4, H]."""
        if self._by_layer:
            return torch.stack([weights.vector(name) for name in self.parameters])
        if _MERGED_QUERIES in weights:
            merged = {_MERGED_QUERIES: Vector((len(self._looped), len(MESSAGES), self._hidden))}
            return weights.of(weights.block, merged).vector(_MERGED_QUERIES)
        outer, inner = (weights.vector(name).view(-1, 2, self._hidden) for name in PAIRED_QUERIES)
        return torch.cat([outer[:, :1], inner, outer[:, 1:]], dim=1)


class MessageGate(Block):
    """(1 - forget) * x + gain * message, where both gates are a tanh of a low-rank map of both."""

    def __init__(self, config: ModelConfig, name: str) -> None:
        hidden, rank = config.hidden_size, config.size("loop_gate_rank")
        self.name, self._hidden, self._eps = name, hidden, float(config["rms_norm_eps"])
        self.cost = 4 * hidden * rank  # for each later pass to count, since the first skips it
        self.parameters = {
            "down_proj": Matrix(rank, 2 * hidden, uses=0),
            **dict.fromkeys(_GATES, Matrix(hidden, rank, uses=0)),
        }

    def load(self, weights: Weights) -> None:
        ones = torch.ones(2 * self._hidden, device=weights.backend.device)
        self._norm = Norm(ones, self._eps, groups=2)
        self._down, self._gates = weights.linear("down_proj"), weights.linear(*_GATES)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """From the input and its message side by side [T, 2H] to [T, H]."""
        ops, hidden = context.ops, self._hidden
        gates = ops.linear(ops.linear(ops.norm(x, self._norm), self._down), self._gates)
        forgotten, gained = context.split(
            ops.multiply(x, ops.activate(gates, "tanh")), hidden, hidden
        )
        return ops.add(ops.add(ops.columns(x, 0, hidden), ops.scale(forgotten, -1.0)), gained)

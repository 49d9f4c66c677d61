"""The gated delta rule of Qwen3-Next and its successors: a recurrent block in attention's place."""

from typing import Literal

import torch
from torch import Tensor

from headrace.engine.backends.layers import CONVOLUTION_TAPS, GatedDelta, Norm
from headrace.engine.cache.specs import RecurrentState
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.config import ModelConfig, UnsupportedError
from headrace.engine.models.parameters import Matrix, Parameter, Vector, by_part, side_by_side
from headrace.engine.models.weights import Weights


class GatedDeltaNet(Block):
    """See `GatedDelta` for the rule. Ranks share its key heads, each with its value heads."""

    def __init__(
        self,
        config: ModelConfig,
        name: str = "linear_attn",
        *,
        joined_qkvz: bool = False,
        joined_ba: bool = False,
        gate: Literal["silu", "sigmoid"] = "silu",
    ) -> None:
        """A joined weight has all of one key head's parts, and then the next's."""
        shard, hidden = config.shard, config.hidden_size
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        key_heads, heads, key_dim, value_dim = (config.size(f"linear_{size}") for size in sizes)
        if heads % key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        if config.size("linear_conv_kernel_dim") != CONVOLUTION_TAPS or config.activation != "silu":
            raise UnsupportedError("its delta layers have an unusual convolution")
        shard.require(key_heads % shard.size == 0, f"{key_heads} key heads in its delta layers")

        self.name, self._gate, self._eps = name, gate, float(config["rms_norm_eps"])
        self._sizes = shard.head_count(key_heads), shard.head_count(heads), key_dim, value_dim
        self._matrix_size = heads * key_dim * value_dim
        keys = key_heads * key_dim, shard.heads(key_heads, key_dim)
        values = heads * value_dim, shard.heads(heads, value_dim)
        channels, own_channels = 2 * keys[0] + values[0], side_by_side(keys, keys, values)
        state = self._matrix_size + (CONVOLUTION_TAPS - 1) * channels
        self.cache_spec = RecurrentState(state // shard.size)

        by_head, group = (shard.heads(heads),), heads // key_heads
        inputs: dict[str, Parameter] = {}
        if joined_qkvz:
            own = shard.heads(key_heads, 2 * key_dim + 2 * group * value_dim)
            inputs["in_proj_qkvz"] = Matrix(channels + values[0], hidden, (own,))
        else:
            inputs["in_proj_qkv"] = Matrix(channels, hidden, own_channels)
            inputs["in_proj_z"] = Matrix(values[0], hidden, (values[1],))
        if joined_ba:
            inputs["in_proj_ba"] = Matrix(2 * heads, hidden, (shard.heads(heads, 2),))
        else:
            inputs["in_proj_b"] = inputs["in_proj_a"] = Matrix(heads, hidden, by_head)
        self._inputs = list(inputs)
        self.parameters = inputs | {
            "conv1d.weight": Vector((channels, 1, CONVOLUTION_TAPS), own_channels),
            "A_log": Vector((heads,), by_head),
            "dt_bias": Vector((heads,), by_head),
            "norm.weight": Vector((value_dim,)),
            "out_proj": Matrix(hidden, values[0], columns=values[1]),
        }

    @property
    def multiplies(self) -> int:
        return super().multiplies + 3 * self._matrix_size  # to recall, to update and to read

    def load(self, weights: Weights) -> None:
        self.delta = GatedDelta(
            *self._sizes,
            weights.vector("conv1d.weight")[:, 0].T.contiguous(),
            weights.vector("A_log").exp(),
            weights.vector("dt_bias"),
            Norm(weights.vector("norm.weight"), self._eps),  # the one with no offset
            self._gate,
        )
        self.input = weights.linear(*self._inputs, rows=self._input_order())
        self.output = weights.linear("out_proj")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops = context.ops
        projected = ops.linear(x, self.input)
        mixed = ops.gated_delta(projected, self.delta, context.states(self), context.batch)
        return context.all_reduce(ops.linear(mixed, self.output))

    def _input_order(self) -> Tensor | None:
        """The stored rows, as the rule takes them: all of q, then k, v, z, b and a."""
        if len(self._inputs) == 4:
            return None
        delta, group = self.delta, self.delta.value_heads // self.delta.key_heads
        qkvz = torch.arange(delta.channels + delta.outputs)
        ba = torch.arange(len(qkvz), delta.inputs)
        if "in_proj_qkvz" in self._inputs:
            sizes = [delta.key_dim] * 2 + [group * delta.value_dim] * 2
            qkvz = torch.cat(by_part(qkvz, sizes))
        if "in_proj_ba" in self._inputs:
            ba = torch.cat(by_part(ba, [group, group]))
        return torch.cat([qkvz, ba])

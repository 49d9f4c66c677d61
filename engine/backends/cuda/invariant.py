"""The default on CUDA: matmuls and attention whose bits do not depend on the batch."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headrace.engine.backends.base import Experts
from headrace.engine.backends.cuda.agreement import (
    FEW_DECODES,
    AttentionTrial,
    MatmulTrial,
    splits_for,
)
from headrace.engine.backends.cuda.backend import CudaBackend
from headrace.engine.backends.cuda.experts import StackedExperts
from headrace.engine.backends.cuda.kernels.attention import padded_head
from headrace.engine.backends.cuda.kernels.lora import gate_pairs
from headrace.engine.backends.cuda.kernels.matmul import TiledLinear, fixed_order_linear
from headrace.engine.backends.cuda.kernels.packed import PackedLinear
from headrace.engine.backends.cuda.kernels.segmented_attention import segmented_attention
from headrace.engine.backends.cuda.lora import slots_in_use
from headrace.engine.backends.cuda.paths import Paths
from headrace.engine.backends.cuda.staging import Tiles
from headrace.engine.backends.cuda.tiles import (
    PLAIN_ATTENTION,
    ROWS,
    AttentionTiles,
    Ladder,
    plain_tile,
    rung,
    shipped_attention,
    shipped_ladder,
)
from headrace.engine.backends.layers import Activation, Attention, Expert, Linear, Router
from headrace.engine.backends.quantized import Weight
from headrace.engine.options import EngineOptions


class InvariantBackend(CudaBackend):
    """Settles each shape's tiles on first meeting it, which start-up's trial steps see to."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, options: EngineOptions, paths: Paths
    ) -> None:
        super().__init__(device, dtype, options, paths)
        # What has been met, by the name under which its tiles are saved.
        self.matmul_shapes: dict[str, tuple[TiledLinear, torch.dtype]] = {}
        self.attention_shapes: dict[str, tuple[Attention, Tensor]] = {}
        self._ladders: dict[tuple[object, ...], Ladder] = {}
        self._attention_tiles: dict[tuple[object, ...], AttentionTiles] = {}

    def pack(self, weight: Weight, bias: Tensor | None = None, *, lookup: bool = False) -> Linear:
        if packed := self._loader.pack([weight], bias, lookup=lookup):
            return packed
        outputs, inputs = weight.shape
        return TiledLinear(inputs, outputs, self._load(weight), self._load_bias(bias))

    def pack_gated(
        self, gate: Weight, up: Weight, activation: Activation, bias: Tensor | None = None
    ) -> Linear:
        if packed := self._loader.pack([gate, up], bias, activation, alternate=True):
            return packed
        outputs, inputs = gate.shape
        weight = self._load(gate, up, alternate=True)
        bias = None if bias is None else self._load(*bias.chunk(2), alternate=True)
        return TiledLinear(inputs, outputs, weight, bias, activation)

    def pack_experts(
        self, router: Router, experts: Sequence[Expert], activation: Activation
    ) -> Experts:
        stacked = super().pack_experts(router, experts, activation)
        assert isinstance(stacked, StackedExperts)
        stacked.router = TiledLinear(**vars(stacked.router))
        return stacked

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        y = self._multiply(x, weight, self.dtype)
        if lora := slots_in_use(weight):
            lora.add_to(y, x)
        return y

    def gated_linear(self, x: Tensor, weight: Linear) -> Tensor:
        if not (lora := slots_in_use(weight)):
            return self._multiply(x, weight, self.dtype)
        # In float32, as the fused gate has them, so that a token with no adapter keeps its bits.
        assert isinstance(weight, TiledLinear | PackedLinear) and weight.activation is not None
        ungated = replace(weight, outputs=2 * weight.outputs, activation=None)
        pairs = self._multiply(x, ungated, torch.float32)
        lora.add_to(pairs, x, alternate=True)
        return gate_pairs(pairs, weight.activation, self.dtype)

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        return self._multiply(hidden, head, torch.float32)

    def _multiply(self, x: Tensor, linear: Linear, dtype: torch.dtype) -> Tensor:
        if isinstance(linear, PackedLinear):
            return self._multiply_packed(x, linear, dtype)
        assert isinstance(linear, TiledLinear)
        rows, scales = self._operand(x, linear)
        key = (
            linear.weight.shape,
            linear.weight.dtype,
            linear.activation,
            linear.bias is None,
            dtype,
        )
        if (ladder := self._ladders.get(key)) is None:
            ladder = self._ladders[key] = self._choose_ladder(linear, dtype)
        out = fixed_order_linear(rows, scales, linear, ladder[rung(len(rows))], dtype)
        return out.view(*x.shape[:-1], linear.outputs)

    def _operand(self, x: Tensor, linear: TiledLinear) -> tuple[Tensor, Tensor | None]:
        """Rows in the weight's type, and their scales if it has any."""
        return x.to(self.dtype).reshape(-1, x.shape[-1]), None

    def _attend_tiles(
        self,
        queries: tuple[Tensor, Tensor],
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        tiles: Tiles,
        block_tables: Tensor,
        attention: Attention,
    ) -> None:
        key = (attention.heads, keys.shape[1:], attention.sinks is None)
        if (chosen := self._attention_tiles.get(key)) is None:
            chosen = self._attention_tiles[key] = self._choose_attention(attention, keys)
        tile, splits = chosen.chunk if tiles.tokens > 1 else chosen.many, 1
        if chosen.few and tiles.tokens == 1 and len(tiles.records) < FEW_DECODES:
            splits = splits_for(tiles)
            tile = chosen.few if splits > 1 else tile
        segmented_attention(
            queries, keys, values, out, tiles, block_tables, attention, tile, splits
        )

    def _choose_ladder(self, linear: TiledLinear, dtype: torch.dtype) -> Ladder:
        (outputs, inputs), itemsize = linear.weight.shape, linear.weight.itemsize
        name = f"{outputs}x{inputs} {_type_name(linear.weight)}" + " gated" * bool(
            linear.activation
        )
        self.matmul_shapes[name] = linear, dtype
        return self._first_that_agrees(
            f"the matmul {name}",
            self.saved.matmuls.get(name),
            shipped_ladder(self.instruction_set, outputs, inputs, itemsize),
            (plain_tile(itemsize),) * len(ROWS),
            lambda ladder: MatmulTrial(linear, dtype).check(ladder),
        )

    def _choose_attention(self, attention: Attention, keys: Tensor) -> AttentionTiles:
        name = f"{attention.heads}/{attention.kv_heads}x{attention.head_dim} {_type_name(keys)}"
        like = keys.new_empty(0, *keys.shape[1:])  # holds no cache alive
        self.attention_shapes[name] = attention, like
        head_bytes = padded_head(attention.head_dim) * self.dtype.itemsize
        return self._first_that_agrees(
            f"attention {name}",
            self.saved.attention.get(name),
            shipped_attention(self.instruction_set, head_bytes),
            PLAIN_ATTENTION,
            lambda tiles: AttentionTrial(attention, like, self.dtype).check(tiles),
        )


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")

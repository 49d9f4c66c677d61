"""The default on CUDA: matmuls whose bits do not depend on the batch."""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.engine.backends.cuda.agreement import MatmulTrial
from headrace.engine.backends.cuda.backend import CudaBackend
from headrace.engine.backends.cuda.experts import DeviceRouter
from headrace.engine.backends.cuda.kernels.lora import gate_pairs
from headrace.engine.backends.cuda.kernels.matmul import TiledLinear, fixed_order_linear
from headrace.engine.backends.cuda.kernels.packed import PackedLinear
from headrace.engine.backends.cuda.kernels.rows import aligned_rows
from headrace.engine.backends.cuda.lora import adapted, slots_in_use
from headrace.engine.backends.cuda.paths import Paths
from headrace.engine.backends.cuda.tile_choice import type_name
from headrace.engine.backends.cuda.tiles import ROWS, Ladder, plain_tile, rung, shipped_ladder
from headrace.engine.backends.layers import Activation, Linear, PackedRouter, Router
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
        self._ladders: dict[tuple[object, ...], Ladder] = {}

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

    def pack_router(self, router: Router) -> PackedRouter:
        packed = super().pack_router(router)
        assert isinstance(packed, DeviceRouter)
        return replace(packed, logits=TiledLinear(**vars(packed.logits)))

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        return adapted(self._multiply(x, weight, self.dtype), x, weight)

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
        return adapted(self._multiply(hidden, head, torch.float32), hidden, head)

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
            linear.is_block_scaled,
            dtype,
        )
        if (ladder := self._ladders.get(key)) is None:
            ladder = self._ladders[key] = self._choose_ladder(linear, dtype)
        out = fixed_order_linear(rows, scales, linear, ladder[rung(len(rows))], dtype)
        return out.view(*x.shape[:-1], linear.outputs)

    def _operand(self, x: Tensor, linear: TiledLinear) -> tuple[Tensor, Tensor | None]:
        """Rows in the weight's type, and their scales if it has any."""
        return aligned_rows(x, self.dtype), None

    def _choose_ladder(self, linear: TiledLinear, dtype: torch.dtype) -> Ladder:
        (outputs, inputs), itemsize = linear.weight.shape, linear.weight.itemsize
        name = f"{outputs}x{inputs} {type_name(linear.weight)}" + " gated" * bool(linear.activation)
        name += " in blocks" * linear.is_block_scaled
        self.matmul_shapes[name] = linear, dtype
        return self.tiles.first_that_agrees(
            f"the matmul {name}",
            self.tiles.saved.matmuls.get(name),
            shipped_ladder(self.instruction_set, outputs, inputs, itemsize),
            (plain_tile(itemsize),) * len(ROWS),
            lambda ladder: MatmulTrial(linear, dtype).check(ladder),
        )

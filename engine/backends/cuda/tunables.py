"""Packed matmuls and experts, as the start-up check and the tuner see them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from headrace.engine.backends.cuda import tiles
from headrace.engine.backends.cuda.agreement import DisagreementError, random_rows, same_bits
from headrace.engine.backends.cuda.experts import StackedExperts
from headrace.engine.backends.cuda.kernels.experts import mix
from headrace.engine.backends.cuda.kernels.packed import PackedLinear, packed_linear, packed_rows
from headrace.engine.backends.cuda.self_check import check_close
from headrace.engine.backends.cuda.tiles import Ladder, Tile
from headrace.engine.backends.layers import Activation, Expert, Norm, Router
from headrace.engine.backends.quantized import Weight, dequantize
from headrace.engine.backends.reference.backend import ReferenceBackend

Call = Callable[[Tile], Tensor]

_CPU = torch.device("cpu")
_CHECKED_ROWS = 67  # more than one plain tile
COLD_BYTES = 200 << 20  # of a weight's copies: more than an L2 holds, as a model's layers are
MOST_COPIES = 64
_MOST_TOKENS = 8192


class Tunable(ABC):
    name: str
    device: torch.device
    plain: Tile  # which every other must agree with
    shipped: Ladder
    candidates: list[Tile]

    @abstractmethod
    def trial(self, rows: int = _CHECKED_ROWS) -> Call:
        """On random rows."""

    def timed_trials(self, rows: int) -> list[Call]:
        """Together they read more weights than the caches hold."""
        return [self.trial(rows)]

    def check(self, ladder: Iterable[Tile]) -> None:
        run = self.trial()
        expected = run(self.plain)
        for tile in dict.fromkeys(ladder):
            if tile != self.plain and not same_bits(run(tile), expected):
                raise DisagreementError(f"the tile {tile} changes its bits")


class PackedTunable(Tunable):
    def __init__(self, linear: PackedLinear, dtype: torch.dtype, out_dtype: torch.dtype) -> None:
        self._linear, self._dtype, self._out_dtype = linear, dtype, out_dtype
        self.name = linear.name + " gated" * bool(linear.activation)
        self.device = linear.parts[0].planes.codes.device
        self.plain = tiles.plain_packed(dtype.itemsize)
        self.shipped = tiles.shipped_packed(dtype.itemsize)
        self.candidates = tiles.candidate_packed()

    def trial(self, rows: int = _CHECKED_ROWS) -> Call:
        return partial(self._run, self._rows(rows), self._linear)

    def timed_trials(self, rows: int) -> list[Call]:
        x, parts = self._rows(rows), self._linear.parts
        count = min(MOST_COPIES, COLD_BYTES // sum(part.planes.codes.nbytes for part in parts))
        copies = (
            tuple(part._replace(planes=part.planes.map(torch.clone)) for part in parts)
            for _ in range(count)
        )
        return [partial(self._run, x, replace(self._linear, parts=own)) for own in (parts, *copies)]

    def _rows(self, count: int) -> Tensor:
        # A head's logits for thousands of rows would take gigabytes, and no step asks for them.
        count = min(count, max(_CHECKED_ROWS, (1 << 28) // self._linear.outputs))
        return random_rows(count, self._linear.inputs, device=self.device).to(self._dtype)

    def _run(self, x: Tensor, linear: PackedLinear, tile: Tile) -> Tensor:
        return packed_linear(x, linear, tile, self._out_dtype)


class ExpertsTunable(Tunable):
    """Its rows are those of one expert, on average."""

    def __init__(self, experts: StackedExperts, dtype: torch.dtype) -> None:
        self._experts, self._dtype = experts, dtype
        self.name, self.device = experts.name, experts.router.weight.device
        self.shipped = tiles.shipped_experts(dtype.itemsize)
        self.plain, self.candidates = self.shipped[-1], tiles.candidate_packed()

    def trial(self, rows: int = _CHECKED_ROWS) -> Call:
        """All tokens choose the same experts, so that few tokens fill a tile."""
        logits = torch.arange(self._experts.router.outputs, device=self.device) / 64
        return self._call(logits.expand(rows, -1))

    def timed_trials(self, rows: int) -> list[Call]:
        count = self._experts.router.outputs
        # A rung holds everything down to half of its rows, and the first down to none.
        tokens = min(max(1, rows * count // self._experts.chosen // 2), _MOST_TOKENS)
        return [self._call(random_rows(tokens, count, device=self.device, seed=1))]

    def check_values(self, each: Sequence[Expert], activation: Activation, *, fp8: bool) -> None:
        """The last experts, in equal shares, against the reference on the CPU."""
        chosen, router = self._experts.chosen, self._experts.router
        logits = torch.full((3, router.outputs), -1e4, device=self.device)
        logits[:, -chosen:] = 0
        x, expected = self._rows(3).float().cpu(), torch.zeros(3, router.inputs)
        ops, even = ReferenceBackend(_CPU, self._dtype), torch.zeros(chosen, router.inputs)
        own = ops.pack_experts(Router(even, None, chosen, True), each[-chosen:], activation)
        ops.mix_experts(x, own, expected, Norm(torch.ones(router.inputs), 1e-5))
        check_close(self._call(logits)(self.plain), expected, self._dtype, fp8=fp8)

    def _rows(self, count: int) -> Tensor:
        return random_rows(count, self._experts.router.inputs, device=self.device).to(self._dtype)

    def _call(self, logits: Tensor) -> Call:
        own = self._experts
        return partial(mix, self._rows(len(logits)), logits, own.gate_up, own.down, own)


def check_packed(linear: PackedLinear, weight: Weight, dtype: torch.dtype, *, lookup: bool) -> None:
    """`linear` is made of `weight`, with no bias or gate."""
    device, expected = linear.parts[0].planes.codes.device, dequantize(weight).float().cpu()
    x = random_rows(3, linear.inputs, device=device).to(dtype)
    actual = packed_linear(x, linear, tiles.plain_packed(dtype.itemsize), dtype)
    check_close(actual, x.float().cpu() @ expected.T, dtype)
    if lookup:
        check_close(packed_rows(linear, torch.arange(len(weight), device=device)), expected, dtype)

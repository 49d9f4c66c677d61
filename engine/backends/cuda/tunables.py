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
from headrace.engine.backends.cuda.kernels.routing import list_pairs, route
from headrace.engine.backends.cuda.self_check import MismatchError, check_close
from headrace.engine.backends.cuda.tiles import Ladder, Tile
from headrace.engine.backends.layers import Activation, Expert, Router
from headrace.engine.backends.quantized import Weight, dequantize
from headrace.engine.backends.reference import routing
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
        has_grid = any(part.planes.grid is not None for part in linear.parts)
        self.shipped = tiles.shipped_packed(dtype.itemsize, has_grid=has_grid)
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

    def __init__(self, experts: StackedExperts, chosen: int, dtype: torch.dtype) -> None:
        self._experts, self._chosen, self._dtype = experts, chosen, dtype
        self.name, self.device = experts.name, experts.device
        self.shipped = tiles.shipped_experts(dtype.itemsize)
        self.plain, self.candidates = self.shipped[-1], tiles.candidate_packed()

    def trial(self, rows: int = _CHECKED_ROWS) -> Call:
        """All tokens choose the same experts, so that few tokens fill a tile."""
        return self._call(self._last_experts(rows, self._experts.count))

    def timed_trials(self, rows: int) -> list[Call]:
        count = self._experts.count
        # A rung holds everything down to half of its rows, and the first down to none.
        tokens = min(max(1, rows * count // self._chosen // 2), _MOST_TOKENS)
        best = random_rows(tokens, count, device=self.device, seed=1).topk(self._chosen)
        return [self._call(torch.cat([best.indices.float(), best.values], dim=1))]

    def check_values(self, each: Sequence[Expert], activation: Activation, *, fp8: bool) -> None:
        """Compares the last experts with the reference on the CPU."""
        ops, routes = ReferenceBackend(_CPU, self._dtype), self._last_experts(3, self._chosen).cpu()
        own = ops.pack_experts(each[-self._chosen :], activation)
        expected = ops.mix_experts(self._rows(3).float().cpu(), routes, own)
        check_close(self.trial(3)(self.plain), expected, self._dtype, fp8=fp8)

    def _last_experts(self, tokens: int, count: int) -> Tensor:
        """Routes to the last of `count` experts, with weights that differ."""
        ranks = torch.arange(self._chosen, device=self.device)
        return torch.cat([count - 1.0 - ranks, 1 / (2 + ranks)]).repeat(tokens, 1)

    def _rows(self, count: int) -> Tensor:
        return random_rows(count, self._experts.gate_up.inputs, device=self.device).to(self._dtype)

    def _call(self, routes: Tensor) -> Call:
        own, x = self._experts, self._rows(len(routes))
        return partial(mix, x, routes, list_pairs(routes, own.count), own.gate_up, own.down)


def check_packed(linear: PackedLinear, weight: Weight, dtype: torch.dtype, *, lookup: bool) -> None:
    """`linear` is made of `weight`, with no bias or gate."""
    device, expected = linear.parts[0].planes.codes.device, dequantize(weight).float().cpu()
    x = random_rows(3, linear.inputs, device=device).to(dtype)
    actual = packed_linear(x, linear, tiles.plain_packed(dtype.itemsize), dtype)
    check_close(actual, x.float().cpu() @ expected.T, dtype)
    if lookup:
        check_close(packed_rows(linear, torch.arange(len(weight), device=device)), expected, dtype)


def check_routing(router: Router) -> None:
    """Compares routes with the reference's. One row may differ, as rounding can turn a near tie."""
    logits = random_rows(32, len(router.weight), device=_CPU)
    actual = route(logits.to(router.weight.device), router).cpu()
    agrees = actual.isclose(routing.route(logits, router), rtol=1e-3, atol=1e-6).all(dim=1)
    if (~agrees).sum() > 1:
        raise MismatchError("its choices or weights differ from the reference's")

"""Runs the fixed-order kernels with different tiles on made-up data, to compare their bits."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from headrace.engine.backends.batch import simple_batch
from headrace.engine.backends.cuda.cache import Pages, keys_and_values
from headrace.engine.backends.cuda.kernels.matmul import TiledLinear, fixed_order_linear
from headrace.engine.backends.cuda.kernels.rotary import Queries
from headrace.engine.backends.cuda.kernels.segmented_attention import SEGMENT, segmented_attention
from headrace.engine.backends.cuda.staging import stage_batch
from headrace.engine.backends.cuda.tiles import (
    PLAIN_ATTENTION,
    AttentionTile,
    AttentionTiles,
    Tile,
    plain_tile,
)
from headrace.engine.backends.layers import Attention
from headrace.engine.backends.reference.fp8 import quantize_rows

_ROWS = 67  # more than one plain tile
_QUERIES = 19  # more than `FEW_TOKENS`, so that they are staged as a chunk


class DisagreementError(Exception):
    """Two tiles gave different bits, so a result would depend on its batch."""


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def random_rows(*shape: int, device: torch.device, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)


class MatmulTrial:
    """Random rows for a real weight."""

    def __init__(self, linear: TiledLinear, dtype: torch.dtype, rows: int = _ROWS) -> None:
        self.linear, self._dtype = linear, dtype
        x = random_rows(rows, linear.inputs, device=linear.weight.device)
        self._scales: Tensor | None
        self._x, self._scales = (
            (x.to(linear.weight.dtype), None) if linear.scales is None else quantize_rows(x)
        )

    def run(self, tile: Tile, weight: Tensor | None = None) -> Tensor:
        linear = self.linear if weight is None else replace(self.linear, weight=weight)
        return fixed_order_linear(self._x, self._scales, linear, tile, self._dtype)

    def check(self, tiles: Iterable[Tile]) -> None:
        plain = plain_tile(self.linear.weight.itemsize)
        expected = self.run(plain)
        for tile in dict.fromkeys(tiles):
            if not same_bits(self.run(tile), expected):
                raise DisagreementError(f"the matmul's tile {tile} changes its bits")


class AttentionTrial:
    """Random queries at the end of random contexts, by default some within one segment."""

    def __init__(
        self,
        attention: Attention,
        like: Pages,  # a layer's, for their type and the shape of a block
        dtype: torch.dtype,
        queries: int = _QUERIES,
        context: int = SEGMENT.value + _QUERIES // 2,
    ) -> None:
        self._attention, device, block_size = attention, like[0].device, like[0].shape[1]
        blocks = list(range(-(-context // block_size)))
        pages = tuple(
            random_rows(len(blocks), *own.shape[1:], device=device, seed=seed).to(own.dtype)
            for seed, own in enumerate(like, 1)
        )
        self._keys, self._values = keys_and_values(pages, attention)
        q = random_rows(queries, attention.heads, attention.head_dim, device=device).to(dtype)
        self._out_shape = (queries, attention.heads * self._values.shape[3])
        latent = random_rows(*self._out_shape, device=device).to(dtype) if len(like) == 1 else None
        self._queries = Queries(q, q, latent)
        first = context - queries
        decodes = [([0], first + index, blocks) for index in range(queries)]
        self._decodes, self._chunk = (
            stage_batch(simple_batch(sequences, block_size), None, device)
            for sequences in (decodes, [([0] * queries, first, blocks)])
        )

    def run(self, role: str, tile: AttentionTile, *, split: bool = True) -> Tensor:
        """`role` is a field of `AttentionTiles`."""
        batch = self._chunk if role == "chunk" else self._decodes
        (tiles,), out = batch.groups[0].tiles, self._queries.rotated.new_empty(self._out_shape)
        paged = (self._keys, self._values, out, tiles, batch.block_tables)
        segmented_attention(self._queries, *paged, self._attention, tile, split)
        return out

    def check(self, tiles: AttentionTiles) -> None:
        expected = self.run("chunk", PLAIN_ATTENTION.chunk)
        for role, tile in tiles._asdict().items():
            if tile and not same_bits(self.run(role, tile, split=bool(tiles.few)), expected):
                raise DisagreementError(f"attention's tile of {tile} changes its bits")

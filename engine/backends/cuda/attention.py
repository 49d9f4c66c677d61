"""Stores into one layer of the cache and attends to it, with the kernel and tiles that suit."""

import torch
from torch import Tensor

from headrace.engine.backends.cuda.agreement import AttentionTrial
from headrace.engine.backends.cuda.cache import DeviceCache, Pages, keys_and_values
from headrace.engine.backends.cuda.kernels.attention import padded_head, paged_attention
from headrace.engine.backends.cuda.kernels.relative_bias import relative_scores
from headrace.engine.backends.cuda.kernels.rotary import rotate_and_store
from headrace.engine.backends.cuda.kernels.rows import aligned_rows
from headrace.engine.backends.cuda.kernels.segmented_attention import segmented_attention
from headrace.engine.backends.cuda.kernels.sparse_attention import attend_groups
from headrace.engine.backends.cuda.staging import DeviceBatch, Tiles
from headrace.engine.backends.cuda.tile_choice import TileChooser, type_name
from headrace.engine.backends.cuda.tiles import (
    PLAIN_ATTENTION,
    RELATIVE_CHUNK,
    AttentionTile,
    AttentionTiles,
    shipped_attention,
    shipped_latent_attention,
)
from headrace.engine.backends.kv_cache import CacheLayer
from headrace.engine.backends.layers import Attention, LatentHeads, RelativeBias
from headrace.engine.backends.operations import StagedBatch

_FEW_DECODES = 32
_PROGRAMS_PER_PROCESSOR = 4  # beside cuBLAS, attention splits its keys until it has about this many


class PagedAttention:
    def __init__(self, tiles: TileChooser, dtype: torch.dtype, processors: int) -> None:
        self._tiles, self._dtype = tiles, dtype
        self._wanted_programs = _PROGRAMS_PER_PROCESSOR * processors
        self.shapes: dict[str, tuple[Attention, Pages]] = {}  # met, by their saved tiles' name
        self._chosen: dict[tuple[object, ...], AttentionTiles] = {}

    def store(
        self,
        new: tuple[Tensor, Tensor],  # keys and values
        attention: Attention,
        layer: CacheLayer,
        batch: StagedBatch,
    ) -> None:
        assert isinstance(layer.cache, DeviceCache) and isinstance(batch, DeviceBatch)
        cached = keys_and_values(layer.cache.pages[layer.index], attention)
        _check_shapes(None, None, new, attention, *cached, batch)
        rotate_and_store(None, new, attention, *cached, batch.groups[layer.group], self._dtype)

    def attend(
        self,
        queries: Tensor,
        attention: Attention,
        layer: CacheLayer,
        batch: StagedBatch,
        *,
        new: tuple[Tensor, Tensor] | None = None,  # keys and values to store first
        latent_queries: Tensor | None = None,
        relative: tuple[Tensor, Tensor, RelativeBias] | None = None,  # with the mixes and sinks
    ) -> Tensor:
        assert isinstance(layer.cache, DeviceCache) and isinstance(batch, DeviceBatch)
        pages, group = layer.cache.pages[layer.index], batch.groups[layer.group]
        keys, values = keys_and_values(pages, attention)
        _check_shapes(queries, latent_queries, new, attention, keys, values, batch)
        ready = rotate_and_store(queries, new, attention, keys, values, group, self._dtype)
        assert ready is not None
        if latent_queries is not None:
            ready = ready._replace(latent=aligned_rows(latent_queries, self._dtype))
        if relative and len(relative[0]) != len(queries):
            raise ValueError("each query needs a mix of the relative bias")
        scores = relative_scores(*relative, attention, self._dtype) if relative else None
        out = ready.rotated.new_empty(len(queries), attention.heads * values.shape[3])
        for tiles in group.tiles:
            work = (ready, keys, values, out, tiles, batch.block_tables, attention)
            if (
                self._tiles.backend.paths.kernels == "cublas"
                and latent_queries is None
                and not scores
            ):
                # How far the keys are split depends on the batch, and changes the order of a sum.
                paged_attention(*work, self._wanted_programs)
            else:
                tile, split = self._tile_and_split(attention, pages, tiles)
                is_too_tall = scores and tile.rows > RELATIVE_CHUNK.rows
                segmented_attention(*work, RELATIVE_CHUNK if is_too_tall else tile, split, scores)
        return out

    def attend_groups(
        self,
        queries: Tensor,
        groups: Tensor,
        ratio: int,
        attention: Attention,
        layer: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        assert isinstance(layer.cache, DeviceCache) and isinstance(batch, DeviceBatch)
        (keys, values), tables = layer.cache.pages[layer.index], batch.groups[layer.group]
        _check_shapes(queries, None, None, attention, keys, values, batch)
        ready = rotate_and_store(queries, None, attention, keys, values, tables, self._dtype)
        assert ready is not None
        paged = (keys, values, tables, batch.block_tables)
        return attend_groups(ready.rotated, groups, ratio, *paged, attention)

    def _tile_and_split(
        self, attention: Attention, pages: Pages, tiles: Tiles
    ) -> tuple[AttentionTile, bool]:
        key = (attention.heads, attention.head_dim, pages[0].shape[1:], attention.sinks is None)
        if (chosen := self._chosen.get(key)) is None:
            chosen = self._chosen[key] = self._choose(attention, pages)
        if tiles.tokens > 1:
            return chosen.chunk, False
        if chosen.few and len(tiles.records) < _FEW_DECODES:
            return chosen.few, True
        return chosen.many, bool(chosen.few)

    def _choose(self, attention: Attention, pages: Pages) -> AttentionTiles:
        size, itemsize = attention.head_dim, self._dtype.itemsize
        if len(pages) == 2:
            card = self._tiles.backend.instruction_set
            sizes, shipped = f"{size}", shipped_attention(card, padded_head(size) * itemsize)
        else:
            sizes = f"{pages[0].shape[3] - size}+{size}"
            shipped = shipped_latent_attention(attention.heads, pages[0].itemsize)
        name = f"{attention.heads}/{attention.kv_heads}x{sizes} {type_name(pages[0])}"
        like = tuple(own.new_empty(0, *own.shape[1:]) for own in pages)  # holds no cache alive
        self.shapes[name] = attention, like
        return self._tiles.first_that_agrees(
            f"attention {name}",
            self._tiles.saved.attention.get(name),
            shipped,
            PLAIN_ATTENTION,
            lambda tiles: AttentionTrial(attention, like, self._dtype).check(tiles),
        )


def rotated_part(heads: LatentHeads) -> Attention:
    """Latent attention as the kernels take it: one KV head, whose key is the rotated one."""
    return Attention(heads.heads, 1, heads.rope_dim, heads.scale, heads.rope)


def _check_shapes(
    queries: Tensor | None,
    latent_queries: Tensor | None,
    new: tuple[Tensor, Tensor] | None,
    attention: Attention,
    keys: Tensor,
    values: Tensor,
    batch: DeviceBatch,
) -> None:
    """The kernels trust these shapes, and a wrong one would write outside a tensor."""
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_dim
    pairs = len(rope.frequencies) if (rope := attention.rope) else 0
    norms = (attention.query_norm, attention.key_norm)
    rows = len(batch.host.token_ids) or batch.rows  # a graph is recorded on padding alone
    inputs = (queries, latent_queries, *(new or (None, None)))
    widths = (heads * size, heads * values.shape[3], kv_heads * size, kv_heads * values.shape[3])
    if (
        any(x is not None and x.shape != (rows, n) for x, n in zip(inputs, widths, strict=True))
        or keys.shape[2:] != (kv_heads, size)
        or heads % kv_heads
        or 2 * pairs > size
        or (rope and rope.axes is not None and rope.axes.shape != (pairs,))
        or (attention.sinks is not None and attention.sinks.shape != (heads,))
        or any(norm.weight.shape != (size,) for norm in norms if norm)
    ):
        shapes = [tuple(x.shape) for x in inputs if x is not None]
        raise ValueError(
            f"attention with {heads} and {kv_heads} heads of size {size} does not fit its norms,"
            f" its rotation, its inputs {shapes} or the cache {tuple(keys.shape)}"
        )

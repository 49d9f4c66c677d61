"""Sparse attention's indexer in plain torch. See `Indexer` for the rule."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.batch import Batch
from headrace.engine.backends.kv_cache import CacheLayer
from headrace.engine.backends.layers import Indexer, Norm
from headrace.engine.backends.reference.cache import DenseCache


def index_keys(layer: CacheLayer, indexer: Indexer) -> Tensor:
    """A view of the layer's pages as [blocks, groups in a block, dim]."""
    assert isinstance(layer.cache, DenseCache)
    (pages,) = layer.cache.pages[layer.index]
    if layer.cache.block_size % indexer.ratio:
        raise ValueError(f"this model's block size must be a multiple of {indexer.ratio}")
    return pages.view(len(pages), layer.cache.block_size // indexer.ratio, indexer.dim)


def store_index(
    key: Tensor, turns: Tensor, indexer: Indexer, layer: CacheLayer, batch: Batch
) -> None:
    pages, ratio = index_keys(layer, indexer), indexer.ratio
    slots = torch.from_numpy(batch.slots[layer.group]).to(key.device, torch.long)
    lasts = slots % ratio == ratio - 1
    groups, new = slots[lasts] // ratio, _heads(key, turns, indexer.key_norm)[lasts, 0]
    if pages.itemsize == 1:  # FP8 has no infinity, and would overflow to NaN
        new = new.clamp(torch.finfo(pages.dtype).min, torch.finfo(pages.dtype).max)
    pages[groups // pages.shape[1], groups % pages.shape[1]] = new.to(pages.dtype)


def choose_groups(
    queries: Tensor, turns: Tensor, indexer: Indexer, layer: CacheLayer, batch: Batch
) -> Tensor:
    pages, queries = index_keys(layer, indexer), _heads(queries, turns, indexer.query_norm)
    choices = queries.new_full((len(queries), indexer.chosen), -1)
    for s, table in enumerate(batch.block_tables[layer.group]):
        keys = pages[table.tolist()].flatten(0, 1).float()
        for token in range(batch.starts[s], batch.starts[s + 1]):
            scores = queries[token] @ keys[: (batch.positions[token] + 1) // indexer.ratio].T
            scores = torch.where(scores > 0, scores, 0).sum(dim=0)
            best = scores.argsort(descending=True, stable=True)[: indexer.chosen]
            choices[token, : len(best)] = best.sort().values
    return choices


def _heads(x: Tensor, turns: Tensor, norm: Norm) -> Tensor:
    """Float32 [T, heads, dim], normed and rotated."""
    size, (cos, sin) = len(norm.weight), turns.float()[:, None].chunk(2, dim=2)
    x = F.rms_norm(x.float().unflatten(1, (-1, size)), (size,), norm.weight, norm.eps)
    a, b, rest = x.tensor_split([cos.shape[2], turns.shape[1]], dim=2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2)

"""Paged attention in plain torch, a sequence at a time."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.batch import Batch, Ints
from headrace.engine.backends.kv_cache import CacheLayer
from headrace.engine.backends.layers import Attention, LatentHeads, Norm, Rope
from headrace.engine.backends.reference.cache import DenseCache

Choice = tuple[Tensor, int]
"""What each query of sparse attention sees: its groups [T, chosen], and the tokens in a group."""


class Relative(NamedTuple):
    """What each query of relative attention brings to its softmax."""

    bias: Tensor  # [T, heads, extent], by distance
    sinks: Tensor  # [T, heads]


def store(
    keys: Tensor, values: Tensor, attention: Attention, layer: CacheLayer, batch: Batch
) -> None:
    keys = _heads(keys, attention.head_dim, attention.key_norm)
    keys = _rotate(keys, _rotary(batch, attention.rope, keys), attention.rope)
    _write(layer, batch, keys, _heads(values, attention.head_dim))


def attend(
    queries: Tensor,
    attention: Attention,
    layer: CacheLayer,
    batch: Batch,
    choice: Choice | None = None,
    relative: Relative | None = None,
) -> Tensor:
    queries = _heads(queries, attention.head_dim, attention.query_norm)
    keys, values = _pages(layer)
    return _attend_each(queries, 0, keys, values, attention, layer.group, batch, choice, relative)


def with_turns(x: Tensor, rope: Rope, batch: Batch) -> Tensor:
    angles = _rotary(batch, rope, x) * rope.frequencies
    return torch.cat([x, angles.cos() * rope.scale, angles.sin() * rope.scale], dim=1).float()


def store_latent(
    latent: Tensor, key: Tensor, heads: LatentHeads, layer: CacheLayer, batch: Batch
) -> None:
    key = _rotate(_heads(key, heads.rope_dim), _rotary(batch, heads.rope, key), heads.rope)
    _write(layer, batch, torch.cat([_heads(latent, heads.latent_dim), key], dim=2))


def attend_latent(
    latent_queries: Tensor,
    rope_queries: Tensor,
    heads: LatentHeads,
    layer: CacheLayer,
    batch: Batch,
) -> Tensor:
    """This is attention with one KV head, whose value is the unrotated part of its key."""
    size, (keys,) = heads.latent_dim, _pages(layer)
    queries = torch.cat([_heads(latent_queries, size), _heads(rope_queries, heads.rope_dim)], dim=2)
    attention = Attention(heads.heads, 1, size + heads.rope_dim, heads.scale, heads.rope)
    return _attend_each(queries, size, keys, keys[..., :size], attention, layer.group, batch)


def _pages(layer: CacheLayer) -> tuple[Tensor, ...]:
    assert isinstance(layer.cache, DenseCache)
    return layer.cache.pages[layer.index]


def _longs(values: Ints, like: Tensor) -> Tensor:
    return torch.from_numpy(values).to(like.device, torch.long)


def _rotary(batch: Batch, rope: Rope | None, like: Tensor) -> Tensor:
    """The position by which each token turns: [T, 1], or [T, R] with one for each frequency."""
    positions = _longs(batch.rotary, like)[:, None]
    if rope is None or rope.axes is None or batch.image_places is None:
        return positions
    return positions + F.pad(_longs(batch.image_places, like)[:, :2], (1, 0))[:, rope.axes]


def _heads(x: Tensor, size: int, norm: Norm | None = None) -> Tensor:
    """[T, heads * size] to float32 [T, heads, size]."""
    x = x.float().unflatten(1, (-1, size))
    return x if norm is None else F.rms_norm(x, (size,), norm.weight, norm.eps)


def _rotate(x: Tensor, positions: Tensor, rope: Rope | None, first: int = 0) -> Tensor:
    """x: [T, heads, size]. The rotated dimensions start at `first`."""
    if rope is None:
        return x
    angles = positions[:, None] * rope.frequencies  # [T, 1, R]
    cos, sin = (angles.cos() * rope.scale).float(), (angles.sin() * rope.scale).float()
    half = len(rope.frequencies)
    before, a, b, after = x.tensor_split([first, first + half, first + 2 * half], dim=-1)
    return torch.cat([before, a * cos - b * sin, b * cos + a * sin, after], dim=-1)


def _write(layer: CacheLayer, batch: Batch, *parts: Tensor) -> None:
    slots, size = _longs(batch.slots[layer.group], parts[0]), layer.cache.block_size
    for pages, new in zip(_pages(layer), parts, strict=True):
        if pages.itemsize == 1:  # FP8 has no infinity, and would overflow to NaN
            new = new.clamp(torch.finfo(pages.dtype).min, torch.finfo(pages.dtype).max)
        pages[slots // size, slots % size] = new.to(pages.dtype)


def _attend_each(
    queries: Tensor,  # [T, heads, size], not yet rotated
    first_rotated: int,
    keys: Tensor,  # [blocks, block_size, kv_heads, size]
    values: Tensor,
    attention: Attention,
    group: int,
    batch: Batch,
    choice: Choice | None = None,
    relative: Relative | None = None,
) -> Tensor:
    positions, rotary = _longs(batch.positions, queries), _rotary(batch, attention.rope, queries)
    newest = positions
    if attention.two_way and batch.image_places is not None:
        newest = positions + _longs(batch.image_places, queries)[:, 2]
    results = []
    for s, table in enumerate(batch.block_tables[group]):
        own = slice(batch.starts[s], batch.starts[s + 1])
        sinks, window, dropped = int(batch.sinks[s]), int(batch.windows[s]), int(batch.dropped[s])
        count = int(newest[own].max()) - dropped + 1
        blocks = table[: (count - 1) // keys.shape[1] + 1].tolist()
        k, v = (  # each [kv_heads, 1, count, size]
            pages[blocks].flatten(0, 1)[:count].float().transpose(0, 1).unsqueeze(1)
            for pages in (keys, values)
        )
        key_positions = torch.arange(count, device=queries.device)
        key_positions[sinks:] += dropped

        at = positions[own]
        near = at.clamp(max=sinks + window - 1)
        q, sink_q = (  # each [kv_heads, group, Q, size]
            _rotate(queries[own], turn, attention.rope, first_rotated)
            .transpose(0, 1)
            .unflatten(0, (attention.kv_heads, -1))
            for turn in (rotary[own], rotary[own] - (at - near)[:, None])
        )
        scores, distance = q @ k.mT, at[:, None] - key_positions
        visible = key_positions <= newest[own, None]
        if window:
            visible &= (distance < window) | (key_positions < sinks)
            scores[..., :sinks] = sink_q @ k[:, :, :sinks].mT
            distance[:, :sinks] = near[:, None] - key_positions[:sinks]
        if attention.window:
            visible &= distance < attention.window
        if choice:
            visible &= _chosen(choice[0][own], choice[1], at, key_positions)
        scores = scores * attention.scale
        learned = None if attention.sinks is None else attention.sinks[:, None]
        if relative:
            scores += _by_distance(relative.bias[own], distance).reshape(scores.shape)
            learned = relative.sinks[own].T
        results.append(_weigh(scores, visible, v, learned))
    return torch.cat(results).flatten(1)


def _by_distance(bias: Tensor, distance: Tensor) -> Tensor:
    """[Q, heads, extent] and [Q, keys] to [heads, Q, keys]."""
    _, heads, extent = bias.shape
    places = distance.clamp(0, extent).expand(heads, -1, -1)
    return F.pad(bias, (0, 1)).transpose(0, 1).gather(2, places)


def _chosen(groups: Tensor, ratio: int, positions: Tensor, key_positions: Tensor) -> Tensor:
    """[Q, keys]: whether the key's group is among the query's, or is its unfinished one."""
    seen = torch.zeros(len(groups), len(key_positions) + 2, dtype=torch.bool, device=groups.device)
    unfinished = (positions[:, None] + 1) // ratio
    seen.scatter_(1, torch.cat([groups.long(), unfinished], dim=1) + 1, True)  # -1 goes to column 0
    return seen[:, key_positions // ratio + 1]


def _weigh(scores: Tensor, visible: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
    """The softmax's mix of the visible values, as [Q, heads, size]. `sinks`: [heads, Q or 1]."""
    scores = scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(dim=-1)
    if sinks is not None:  # the keys share what the learned sink leaves
        learned = sinks.reshape(*scores.shape[:2], -1, 1)
        weights *= (scores.logsumexp(dim=-1, keepdim=True) - learned).sigmoid()
    values = values.masked_fill(~visible.any(dim=0)[:, None], 0)
    return torch.matmul(weights, values).flatten(0, 1).transpose(0, 1)

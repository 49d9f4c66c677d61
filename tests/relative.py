"""Inkling's operations on any backend, whose input is all of theirs side by side."""

import torch

from headrace.engine.backends.batch import simple_batch
from headrace.engine.backends.layers import Attention, Clip, Convolution, DepthQueries, RelativeBias
from headrace.engine.cache.specs import PagedKV

KV_HEADS, BLOCK, TAPS = 2, 16, 4


class RelativeLayer:
    def __init__(self, ops, heads, size, profiles, extent, window=0, blocks=8):
        generator, keys = torch.Generator().manual_seed(0), KV_HEADS * size

        def random(*shape):
            return torch.randn(shape, generator=generator).to(ops.device)

        self.ops, self.blocks = ops, blocks
        self.attention = Attention(heads, KV_HEADS, size, size**-0.5, window=window)
        self.bias = RelativeBias(random(profiles, extent) * profiles**-0.5)
        # About half the heads are clipped, and all but the first few tokens grow.
        self.clip = Clip(heads, size**0.5, random(heads * size), alpha=0.1, floor=5)
        self.convolution = Convolution(random(TAPS, keys) / TAPS)
        self.depth_queries = DepthQueries(random(3, size))
        self.widths = [heads * size, keys, keys, KV_HEADS * TAPS, heads * profiles, heads]
        self.width = sum(self.widths)
        self.states = torch.zeros(1, self.convolution.state_size, device=ops.device)
        layout = ops.plan_cache([PagedKV(KV_HEADS, size, window)])
        self.cache = ops.allocate_cache(layout, blocks, BLOCK)
        for view in self.cache.block_views():
            view.fill_(0xFF)  # a NaN in every type

    def __call__(self, x, batch):
        """Each operation's result."""
        ops, attention, paged = self.ops, self.attention, self.cache.layer(0)
        queries, keys, values, taps, mixes, sinks = x.split(self.widths, dim=1)
        ops.store(keys, values, attention, paged, batch)
        return (
            ops.attend_relative(queries, mixes, sinks, attention, self.bias, paged, batch),
            ops.clip(queries, self.clip, batch),
            ops.convolve_dynamic(keys, taps, self.convolution, self.states, batch),
            ops.mix_depths(keys, values[:, : attention.head_dim], self.depth_queries),
            ops.activate(keys, "tanh"),
        )

    def run(self, x, chunks, start=0):
        """One sequence from the position `start` on, in blocks that run backwards."""
        results, first, blocks = [], 0, list(range(self.blocks))[::-1]
        for size in chunks:
            batch = simple_batch([([0] * size, start + first, blocks)], BLOCK)
            batch.states, batch.saves = batch.positions[:1] * 0, batch.positions * 0 - 1
            results.append(self(x[first : first + size].to(self.ops.device), self.ops.stage(batch)))
            first += size
        return [torch.cat(parts).float().cpu() for parts in zip(*results, strict=True)]

"""A layer of sparse attention on any backend, whose input is all of its heads side by side."""

import numpy as np
import torch

from headrace.engine.backends.batch import simple_batch
from headrace.engine.backends.layers import Attention, Indexer, Norm, Rope
from headrace.engine.cache.specs import PagedKV, PagedLatent

KV_HEADS, BLOCK = 2, 16


class SparseLayer:
    def __init__(self, ops, heads, size, index_heads, dim, chosen, ratio=4, blocks=8):
        def norm(width):
            return Norm(torch.linspace(0.5, 1.5, width, device=ops.device), 1e-6)

        frequencies = torch.tensor([1, 0.3, 0.01], dtype=torch.float64, device=ops.device)
        rope = Rope(frequencies, axes=torch.arange(3, dtype=torch.int32, device=ops.device))
        self.ops, self.blocks = ops, blocks
        self.attention = Attention(heads, KV_HEADS, size, size**-0.5, rope, 0, norm(size))
        self.indexer = Indexer(index_heads, dim, ratio, chosen, norm(dim), norm(dim))
        self.widths = [heads * size, KV_HEADS * size, KV_HEADS * size, index_heads * dim, dim]
        self.width = sum(self.widths)
        layout = ops.plan_cache([PagedKV(KV_HEADS, size), PagedLatent(dim // ratio, 0)])
        self.cache = ops.allocate_cache(layout, blocks, BLOCK)
        for view in self.cache.block_views():
            view.fill_(0xFF)  # a NaN in every type

    def __call__(self, x, batch):
        """The choice of groups, and the heads' results. A group's key is its last token's."""
        ops, indexer, attention = self.ops, self.indexer, self.attention
        queries, keys, values, index_queries, key = x.split(self.widths, dim=1)
        paged, index = self.cache.layer(0), self.cache.layer(1)
        turns = ops.with_turns(key, attention.rope, batch)[:, indexer.dim :]
        ops.store_index(key, turns, indexer, index, batch)
        groups = ops.choose_groups(index_queries, turns, indexer, index, batch)
        ops.store(keys, values, attention, paged, batch)
        return groups, ops.attend_groups(queries, groups, indexer.ratio, attention, paged, batch)

    def run(self, x, chunks):
        """One sequence, in blocks that run backwards, and turned as an image's tokens are."""
        results, first = [], 0
        for size in chunks:
            batch = simple_batch([([0] * size, first, list(range(self.blocks))[::-1])], BLOCK)
            places = [batch.positions // 5, batch.positions % 5, batch.positions * 0]
            batch.image_places = np.stack(places, axis=1)
            results.append(self(x[first : first + size].to(self.ops.device), self.ops.stage(batch)))
            first += size
        return [torch.cat(parts).float().cpu() for parts in zip(*results, strict=True)]

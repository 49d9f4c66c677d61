"""Embeddings of the latest few tokens together, from tables so large that they stay in files."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.layers import Convolution
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.cache.specs import RecurrentState
from headrace.engine.models.base import LayerCache
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.embedding import Embedding
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.config import ModelConfig, UnsupportedError
from headrace.engine.models.ngram_hash import Longs, NgramHash
from headrace.engine.models.parameters import MappedRows, Matrix, Vector
from headrace.engine.models.weights import Weights

_TABLE = "ngram_embedding"
_STORED_HASH = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
_MOST_TAPS = 16
_CACHE_LINE = 16  # floats; the other layers' states follow this one's, and should stay aligned


class NgramTable(Block):
    """Has one row for each head of its hash. `StreamEmbedding` looks them up for it."""

    name = "ple_embedding"

    def __init__(self, config: ModelConfig, number: int) -> None:
        """`number` counts the model's tables."""
        self._length = length = config.size("ngram_size")
        self._heads = heads = (length - 1) * config.size("heads_per_ngram")
        self.width = config.size("ple_embed_dim", config.hidden_size)
        if not heads or self.width % heads:
            raise ValueError(f"ple_embed_dim cannot be shared by {heads} n-gram heads")
        if stated := config.get("ngram_table"):  # a GGUF file has no seed
            self._hash, self._rows = NgramHash(*stated["hash"]), stated["rows"]
        else:
            sizes = length, heads, config.size("ngram_vocab_size_base"), config.vocab_size
            self._hash = NgramHash.seeded(config["seed"], number, *sizes)
            multiple = config.size("make_ngram_vocab_size_divisible_by")
            self._rows = -(-sum(self._hash.sizes) // multiple) * multiple
        self.parameters = {_TABLE: MappedRows(self._rows, self.width // heads)}

    def load(self, weights: Weights) -> None:
        """As in transformers, stored constants outweigh those that the seed gives."""
        checkpoint = weights.checkpoint
        if all(name in weights for name in _STORED_HASH):
            stored = (checkpoint[weights.stored_name(name)] for name in _STORED_HASH)
            self._hash = NgramHash(*(each.tolist() for each in stored))
        if not self._hash.fits(self._length, self._heads, self._rows):
            raise ValueError(f"the n-gram hash does not fit its table of {self._rows} rows")
        name = weights.stored_name(_TABLE)
        self._table = checkpoint.mapped_table(name, self._rows, self.width // self._heads)

    def look_up(self, ngrams: Longs) -> Tensor:
        """Float32 [T, width], on the host."""
        return self._table.read(self._hash.rows(ngrams).ravel()).view(-1, self.width)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.shared[self]


class StreamEmbedding(Embedding):
    """Starts every residual stream as the token's embedding, and reads any n-gram tables.

    A sequence's state is its latest token ids, the latest first.
    """

    def __init__(self, config: ModelConfig, tables: Sequence[NgramTable]) -> None:
        super().__init__(config)
        self._tables, self._hidden = tables, config.hidden_size
        self._streams = config.size("hc_count")
        if tables:
            end = config.get("ngram_eos_token_id", config.get("eos_token_id"))
            self._end = end[0] if end and isinstance(end, list) else end
            if not isinstance(self._end, int):
                raise ValueError("an n-gram table needs an eos_token_id")
            self._kept = config.size("ngram_size") - 1
            self.cache_spec = RecurrentState(-(-self._kept // _CACHE_LINE) * _CACHE_LINE)

    def embed(self, backend: Backend, batch: StagedBatch, cache: LayerCache | None) -> Tensor:
        """[T, H + the tables' widths]."""
        main = super().embed(backend, batch, cache)
        if not isinstance(cache, Tensor):
            return main
        ngrams = self._advance(backend, batch, cache[:, : self._kept])
        # Before the start, and before an end of text, there are only ends of text.
        ngrams[:, 1:][np.logical_or.accumulate(ngrams[:, 1:] == self._end, axis=1)] = self._end
        rows = (table.look_up(ngrams).to(main.device) for table in self._tables)
        return torch.cat([main, *rows], dim=1)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        main, *looked_up = context.split(x, self._hidden, *(each.width for each in self._tables))
        context.shared.update(zip(self._tables, looked_up, strict=True))
        return context.ops.concat(*[main] * self._streams)

    def _advance(self, backend: Backend, batch: StagedBatch, states: Tensor) -> Longs:
        """Takes the states through the batch. Returns each token and those before it."""
        host, kept = batch.host, self._kept
        assert host.states is not None and host.saves is not None
        # Only the host can read the tables, so here it waits for any token still being drawn.
        wanted = [batch.token_ids.float(), states[backend.upload(host.states)]]
        tokens, before = backend.download(wanted)()
        firsts, lasts = host.starts[:-1], host.starts[1:] - 1
        before[host.positions[firsts] == 0] = self._end
        ngrams = np.empty((len(tokens), kept + 1), np.int64)
        ngrams[:, 0] = tokens
        for back in range(kept):
            ngrams[1:, back + 1] = ngrams[:-1, back]
            ngrams[firsts, back + 1] = before[:, back]

        saved = np.flatnonzero(host.saves >= 0)
        slots = np.append(host.states, host.saves[saved])
        rows: Longs = np.concatenate([lasts, saved], dtype=np.int64)
        after = backend.upload(ngrams[rows, :kept].astype(np.int32))
        backend.store_rows(states, slots, after.float())
        return ngrams


class NgramInput(Block):
    """A branch that offers each stream the table's embedding, as far as the two match.

    A convolution over earlier tokens then adds to it. Every rank has all of it.
    """

    name = "ple"

    def __init__(self, config: ModelConfig, table: NgramTable) -> None:
        self._hidden, streams = config.hidden_size, config.size("hc_count")
        self._width = width = streams * self._hidden
        taps, self._dilation = config.size("ple_conv_kernel_size"), config.size("ngram_size")
        self._reach = (taps - 1) * self._dilation + 1
        if not 1 < self._reach <= _MOST_TAPS:
            raise UnsupportedError("its n-gram embedding has an unusual convolution")
        names = ("norm_key", "norm_query", "norm_conv")
        self.children = [table, *(RMSNorm(config, name, width, groups=streams) for name in names)]
        self.cache_spec = RecurrentState((self._reach - 1) * width)
        self.parameters = {
            "key_proj": Matrix(width, table.width),
            "value_proj": Matrix(self._hidden, table.width),
            "conv1d.weight": Vector((width, 1, taps)),
        }

    def load(self, weights: Weights) -> None:
        self._input = weights.linear("key_proj", "value_proj")
        taps = torch.zeros(self._reach, self._width, device=weights.backend.device)
        taps[:: self._dilation] = weights.vector("conv1d.weight")[:, 0].T
        self._convolution = Convolution(taps, silu=True)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, (table, norm_key, norm_query, norm_conv) = context.ops, self.children
        projected = ops.linear(table.forward(x, context), self._input)
        keys, value = context.split(projected, self._width, self._hidden)
        keys, queries = norm_key.forward(keys, context), norm_query.forward(x, context)
        gated = ops.gate_by_match(value, keys, queries)
        normed, states = norm_conv.forward(gated, context), context.states(self)
        return ops.add(gated, ops.convolve(normed, self._convolution, states, context.batch))

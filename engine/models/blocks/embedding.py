"""The two ends of a decoder: the table of token embeddings, and the head that gives logits."""

import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.layers import Linear
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.backends.parallel.backend import ShardedTable
from headrace.engine.backends.quantized import Weight, dequantize
from headrace.engine.checkpoints.adapters.adapter import HEAD
from headrace.engine.checkpoints.gguf.translation import ExpectedTensor
from headrace.engine.models.base import LayerCache
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.lora_targets import Part, Target, every_row
from headrace.engine.models.parameters import Matrix
from headrace.engine.models.weights import Weights

_COMPARED_ROWS = 1024  # at a time, so that a quantized table is never widened whole


class Embedding(Block):
    """The lookup comes before the compiled stack, so that images can take some rows' places."""

    def __init__(self, config: ModelConfig, name: str = "embed_tokens", scale: float = 1.0) -> None:
        tokens = config.vocab_size
        config.shard.require(config.shard.tokens(tokens).start < tokens, f"{tokens} tokens")
        self.table_name, self.scale = name, scale
        self.parameters = {name: Matrix(tokens, config.hidden_size, uses=0)}

    def load(self, weights: Weights) -> None:
        self.table = weights.backend.pack_table(weights.matrix(self.table_name), lookup=True)

    def embed(self, backend: Backend, batch: StagedBatch, cache: LayerCache | None) -> Tensor:
        """Fresh float32 [T, width]. `cache` is its own, if it has a `cache_spec`."""
        return self.look_up(backend, batch.token_ids)

    def look_up(self, backend: Backend, token_ids: Tensor) -> Tensor:
        return backend.embed(self.table, token_ids, self.scale)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """From what `embed` returned to the residual stream."""
        return x


class Head:
    """It runs outside the stack, on only the rows that need logits."""

    def __init__(self, config: ModelConfig, cap: float | None = None) -> None:
        self.cap = cap  # logits are squashed to within this, by a tanh
        self.may_tie = bool(config["tie_word_embeddings"])
        self._shape = (config.vocab_size, config.hidden_size)

    def tensor(self) -> ExpectedTensor:
        return ExpectedTensor("lm_head.weight", self._shape, optional=self.may_tie)

    def load(self, name: str, embedding: Embedding, weights: Weights) -> None:
        """As in transformers, a stored head that differs from the embedding outweighs the flag."""
        checkpoint, name = weights.checkpoint, f"{name}.weight"
        self.linear = embedding.table
        if self.may_tie and name not in checkpoint:
            return
        own = checkpoint.matrix(name, *self._shape)
        if not (self.may_tie and _are_equal(own, weights.matrix(embedding.table_name))):
            self.linear = weights.backend.pack_table(own)

    def lora_target(self, backend: Backend) -> Target:
        """This rank's tokens. A lookup ignores adapters, so a tied embedding stays as it is."""
        own = self.linear.local if isinstance(self.linear, ShardedTable) else self.linear
        rows = every_row(self._shape[0])[backend.shard.tokens(self._shape[0])]
        return Target(own, [Part(HEAD, self._shape, rows, slice(None))])

    def logits(self, backend: Backend, hidden: Tensor, linear: Linear | None = None) -> Tensor:
        """`linear` takes the place of its own weights."""
        logits = backend.logits(hidden, linear or self.linear)
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits


def _are_equal(first: Weight, second: Weight) -> bool:
    slices = zip(first.split(_COMPARED_ROWS), second.split(_COMPARED_ROWS), strict=True)
    return all(torch.equal(dequantize(a), dequantize(b)) for a, b in slices)

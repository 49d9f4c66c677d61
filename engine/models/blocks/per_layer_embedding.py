"""Embeddings of the token that each layer has to itself, as Gemma's small models have them."""

import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.embedding import Embedding
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.parameters import Matrix
from headrace.engine.models.weights import Weights

_TABLE, _PROJECTION = "embed_tokens_per_layer", "per_layer_model_projection"


class PerLayerEmbedding(Embedding):
    """Beside the main embedding, it makes one of `size` for each layer from that and a table."""

    def __init__(self, config: ModelConfig, size: int, scale: float) -> None:
        super().__init__(config, scale=scale)
        self.size, self._hidden, self._width = size, config.hidden_size, config.layers * size
        self.parameters = {
            **self.parameters,
            _TABLE: Matrix(config.vocab_size, self._width, uses=0),
            _PROJECTION: Matrix(self._width, self._hidden),
        }
        self._norm = RMSNorm(config, "per_layer_projection_norm", size, repeats=config.layers)
        self.children = [self._norm]

    def load(self, weights: Weights) -> None:
        self._own_table = weights.backend.pack_table(weights.matrix(_TABLE), lookup=True)
        self._projection = weights.linear(_PROJECTION)
        super().load(weights)

    def look_up(self, backend: Backend, token_ids: Tensor) -> Tensor:
        """[T, H + layers * size]: the rows of both tables, side by side."""
        own = backend.embed(self._own_table, token_ids, self.size**0.5)
        return torch.cat([super().look_up(backend, token_ids), own], dim=1)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops = context.ops
        main, looked_up = context.split(x, self._hidden, self._width)
        projected = ops.scale(ops.linear(main, self._projection), self._hidden**-0.5)
        both = ops.add(looked_up, self._norm.forward(projected, context))
        context.shared[self] = ops.scale(both, 0.5**0.5)
        return main


class PerLayerInput(Block):
    """A branch in which the residual gates the layer's own embedding. Every rank has all of it."""

    def __init__(self, config: ModelConfig, embedding: PerLayerEmbedding, layer: int) -> None:
        hidden, size = config.hidden_size, embedding.size
        self._embedding, self._activation = embedding, config.activation
        self._columns = layer * size, (layer + 1) * size
        self.parameters = {
            "per_layer_input_gate": Matrix(size, hidden),
            "per_layer_projection": Matrix(hidden, size),
        }

    def load(self, weights: Weights) -> None:
        self._gate, self._output = map(weights.linear, self.parameters)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops = context.ops
        own = ops.columns(context.shared[self._embedding], *self._columns)
        gate = ops.activate(ops.linear(x, self._gate), self._activation)
        return ops.linear(ops.multiply(own, gate), self._output)

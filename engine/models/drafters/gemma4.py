"""Gemma 4's assistant: a few narrow layers that attend to the target's keys, and have none.

It takes a token's embedding and the target's state at the token before. A deeper draft takes the
assistant's own last state, and stays at the first one's position.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.batch import Batch
from headrace.engine.backends.operations import Operations, StagedBatch
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.translation import (
    ExpectedTensor,
    GgufConfig,
    GgufTranslation,
    Metadata,
)
from headrace.engine.models.architectures import gemma4, gemma4_unified
from headrace.engine.models.base import LayerCache
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.projection import Projection
from headrace.engine.models.config import Config, ModelConfig
from headrace.engine.models.decoder import Decoder
from headrace.engine.models.drafters.base import BeforeTarget, deeper
from headrace.engine.models.drafters.coarse_head import coarsened
from headrace.engine.models.drafters.companion import Companion, require_equal
from headrace.engine.models.parameters import dotted

_UNSCORED = -1e4  # a logit that is never drawn, and still leaves a filtered row something to draw


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    gemma4.read_gguf(meta, config)
    config["backbone_hidden_size"] = meta.size("embedding_length_out")
    meta.ignore("attention.k_eq_v")


class Gemma4Assistant(Companion):
    name = "a Gemma 4 assistant"
    class_names = ("Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM")
    gguf = GgufTranslation(
        "gemma4-assistant",
        {
            **gemma4.GGUF_NAMES,
            **{f"{p}_projection": f"nextn.{p}_projection" for p in ("pre", "post")},
        },
        _read_gguf,
        rope_theta=1e6,
        varies_by_layer=True,
        unused=("masked_embd_centroids", "masked_embd_ordering"),
        only_drafts=True,
    )

    def __init__(self, stored: Config, target: Decoder) -> None:
        super().__init__(stored, target)
        self.state_width = width = target.info.hidden_size
        self._owners = owners = _last_with_keys(target)
        text = stored.get("text_config") or stored
        defaults = gemma4_unified.DEFAULTS if "unified" in stored["model_type"] else gemma4.DEFAULTS
        values = {**defaults, **text, "hidden_size_per_layer_input": 0}
        values |= {
            "num_kv_shared_layers": values["num_hidden_layers"],
            "sliding_window": max(owners),
        }
        config = ModelConfig(values, target.backend.shard)
        require_equal("hidden size", stored.get("backbone_hidden_size", 1536), width)
        require_equal("vocabulary's size", config.vocab_size, target.info.vocab_size)

        plan, self._hidden = gemma4.build(config, owners), config.hidden_size
        self._input = Projection("pre_projection", self._hidden, 2 * width)
        self._output = Projection("post_projection", width, self._hidden)
        self._body = plan.stack()[1:]
        self.blocks = [
            *self._input.named_blocks(),
            *((dotted("model", at), b) for at, b in plan.named_blocks() if b is not plan.embedding),
            *self._output.named_blocks(),
        ]
        for _, block in self.blocks:
            if isinstance(block, SelfAttention):
                owner = owners[block.attention.window]
                require_equal("shape of keys", _key_shape(block), _key_shape(owner))
        head = "model.embed_tokens" if stored.get("tie_word_embeddings", True) else "lm_head"
        self._head_tensor = ExpectedTensor(f"{head}.weight", (config.vocab_size, self._hidden))

    def tensors(self) -> list[ExpectedTensor]:
        return [*super().tensors(), self._head_tensor]

    def load(self, checkpoint: Checkpoint) -> None:
        super().load(checkpoint)
        backend, shape = self.target.backend, (self.target.info.vocab_size, self._hidden)
        stored = checkpoint.matrix(self._head_tensor.name, *shape)
        weight, self._head_cost = coarsened(stored, backend)
        self._head = backend.pack_table(weight)
        is_clustered = checkpoint.config.get("use_ordered_embeddings")
        self._clusters = _Clusters(checkpoint, *shape, backend.device) if is_clustered else None

    def relative_cost(self, depth: int) -> float:
        return depth * (self.multiplies + self._head_cost) / self.target.info.token_parameters

    def bind(self, caches: Sequence[LayerCache]) -> None:
        borrowed: dict[Block, LayerCache] = {
            o: self.target.caches[o] for o in self._owners.values()
        }
        self._predict = self.target.backend.compile(partial(self._run, borrowed))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.target.backend.logits(hidden, self._head)
        return self._clusters.mask(logits, hidden) if self._clusters else logits

    def draft(self, step: BeforeTarget) -> None:
        backend, embedding = self.target.backend, self.target.plan.embedding
        runs, states = step.drafting, None
        while runs:
            in_place = zip(runs, step.drafting, strict=False)
            batch = step.pack([run._replace(start=first.start) for run, first in in_place])
            states = step.previous_states(batch) if states is None else states[: len(runs)]
            staged = step.stage(_without_own_key(batch))
            embeddings = backend.embed(embedding.table, staged.token_ids, embedding.scale)
            result = self._predict(torch.cat([embeddings, states.float()], 1), staged)
            tokens = step.draw(result[:, : self._hidden], [(run.row, run.end) for run in runs])
            runs, states = deeper(runs, tokens), result[:, self._hidden :]

    def _run(
        self, caches: dict[Block, LayerCache], ops: Operations, x: Tensor, batch: StagedBatch
    ) -> Tensor:
        """Returns the head's input, and behind it the next state."""
        context = ForwardContext(ops, batch, caches, self.target.backend.shard.size)
        for block in (self._input, *self._body):
            x = block.forward(x, context)
        return ops.concat(x, self._output.forward(x, context))


class _Clusters:
    """The smaller assistants score only the tokens of the few clusters that suit their state."""

    def __init__(
        self, checkpoint: Checkpoint, tokens: int, hidden: int, device: torch.device
    ) -> None:
        count = checkpoint.config.get("num_centroids", 2048)
        self._chosen = checkpoint.config.get("centroid_intermediate_top_k", 32)
        centroids = checkpoint.weight("masked_embedding.centroids.weight", count, hidden)
        self._centroids = centroids.to(device, torch.float32, copy=True)
        ordering = checkpoint.weight("masked_embedding.token_ordering", tokens)
        self._of_token = (ordering.argsort() // (tokens // count)).to(device)

    def mask(self, logits: Tensor, hidden: Tensor) -> Tensor:
        scores = hidden.float() @ self._centroids.T  # [R, clusters]
        left_out = scores < scores.topk(self._chosen).values[:, -1:]
        return logits.masked_fill_(left_out[:, self._of_token], _UNSCORED)


def _last_with_keys(target: Decoder) -> dict[int, SelfAttention]:
    """By the assistant's windows, which are one shorter since a token has no key of its own."""
    blocks = [b for b in target.plan.cache_specs() if isinstance(b, gemma4.Gemma4Attention)]
    if not blocks:
        raise ValueError(f"it was made for Gemma 4, not for {target.info.model_type}")
    return {max(block.attention.window - 1, 0): block for block in blocks}


def _key_shape(block: SelfAttention) -> list[int]:
    return [block.attention.kv_heads, block.attention.head_dim]


def _without_own_key(batch: Batch) -> Batch:
    """Ends each token's sight one position earlier, and leaves its start and its rotation."""
    batch.rotary_positions = batch.rotary
    batch.positions = np.maximum(batch.positions - 1, 0)  # a trial step may draft from position 0
    batch.windows = np.where(batch.windows > 1, batch.windows - 1, batch.windows)
    return batch

"""DFlash: a few layers that draft a whole block of tokens in one pass.

The block is the newest token and then masks, which see each other. In every layer, the keys of the
tokens before it come from one projection of some of the target's layers' outputs.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from headrace.engine.backends.operations import Operations, StagedBatch
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.translation import (
    ExpectedTensor,
    GgufConfig,
    GgufTranslation,
    Metadata,
)
from headrace.engine.models.base import LayerCache
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.blocks.projection import Projection
from headrace.engine.models.blocks.residual import Chain, pre_norm_layer
from headrace.engine.models.config import Config, ModelConfig
from headrace.engine.models.decoder import Decoder
from headrace.engine.models.drafters.base import AfterTarget, BeforeTarget
from headrace.engine.models.drafters.coarse_head import CoarseHead
from headrace.engine.models.drafters.companion import Companion, require_equal
from headrace.engine.models.gguf_names import USUAL_NAMES
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.models.weights import Weights


class BlockAttention(SelfAttention):
    """Qwen3's attention, whose keys and values can also be stored without any queries."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        window = config.window(layer, slides=False)
        causal = config.get("is_causal", config.get("causal", window > 0))
        if config.get("use_swa") and not window:
            window = config.size("swa_window_size", config["sliding_window"])
        super().__init__(config, window=window, head_norms=("q_norm", "k_norm"))
        self.attention = replace(self.attention, two_way=not causal)

    def load_inputs(self, weights: Weights) -> None:
        self._queries, self._kv = weights.linear("q_proj"), weights.linear("k_proj", "v_proj")

    def store(self, x: Tensor, context: ForwardContext) -> None:
        width = self.attention.kv_heads * self.attention.head_dim
        keys, values = context.split(context.ops.linear(x, self._kv), width, width)
        context.ops.store(keys, values, self.attention, context.paged(self), context.batch)

    def attend(self, x: Tensor, context: ForwardContext) -> Tensor:
        self.store(x, context)
        queries = context.ops.linear(x, self._queries)
        return context.ops.attend(queries, self.attention, context.paged(self), context.batch)


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    """The file counts the layers whose inputs are taken. Its logits are the target's."""
    config |= meta.windows(config["num_hidden_layers"], period=1) | {
        "block_size": meta.size("block_size"),
        "target_layer_ids": [layer - 1 for layer in meta.get("target_layers")],
        "mask_token_id": meta.header.metadata.get("tokenizer.ggml.mask_token_id"),
        "is_causal": meta.get("attention.causal", None),
    }
    meta.ignore("final_logit_softcapping", "logit_scale", "embedding_scale")


class DFlash(Companion):
    name = "a DFlash model"
    class_names = ("DFlashDraftModel",)
    gguf = GgufTranslation(
        "dflash",
        {**USUAL_NAMES, "fc": "fc", "hidden_norm": "enc.output_norm"},
        _read_gguf,
        only_drafts=True,
    )

    def __init__(self, stored: Config, target: Decoder) -> None:
        super().__init__(stored, target)
        values = {"head_dim": 128, **stored, **stored.get("dflash_config", {})}
        config, depth = ModelConfig(values, target.backend.shard), len(target.plan.layers)
        config.require("rope_is_neox_style", True)
        require_equal("hidden size", config.hidden_size, target.info.hidden_size)
        require_equal("number of layers", config.get("num_target_layers", depth), depth)
        self.taps, self._mask = config["target_layer_ids"], config["mask_token_id"]
        if not self.taps or not all(layer in range(depth) for layer in self.taps):
            raise ValueError(f"target_layer_ids must be from 0 to {depth - 1}, not {self.taps}")
        if self._mask not in range(target.info.vocab_size):
            raise ValueError(f"its mask_token_id, {self._mask}, is none of the model's tokens")
        self.most_drafts = self.reach = config.size("block_size") - 1

        self._attentions = [BlockAttention(config, layer) for layer in range(config.layers)]
        self.cache_specs = [each.cache_spec for each in self._attentions if each.cache_spec]
        plan = DecoderPlan(
            config, [pre_norm_layer(config, a, MLP(config)) for a in self._attentions]
        )
        fc = Projection("fc", config.hidden_size, len(self.taps) * config.hidden_size)
        self._context, self._body = Chain(fc, RMSNorm(config, "hidden_norm")), plan.stack()[1:]
        self.blocks = [
            *self._context.named_blocks(),
            *(each for each in plan.named_blocks() if each[1] is not plan.embedding),
        ]

    def tensors(self) -> list[ExpectedTensor]:
        """Some files have copies of the target's token table and head."""
        shape = self.target.info.vocab_size, self.target.info.hidden_size
        copies = (ExpectedTensor(f"{n}.weight", shape, True) for n in ("embed_tokens", "lm_head"))
        return [*super().tensors(), *copies]

    def load(self, checkpoint: Checkpoint) -> None:
        super().load(checkpoint)
        self._head = CoarseHead(self.target, self.target.checkpoint)

    def relative_cost(self, depth: int) -> float:
        return bool(depth) * (self.multiplies + self._head.cost) / self.target.info.token_parameters

    def bind(self, caches: Sequence[LayerCache]) -> None:
        by_block: dict[Block, LayerCache] = dict(zip(self._attentions, caches, strict=True))
        self._predict = self.target.backend.compile(partial(self._run, by_block))
        self._store = self.target.backend.compile(partial(self._store_context, by_block))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head.logits(hidden)

    def draft(self, step: BeforeTarget) -> None:
        """Runs the whole block at any depth, since each mask was trained to see all the others."""
        if not (runs := step.drafting):
            return
        backend, embedding = self.target.backend, self.target.plan.embedding
        masks, size = [self._mask] * self.reach, 1 + self.reach
        batch = step.pack([run._replace(token_ids=run.token_ids + masks) for run in runs])
        batch.image_places = np.zeros((len(runs) * size, 3), np.int32)
        batch.image_places[:, 2] = np.tile(np.arange(size)[::-1], len(runs))  # tokens seen ahead
        staged = step.stage(batch)
        embeddings = backend.embed(embedding.table, staged.token_ids, embedding.scale)
        hidden = self._predict(embeddings, staged)

        # A mask stands where its draft will, and so gives that token rather than the next.
        drafts = [(i, ahead) for i, run in enumerate(runs) for ahead in range(1, run.drafts + 1)]
        rows = backend.upload(np.array([i * size + ahead for i, ahead in drafts], np.int32))
        step.draw(hidden[rows], [(runs[i].row, runs[i].start + ahead) for i, ahead in drafts])

    def absorb(self, step: AfterTarget) -> None:
        """Stores the keys of all tokens, over those that the block has left in their slots."""
        self._store(step.states.float(), step.batch)

    def _run(
        self, caches: dict[Block, LayerCache], ops: Operations, x: Tensor, batch: StagedBatch
    ) -> Tensor:
        context = ForwardContext(ops, batch, caches, self.target.backend.shard.size)
        return Chain(*self._body).forward(x, context)

    def _store_context(
        self, caches: dict[Block, LayerCache], ops: Operations, x: Tensor, batch: StagedBatch
    ) -> Tensor:
        context = ForwardContext(ops, batch, caches, self.target.backend.shard.size)
        features = self._context.forward(x, context)
        for attention in self._attentions:
            attention.store(features, context)
        return features

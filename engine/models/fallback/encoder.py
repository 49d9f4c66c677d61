"""Models that only embed. They see each prompt whole, with transformers' own attention."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_MAPPING

from headrace.engine.backends.base import Backend
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.info import ModelInfo
from headrace.engine.models.base import LayerCache, Model
from headrace.engine.models.fallback.packing import load_pretrained, pack_layers, pack_tables
from headrace.engine.models.fallback.pooling import Pooling

_MOST_PADDING = 0.25  # of the tokens that run together
_FREE_PADDING = 32  # tokens, which cost less than another pass through the modules


class Encoder(Model):
    def __init__(
        self,
        config: Any,
        checkpoint: Checkpoint,
        backend: Backend,
        pooling: Pooling,
        max_model_len: int | None,
    ) -> None:
        self.backend = backend
        self._pooling = pooling
        text = config.get_text_config()
        self._width = text.hidden_size
        self._pads = True
        self._padding_id = getattr(text, "pad_token_id", None) or 0
        text.use_cache = False
        self._model = model = self._load(config, checkpoint)
        pack_tables(model, backend)
        multiplied = pack_layers(model, backend)

        context = text.max_position_embeddings
        embeddings = getattr(model.base_model, "embeddings", None)
        positions = getattr(embeddings, "position_embeddings", None)
        if (padding := getattr(positions, "padding_idx", None)) is not None:
            context -= padding + 1  # RoBERTa and its kin count positions from there
        self.info = ModelInfo(
            folder=checkpoint.folder,
            architecture=type(model).__name__,
            model_type=config.model_type,
            vocab_size=text.vocab_size,
            hidden_size=text.hidden_size,
            context_length=min(context, max_model_len or pooling.trained_length or context),
            body_parameters=multiplied,
            attention_width=text.num_hidden_layers * text.hidden_size,
            generates=False,
            prefix_cacheable=False,
            rotary=False,
            path="transformers' modules, on whole prompts; no bit-for-bit answers",
        )

    def bind(self, caches: Sequence[LayerCache]) -> None:
        """It keeps nothing from one step to the next."""

    def embed(self, batch: StagedBatch) -> Tensor:
        """Room for the hidden states: the modules embed the ids themselves."""
        size = (len(batch.token_ids), self._width)
        return torch.empty(size, device=self.backend.device)

    def forward(self, embeddings: Tensor, batch: StagedBatch) -> Tensor:
        starts, upload = batch.host.starts, self.backend.upload
        lengths = np.diff(starts)
        alone = ([index] for index in range(len(lengths)))
        for group in _alike_in_length(lengths.tolist()) if self._pads else alone:
            offsets = np.arange(lengths[group[0]], dtype=np.int32)
            real = offsets < lengths[group, None]  # [prompts, longest]
            rows = np.where(real, starts[group, None] + offsets, 0)
            mask = upload(real.astype(np.int32))
            ids = batch.token_ids.long()[upload(rows)].masked_fill(mask == 0, self._padding_id)
            hidden = self._run(ids, mask)
            kept = hidden.flatten(0, 1)[upload(np.flatnonzero(real).astype(np.int32))]
            embeddings.index_copy_(0, upload(rows[real]), kept)
        return embeddings

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError(f"{self.info.architecture} is an encoder, and has no head")

    def pool(self, hidden: Tensor) -> Tensor:
        return self._pooling(hidden)

    def _load(self, config: Any, checkpoint: Checkpoint) -> Any:
        model = load_pretrained(
            MODEL_MAPPING[type(config)], config, checkpoint, unused=r"^pooler\."
        )
        if hasattr(model, "pooler"):
            model.pooler = None
        return model

    def _run(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        """[prompts, longest] to [prompts, longest, width]."""
        hidden: Tensor = self._model(input_ids=token_ids, attention_mask=mask).last_hidden_state
        return hidden


def _alike_in_length(lengths: list[int]) -> Iterator[list[int]]:
    """Groups of indices, longest first, that waste little when padded to their first."""
    group: list[int] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padded = lengths[group[0]] * (len(group) + 1) if group else 0
        if padded - tokens - lengths[index] > max(_FREE_PADDING, _MOST_PADDING * padded):
            yield group
            group, tokens = [], 0
        group.append(index)
        tokens += lengths[index]
    yield group

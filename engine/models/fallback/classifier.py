"""Rerankers and classifiers: an encoder whose vector for a prompt is the logits of its labels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from headrace.engine.backends.base import Backend
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.info import ClassifierInfo
from headrace.engine.models.fallback.encoder import Encoder
from headrace.engine.models.fallback.packing import load_pretrained
from headrace.engine.models.fallback.pooling import Pooling

_FIRST_ROW = Pooling(("cls",), stages=())


class Classifier(Encoder):
    def __init__(
        self, config: Any, checkpoint: Checkpoint, backend: Backend, max_model_len: int | None
    ) -> None:
        super().__init__(config, checkpoint, backend, _FIRST_ROW, max_model_len)
        self._width = config.num_labels
        # A decoder's head finds a prompt's end by the padding token, so without one it runs alone.
        self._pads = getattr(config.get_text_config(), "pad_token_id", None) is not None
        has_segments = getattr(config, "type_vocab_size", 0) > 1
        self._separator = _find_separator(Tokenizer(checkpoint.folder)) if has_segments else None
        classifier = ClassifierInfo(
            labels=tuple(config.id2label[index] for index in range(config.num_labels)),
            exclusive=config.num_labels > 1 and config.problem_type != "multi_label_classification",
            separator_id=self._separator,
        )
        self.info = replace(self.info, classifier=classifier)

    def _load(self, config: Any, checkpoint: Checkpoint) -> Any:
        kind = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
        return load_pretrained(kind, config, checkpoint)

    def _run(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        """Every token's row holds its prompt's logits."""
        inputs = {"input_ids": token_ids, "attention_mask": mask}
        if self._separator is not None:
            separators = (token_ids == self._separator).long()
            inputs["token_type_ids"] = torch.clamp(separators.cumsum(1) - separators, max=1)
        logits: Tensor = self._model(**inputs).logits
        return logits[:, None].expand(-1, token_ids.shape[1], -1)


def _find_separator(tokenizer: Tokenizer) -> int | None:
    """The token that closes a pair's first segment, if the second is of another type."""
    pair = tokenizer.backend.encode("a", "b")
    if 1 not in pair.type_ids:
        return None
    last = pair.type_ids.index(1) - 1
    return int(pair.ids[last]) if pair.special_tokens_mask[last] else None

"""Rerankers and classifiers that are plain decoders, whose labels are the logits of tokens."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.hub import embedding_modules, read_json
from headrace.engine.checkpoints.tokenizer import Tokenizer, locate_tokenizer
from headrace.engine.errors import StartupError
from headrace.engine.info import ClassifierInfo
from headrace.engine.models.base import Model
from headrace.engine.options import EngineOptions

_KEY = "classifier_from_token"
_TWO_WAY, _PLAIN = "from_2_way_softmax", "no_post_processing"  # vLLM's values of `method`


@dataclass(frozen=True)
class LabelTokens:
    labels: dict[str, int]  # each one's token
    against: int | None = None  # a token whose logit is subtracted, as "no" is from "yes"
    templated: bool = False  # as in `ClassifierInfo`

    @staticmethod
    def read(checkpoint: Checkpoint, options: EngineOptions) -> "LabelTokens | None":
        """From vLLM's keys in the configuration, or sentence-transformers' LogitScore module."""
        if _names_tokens(checkpoint):
            return _from_config(checkpoint, options)
        for kind, path in embedding_modules(checkpoint.folder):
            if kind == "LogitScore":
                config = read_json(checkpoint.folder / path / "config.json")
                true, false = config["true_token_id"], config.get("false_token_id")
                return LabelTokens({"LABEL_0": true}, false, templated=True)
        return None

    def apply_to(self, model: Model) -> None:
        """From now on, the model's vector for a prompt is the logits of the labels."""
        token_ids, info = list(self.labels.values()), model.info
        if not info.generates or not all(
            token in range(info.vocab_size) for token in (*token_ids, self.against or 0)
        ):
            raise StartupError(f"{info.architecture} has no logits for the tokens of its labels")
        columns = model.backend.upload(np.array(token_ids, np.int32))

        def read_out(hidden: Tensor) -> Tensor:
            logits = model.logits(hidden[-1:])[0]
            return logits[columns] - (0 if self.against is None else logits[self.against])

        model.read_out = read_out
        classifier = ClassifierInfo(
            labels=tuple(self.labels),
            exclusive=len(token_ids) > 1,
            separator_id=None,
            templated=self.templated,
        )
        model.info = replace(info, classifier=classifier)


def restore_architecture(checkpoint: Checkpoint) -> None:
    """vLLM's overrides call such a model a classifier, though its weights are a decoder's."""
    if _names_tokens(checkpoint):
        checkpoint.config["architectures"] = [
            name.replace("ForSequenceClassification", "ForCausalLM")
            for name in checkpoint.config.get("architectures") or ()
        ]


def _names_tokens(checkpoint: Checkpoint) -> bool:
    """A checkpoint that has been converted may keep the key, and has a head of its own."""
    return checkpoint.config.get(_KEY) is not None and "score.weight" not in checkpoint


def _from_config(checkpoint: Checkpoint, options: EngineOptions) -> LabelTokens:
    names = checkpoint.config[_KEY]
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise StartupError(f'{_KEY} must be a list of tokens, such as ["no", "yes"]')
    method = checkpoint.config.get("method") or (_TWO_WAY if len(names) == 2 else _PLAIN)
    if method != _PLAIN and (method != _TWO_WAY or len(names) != 2):
        raise StartupError(f"method must be {_PLAIN}, or {_TWO_WAY} with two tokens in {_KEY}")
    vocabulary = Tokenizer(locate_tokenizer(options) or checkpoint.folder).backend
    labels = {name: token for name in names if (token := vocabulary.token_to_id(name)) is not None}
    if unknown := [name for name in names if name not in labels]:
        raise StartupError(f"{_KEY} has {unknown[0]!r}, which is not a token of this model")
    if method == _PLAIN:
        return LabelTokens(labels)
    false, true = names
    return LabelTokens({true: labels[true]}, against=labels[false])

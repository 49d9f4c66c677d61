"""From a prompt's hidden states to one vector, as a sentence-transformers checkpoint lays down."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.checkpoints.checkpoint import Checkpoint, read_header, read_tensor
from headrace.engine.checkpoints.hub import WEIGHTS, default_prompt, embedding_modules, read_json
from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.errors import StartupError

Stage = Callable[[Tensor], Tensor]

normalize: Stage = partial(F.normalize, dim=0)


def _weighted_mean(hidden: Tensor, start: int) -> Tensor:
    weights = start + torch.arange(1.0, len(hidden) + 1, device=hidden.device)
    return weights @ hidden / weights.sum()


# Each mode's flag in older files, and its function from [T, H] and the first row's position to
# [H], in the order they join in.
_MODES: dict[str, tuple[str, Callable[[Tensor, int], Tensor]]] = {
    "cls": ("cls_token", lambda hidden, _: hidden[0]),
    "max": ("max_tokens", lambda hidden, _: hidden.amax(0)),
    "mean": ("mean_tokens", lambda hidden, _: hidden.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda h, _: h.sum(0) / len(h) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda hidden, _: hidden[-1]),
}
_ACTIVATIONS: dict[str, Stage] = {"Identity": lambda x: x, "Tanh": torch.tanh}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    stages: tuple[Stage, ...] = (normalize,)
    trained_length: int | None = None
    skipped: int = 0  # the leading tokens, which are a default prompt that is not to be pooled

    @staticmethod
    def read(checkpoint: Checkpoint, device: torch.device) -> "Pooling | None":
        """None if the checkpoint does not say how to pool."""
        if checkpoint.pooling_mode:
            return Pooling((checkpoint.pooling_mode,))
        modes: tuple[str, ...] = ()
        folder, stages, skipped = checkpoint.folder, [], 0
        for kind, path in embedding_modules(folder):
            config = read_json(folder / path / "config.json")
            if kind == "Pooling":
                modes = _read_modes(config, path)
                skipped = 0 if config.get("include_prompt", True) else _prompt_length(folder)
            elif kind == "Dense":
                stages.append(_read_dense(config, folder / path / WEIGHTS, device))
            elif kind == "Normalize":
                stages.append(normalize)
            elif kind not in ("Transformer", "LogitScore"):
                raise StartupError(f"the sentence-transformers module {kind} is not supported")
        length = read_json(folder / "sentence_bert_config.json").get("max_seq_length")
        return Pooling(modes, tuple(stages), length, skipped) if modes else None

    @property
    def is_a_decoders(self) -> bool:
        """Whether this is what any decoder does when it is asked for an embedding."""
        return self.modes == ("lasttoken",) and self.stages == (normalize,)

    def __call__(self, hidden: Tensor) -> Tensor:
        start = min(self.skipped, len(hidden) - 1)
        vector = torch.cat([_MODES[mode][1](hidden[start:].float(), start) for mode in self.modes])
        for stage in self.stages:
            vector = stage(vector)
        return vector


def _read_modes(config: dict[str, Any], path: str) -> tuple[str, ...]:
    flagged = [mode for mode, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged
    modes = (named,) if isinstance(named, str) else tuple(named)
    if not modes or not _MODES.keys() >= set(modes):
        raise StartupError(f"{path}/config.json is missing, or names no known pooling mode")
    return modes


def _prompt_length(folder: Path) -> int:
    """The tokens of the default prompt, with the marker that opens a text."""
    if not (prompt := default_prompt(folder)):
        return 0
    tokenizer = Tokenizer(folder)
    token_ids = tokenizer.encode(prompt)
    return len(token_ids) - any(token in tokenizer.special_tokens for token in token_ids[-1:])


def _read_dense(config: dict[str, Any], path: Path, device: torch.device) -> Stage:
    name = config.get("activation_function", "Tanh").rpartition(".")[2]
    if (activation := _ACTIVATIONS.get(name)) is None:
        raise StartupError(f"a dense pooling layer with the activation {name} is not supported")
    stored = {key: read_tensor(path, key).to(device, torch.float32) for key in read_header(path)}
    weight, bias = stored["linear.weight"], stored.get("linear.bias")
    return lambda vector: activation(F.linear(vector, weight, bias))

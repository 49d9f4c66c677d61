"""Checkpoints of made-up weights, whose tokens are their own numbers."""

import json
import math
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from torch import Tensor

from headrace.engine.checkpoints.checkpoint import Checkpoint, Stored
from headrace.engine.checkpoints.gguf.translation import ExpectedTensor
from headrace.engine.models.registry import plan_model


class RandomCheckpoint(Checkpoint):
    """Has every weight of a configuration, and makes each up as it is read."""

    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        device: torch.device,
        dtype: torch.dtype,
        more: Iterable[ExpectedTensor] = (),
    ) -> None:
        self.folder, self.config, self._absent = folder, config, False
        self._noise, self._starts = torch.empty(0, dtype=dtype, device=device), random.Random(0)
        self._stored = {}
        for name, shape, optional in [*plan_model(config).plan.tensors(), *more]:
            count, own = (shape[0], shape[1:]) if "{}" in name else (1, shape)
            for number in range(0 if optional else count):
                self._stored[name.format(number)] = Stored(folder, own, "BF16")

    def __getitem__(self, name: str) -> Tensor:
        """A matrix is cut from one run of noise, since drawing billions of numbers is slow."""
        shape = self._stored[name].shape
        count = math.prod(shape)
        if len(self._noise) < 2 * count:
            self._noise = self._noise.new_empty(2 * count).normal_(std=0.02)
        start = self._starts.randrange(len(self._noise) - count)
        weight = self._noise[start : start + count].view(shape)
        return weight + float(len(shape) == 1 and name.endswith(".weight"))  # a norm's gain


def save_random(folder: Path, config: dict[str, Any]) -> None:
    """Writes bfloat16 weights for any configuration that has a tuned path."""
    folder.mkdir(parents=True, exist_ok=True)
    made_up = RandomCheckpoint(folder, config, torch.device("cpu"), torch.bfloat16)
    save_checkpoint(folder, config, {name: made_up[name] for name in made_up})


def save_checkpoint(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    words = models.WordLevel({str(i): i for i in range(config["vocab_size"])}, unk_token="0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))

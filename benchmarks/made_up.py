"""Checkpoints of made-up weights, whose tokens are their own numbers."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from torch import Tensor

from headrace.engine.checkpoints.checkpoint import Checkpoint, Stored
from headrace.engine.models.registry import plan_model


class RandomCheckpoint(Checkpoint):
    """Has every weight of a configuration, and makes each up as it is read."""

    def __init__(
        self, folder: Path, config: dict[str, Any], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.folder, self.config, self._absent = folder, config, False
        self._device, self._dtype = device, dtype
        self._stored = {}
        for name, shape, optional in plan_model(config).plan.tensors():
            count, own = (shape[0], shape[1:]) if "{}" in name else (1, shape)
            for number in range(0 if optional else count):
                self._stored[name.format(number)] = Stored(folder, own, "BF16")

    def __getitem__(self, name: str) -> Tensor:
        weight = torch.empty(self._stored[name].shape, dtype=self._dtype, device=self._device)
        is_gain = weight.dim() == 1 and name.endswith(".weight")
        return weight.normal_(mean=float(is_gain), std=0.02)


def save_checkpoint(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    words = models.WordLevel({str(i): i for i in range(config["vocab_size"])}, unk_token="0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))

"""Writes a checkpoint of made-up weights, whose tokens are their own numbers."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from torch import Tensor


def save_checkpoint(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    words = models.WordLevel({str(i): i for i in range(config["vocab_size"])}, unk_token="0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))

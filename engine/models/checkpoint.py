"""A model's files: found on the hub or in a folder, safetensors only, no remote code."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch import Tensor

from engine.errors import StartupError

_FILES = ("model.safetensors", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Checkpoint:
    def __init__(self, model: str) -> None:
        self.folder = Path(model) if Path(model).is_dir() else _download(model)
        self.config = self.read_json("config.json")
        self._files: dict[str, Path] = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                self._files |= dict.fromkeys(file.keys(), path)
        if not self.config or not self._files:
            raise StartupError(f"{model} needs a config.json and weights in safetensors")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        # Opened anew each time, so that mapped pages go once the tensor is packed.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.exists() else {}

    def eos_token_ids(self) -> frozenset[int]:
        ids = self.read_json("generation_config.json").get("eos_token_id")
        ids = self.config.get("eos_token_id") if ids is None else ids
        return frozenset([ids] if isinstance(ids, int) else ids or [])

    def sampling_defaults(self) -> dict[str, float]:
        config = self.read_json("generation_config.json")
        return {key: config[key] for key in _SAMPLING_KEYS if config.get(key) is not None}


def _download(model: str) -> Path:
    try:
        # By name, because some mirrors serve a model's files but not its listing.
        for name in _FILES:
            hf_hub_download(model, name)
        return Path(hf_hub_download(model, "config.json")).parent
    except Exception as error:
        raise StartupError(f"{model} is neither a folder nor a model on the hub") from error

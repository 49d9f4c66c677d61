"""A model's files: its configuration, and weights that are read one at a time."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.engine.errors import StartupError
from headrace.engine.models.hub import locate, one_line, read_json, weight_files

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it


class Checkpoint:
    def __init__(self, model: str) -> None:
        self.folder = locate(model, vet=_read_config)
        self.config = _read_config(self.folder)
        self.tensors: dict[str, Stored] = {}
        for name in weight_files(self.folder):
            self.tensors |= read_header(self.folder / name)
        for name, stored in self.tensors.items():
            if name.endswith("weight") and stored.dtype not in _FLOAT_TYPES:
                raise StartupError(f"{name} is quantized ({stored.dtype}): use unquantized weights")

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def __getitem__(self, name: str) -> Tensor:
        return read_tensor(self.tensors[name].path, name)

    def weight(self, name: str, *shape: int) -> Tensor:
        """A view of the file, checked against what the configuration implies."""
        if (stored := self.tensors.get(name)) is None:
            raise StartupError(f"the checkpoint has no weight named {name}")
        if stored.shape != shape:
            raise StartupError(
                f"{name} has the shape {list(stored.shape)}, but config.json implies {list(shape)}"
            )
        return self[name]

    @property
    def parameters(self) -> int:
        return sum(math.prod(stored.shape) for stored in self.tensors.values())

    def eos_token_ids(self) -> frozenset[int]:
        """The tokenizer adds those that end a turn of its chat template."""
        generation = read_json(self.folder / "generation_config.json")
        for source in (generation, self.config, self.config.get("text_config") or {}):
            if (ids := source.get("eos_token_id")) is not None:
                return frozenset([ids] if isinstance(ids, int) else ids)
        return frozenset()

    def sampling_defaults(self) -> dict[str, float]:
        generation = read_json(self.folder / "generation_config.json")
        return {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}


def read_header(path: Path) -> dict[str, Stored]:
    if not path.exists():
        raise StartupError(f"{path} is missing: only weights in safetensors are loaded")
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return {
                name: Stored(path, tuple(part.get_shape()), part.get_dtype())
                for name, part in slices.items()
            }
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{path} is corrupt or cut short: {one_line(error)}") from error


def read_tensor(path: Path, name: str) -> Tensor:
    """Each tensor has a mapping of its own, so that its pages go as soon as it has been packed."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if not isinstance(config, dict) or "model_type" not in config:
        raise StartupError(f"{folder} has no config.json that names a model_type")
    text = config.get("text_config") or {}
    if scheme := config.get("quantization_config") or text.get("quantization_config"):
        method = scheme.get("quant_method", "an unnamed method")
        raise StartupError(f"the checkpoint is quantized with {method}: use unquantized weights")
    return config

"""A model's files: its configuration, and weights that are read one at a time."""

import json
import math
import re
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.engine.backends.quantized import Weight
from headrace.engine.errors import StartupError
from headrace.engine.models.config import find_model_config
from headrace.engine.models.hub import Repository, one_line, read_json, weight_files
from headrace.engine.models.overrides import SAMPLING_KEYS, settle_config
from headrace.engine.models.tokenizer import Tokenizer
from headrace.engine.options import EngineOptions

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_BY_TOKEN = re.compile(r"embed|wte|lm_head")  # weights that may have a row for each token


class Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it


class Checkpoint:
    """The weights are downloaded when the first is read, so every earlier refusal spares that.

    Their names and shapes are known from the start. `vocab_size` pads or trims the token tables.
    """

    precision: str | None = None  # both as in `ModelInfo`
    warnings: tuple[str, ...] = ()

    def __init__(self, options: EngineOptions, vocab_size: int | None = None) -> None:
        self._overrides = options.hf_overrides or {}
        self._repository = Repository(options.model, options.revision, options.download_dir)
        self.folder = self._repository.locate(
            self._read_config, with_tokenizer=not options.tokenizer
        )
        self.config = self._read_config(self.folder)
        self._absent = False  # some weights are still on the hub
        self._stored: dict[str, Stored] = {}
        for name in weight_files(self.folder):
            self._stored |= self._read_header(name)
        for name, stored in self._stored.items():
            if name.endswith("weight") and stored.dtype not in _FLOAT_TYPES:
                raise StartupError(f"{name} is quantized ({stored.dtype}): use unquantized weights")
        if self._absent and not options.tokenizer:
            Tokenizer(self.folder)  # raises now, if it is ever going to
        if vocab_size:
            self._resize_vocabulary(vocab_size)

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """Once their files are here."""
        if self._absent:
            self._repository.fetch_weights(self.folder)
            for name in weight_files(self.folder):
                read_header(self.folder / name)  # the whole file, this time
        return self._stored

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config.get("text_config") or self.config

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Tensor:
        stored = self.tensors[name]
        tensor = read_tensor(stored.path, name)
        if tensor.shape != stored.shape:  # a token table that has been resized
            whole, tensor = tensor, tensor.new_zeros(stored.shape)
            tensor[: len(whole)] = whole[: len(tensor)]
        return tensor

    def weight(self, name: str, *shape: int) -> Tensor:
        """A view of the file, checked against what the configuration implies."""
        if (stored := self._stored.get(name)) is None:
            raise StartupError(f"the checkpoint has no weight named {name}")
        if stored.shape != shape:
            raise StartupError(
                f"{name} has the shape {list(stored.shape)}, but config.json implies {list(shape)}"
            )
        return self[name]

    def matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        """As `weight`, for what a backend packs: a quantized one comes in one of our layouts."""
        return self.weight(name, outputs, inputs)

    def pretrained_config(self, **options: Any) -> Any:
        """`config` as transformers' class. Only reading a file does all of its conversions."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.config), "utf-8")
            return transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, **options
            )

    def loaded_bytes(self, itemsize: int) -> int:
        """With floats of this size. Bytes, as of MXFP4, stay as they are."""
        return sum(
            math.prod(stored.shape) * (1 if stored.dtype == "U8" else itemsize)
            for stored in self._stored.values()
        )

    def eos_token_ids(self) -> frozenset[int]:
        """The tokenizer adds those that end a turn of its chat template."""
        generation = read_json(self.folder / "generation_config.json")
        for source in (generation, self.config, self.config.get("text_config") or {}):
            if (ids := source.get("eos_token_id")) is not None:
                return frozenset([ids] if isinstance(ids, int) else ids)
        return frozenset()

    def sampling_defaults(self) -> dict[str, float]:
        generation = read_json(self.folder / "generation_config.json")
        return {key: generation[key] for key in SAMPLING_KEYS if generation.get(key) is not None}

    def _read_config(self, folder: Path) -> dict[str, Any]:
        stored = read_json(folder / "config.json")
        config = settle_config(stored, self._overrides) if isinstance(stored, dict) else {}
        if "model_type" not in config:
            raise StartupError(f"{folder} has no config.json that names a model_type")
        text = config.get("text_config") or {}
        if scheme := config.get("quantization_config") or text.get("quantization_config"):
            method = scheme.get("quant_method", "an unnamed method")
            is_gpt_oss = method == "mxfp4" and config["model_type"] == "gpt_oss"
            if not (is_gpt_oss and find_model_config(config)):  # only the tuned path reads it
                raise StartupError(
                    f"the checkpoint is quantized with {method}: use unquantized weights"
                )
        return config

    def _read_header(self, name: str) -> dict[str, Stored]:
        path = self.folder / name
        is_here = path.exists() or self._repository.is_local
        if is_here or (header := self._repository.read_header(self.folder, name)) is None:
            return read_header(path)
        self._absent = True
        try:
            entries = json.loads(header)
        except ValueError as error:
            raise StartupError(f"{name} of {self._repository.name} is corrupt") from error
        entries.pop("__metadata__", None)
        return {key: Stored(path, tuple(e["shape"]), e["dtype"]) for key, e in entries.items()}

    def _resize_vocabulary(self, size: int) -> None:
        rows, self.text_config["vocab_size"] = self.text_config.get("vocab_size"), size
        for name, stored in self._stored.items():
            if stored.shape[:1] == (rows,) and _BY_TOKEN.search(name):
                self._stored[name] = stored._replace(shape=(size, *stored.shape[1:]))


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

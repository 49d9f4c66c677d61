"""A model's files: its configuration, and weights that are read one at a time."""

import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.engine.backends.quantized import QuantizedWeight, Weight
from headrace.engine.checkpoints.gguf.translation import (
    ExpectedTensor,
    ProjectorTranslation,
    TensorNames,
)
from headrace.engine.checkpoints.hub import (
    PROCESSOR_FILES,
    Repository,
    one_line,
    read_json,
    weight_files,
)
from headrace.engine.checkpoints.mapped import MAPPED, TYPES, MappedTable, safetensors_offsets
from headrace.engine.checkpoints.open_files import OpenFiles
from headrace.engine.checkpoints.overrides import GENERATION_KEYS, settle_config
from headrace.engine.checkpoints.quantization.base import Entry, Format, Tensors
from headrace.engine.checkpoints.quantization.formats import (
    find_entries,
    format_beside,
    read_format,
    take_quantization,
)
from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_OF_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
_BY_TOKEN = re.compile(r"embed|wte|lm_head")  # weights that may have a row for each token

Renaming = Mapping[str, str | Callable[[re.Match[str]], str]]
"""Patterns and their replacements, which are applied to a name one after another."""


class Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    alias: str | None = None  # its name in the file, if that is another


class Checkpoint:
    """The weights are downloaded when the first is read, so every earlier refusal spares that.

    Their names and shapes are known from the start. `vocab_size` pads or trims the token tables.
    A quantized weight's tensors appear as one, under its name in an ordinary checkpoint.
    """

    quantized: Mapping[str, Entry] = {}
    precision: str | None = None  # both as in `ModelInfo`
    warnings: tuple[str, ...] = ()
    pooling_mode: str | None = None  # if it is stated outside sentence-transformers' files
    has_raw_mxfp4 = False  # experts are stored as `_blocks` and `_scales`, and read as those
    projector: "Checkpoint | None" = None  # the image encoder in use, if it has a file of its own

    def __init__(self, options: EngineOptions, vocab_size: int | None = None) -> None:
        self._overrides = options.hf_overrides or {}
        self._repository = Repository(options.model, options.revision, options.download_dir)
        self.folder = self._repository.locate(
            self._read_config, with_tokenizer=not options.tokenizer
        )
        self.config, format = self._read_config(self.folder)
        self._absent = False  # some weights are still on the hub
        self._stored: dict[str, Stored] = {}
        for name in weight_files(self.folder):
            self._stored |= self._read_header(name)
        if format := format or format_beside(self.folder, self._stored):
            self._gather_quantized(format)
        for name, stored in self._stored.items():
            is_weight = name.endswith(("weight", "weight_packed")) or stored.dtype.startswith("F8")
            is_read = name in self.quantized or (MAPPED.search(name) and stored.dtype in TYPES)
            if is_weight and stored.dtype not in _FLOAT_TYPES and not is_read:
                raise StartupError(
                    f"{name} is quantized ({stored.dtype}), but config.json does not say how"
                )
        if self._absent and not options.tokenizer:
            Tokenizer(self.folder)  # raises now, if it is ever going to
        if vocab_size:
            self.resize_vocabulary(vocab_size, self.text_config.get("vocab_size"))

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """Once their files are here."""
        if self._absent:
            self._repository.fetch_weights(self.folder)
            for name in weight_files(self.folder):
                read_header(self.folder / name)  # the whole file, this time
        return self._stored

    @property
    def is_downloaded(self) -> bool:
        return not self._absent

    def weight_files(self) -> list[str]:
        return weight_files(self.folder)

    def download(self) -> None:
        _ = self.tensors

    @cached_property
    def _files(self) -> OpenFiles:
        return OpenFiles()

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config.get("text_config") or self.config

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __getitem__(self, name: str) -> Tensor:
        stored = self.tensors[name]
        if name in self.quantized:
            return self._read_quantized(name).dequantize().reshape(stored.shape)
        read = self._files.read if _OF_ONE_EXPERT.search(name) else read_tensor
        tensor = read(stored.path, stored.alias or name)
        if tensor.shape != stored.shape:  # a token table that has been resized
            whole, tensor = tensor, tensor.new_zeros(stored.shape)
            tensor[: len(whole)] = whole[: len(tensor)]
        return tensor

    def weight(self, name: str, *shape: int) -> Tensor:
        """A view of the file, checked against what the configuration implies."""
        self._check_shape(name, shape)
        return self[name]

    def matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        """As `weight`, for what a backend packs: a quantized one comes in one of our layouts."""
        if name not in self.quantized:
            return self.weight(name, outputs, inputs)
        self._check_shape(name, (outputs, inputs))
        return self._read_quantized(name)

    def matrices(
        self, name: str, count: int, outputs: int, inputs: int, *, transposed: bool = False
    ) -> Sequence[Weight]:
        """As `matrix`, for stacked experts. If `transposed`, they are stored inputs first."""
        shape = (count, inputs, outputs) if transposed else (count, outputs, inputs)
        if name not in self.quantized:
            stacked = self.weight(name, *shape)
            return (stacked.mT if transposed else stacked).unbind()
        self._check_shape(name, shape)
        return self._read_quantized(name, transposed=transposed).split(outputs)

    def mapped_table(self, name: str, rows: int, width: int) -> MappedTable:
        """The module's weight, or its `shard_N` one below another, times any `weight_scale`."""
        numbered = (f"{name}.shard_{number}.weight" for number in count())
        names = list(takewhile(self.__contains__, numbered)) or [f"{name}.weight"]
        parts = [self.tensors[each] for each in names]
        kinds = {(part.dtype, *part.shape[1:]) for part in parts}
        if kinds != {(parts[0].dtype, width)} or sum(part.shape[0] for part in parts) != rows:
            raise StartupError(f"{name} is not the table {[rows, width]} that config.json implies")
        dtype, scaled = TYPES[parts[0].dtype], f"{name}.weight_scale"
        scale = self[scaled].item() if dtype.itemsize == 1 or scaled in self else 1.0
        offsets = safetensors_offsets({part.path for part in parts})
        return MappedTable(
            [(p.path, offsets[each], p.shape[0]) for each, p in zip(names, parts, strict=True)],
            width * dtype.itemsize,
            lambda data: torch.from_numpy(data).view(dtype).float() * scale,
        )

    def rename(self, rules: Renaming) -> None:
        def renamed(name: str) -> str:
            for pattern, replacement in rules.items():
                name = re.sub(pattern, replacement, name)
            return name

        self.quantized = {renamed(name): entry for name, entry in self.quantized.items()}
        self._stored = {renamed(name): s._replace(alias=name) for name, s in self._stored.items()}

    def resize_vocabulary(self, size: int, rows: int | None) -> None:
        """Pads or trims the token tables, which have so many `rows`."""
        self.text_config["vocab_size"] = size
        for name, stored in self._stored.items():
            if stored.shape[:1] == (rows,) and _BY_TOKEN.search(name):
                self._stored[name] = stored._replace(shape=(size, *stored.shape[1:]))

    def pretrained_config(self, **options: Any) -> Any:
        """`config` as transformers' class. Only reading a file does all of its conversions."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.config), "utf-8")
            return transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, **options
            )

    def loaded_bytes(self, itemsize: int, is_widened: Callable[[str], object]) -> dict[str, int]:
        """What each weight will take, where floats have this size. Bytes, as of MXFP4, stay bytes.

        `is_widened` tells by its name whether a quantized weight will be held as floats.
        """
        packed = {name: e.nbytes for name, e in self.quantized.items() if not is_widened(name)}
        return packed | {
            name: math.prod(stored.shape) * (1 if stored.dtype == "U8" else itemsize)
            for name, stored in self._stored.items()
            if name not in packed and not MAPPED.search(name)
        }

    def eos_token_ids(self) -> frozenset[int]:
        """The tokenizer adds those that end a turn of its chat template."""
        generation = read_json(self.folder / "generation_config.json")
        for source in (generation, self.config, self.config.get("text_config") or {}):
            if (ids := source.get("eos_token_id")) is not None:
                return frozenset([ids] if isinstance(ids, int) else ids)
        return frozenset()

    def sampling_defaults(self) -> dict[str, Any]:
        generation = read_json(self.folder / "generation_config.json")
        return {key: generation[key] for key in GENERATION_KEYS if generation.get(key) is not None}

    def image_preprocessing(self) -> dict[str, Any]:
        """The settings of transformers' image processor, from the newer of their two places."""
        older, newer = (read_json(self.folder / name) for name in PROCESSOR_FILES)
        stated = newer.get("image_processor") or older
        return {key: value for key, value in stated.items() if value is not None}

    def close_files(self) -> None:
        """Unmaps what it has read. It can still read more."""
        self._files.close()

    def open_projector(
        self, translations: Sequence[ProjectorTranslation], named: str | None
    ) -> "Checkpoint | None":
        """Only a GGUF model has one. It raises if there is none of these kinds that fits."""
        return None

    def open_head(
        self, expected: Mapping[str, ExpectedTensor], gguf_names: TensorNames, file: Path | None
    ) -> "Checkpoint | None":
        """The checkpoint that holds these weights of an MTP head, if the model has one.

        `expected` goes by the names that they would have within a layer of the model. `file` is a
        GGUF file to take the head from.
        """
        if file:
            raise StartupError(f"{file.name} is a GGUF file, so its model must be one too")
        return self if next(iter(expected.values())).name in self else None

    def _read_config(self, folder: Path) -> tuple[dict[str, Any], Format | None]:
        stored = read_json(folder / "config.json")
        config = settle_config(stored, self._overrides) if isinstance(stored, dict) else {}
        if "model_type" not in config:
            raise StartupError(f"{folder} has no config.json that names a model_type")
        if (stated := take_quantization(config)) is None:
            return config, None
        self.has_raw_mxfp4 = isinstance(stated, dict) and stated.get("quant_method") == "mxfp4"
        return config, None if self.has_raw_mxfp4 else read_format(stated)

    def _gather_quantized(self, format: Format) -> None:
        paths = {name: stored.path for name, stored in self._stored.items()}
        held = {name: each for name, each in self._stored.items() if not MAPPED.search(name)}
        tensors = Tensors(held, lambda name: self._files.read(paths[name], name))
        self.quantized = find_entries(format, tensors)
        self.precision = format.name if self.quantized else None
        self._stored = {name: self._stored[name] for name in paths if name not in tensors.used}
        for name, entry in self.quantized.items():
            self._stored[name] = Stored(self.folder, entry.shape, format.name)

    def _read_quantized(self, name: str, *, transposed: bool = False) -> QuantizedWeight:
        entry, shape = self.quantized[name], self.tensors[name].shape
        if transposed and entry.read_transposed:
            return entry.read_transposed()
        weight = entry.read()
        if shape != entry.shape:  # a token table that has been resized
            return weight[torch.arange(shape[0]).clamp(max=len(weight) - 1)]
        return weight

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if (stored := self._stored.get(name)) is None:
            raise StartupError(f"the checkpoint has no weight named {name}")
        if stored.shape != shape:
            raise StartupError(
                f"{name} has the shape {list(stored.shape)}, but config.json implies {list(shape)}"
            )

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


def read_header(path: Path) -> dict[str, Stored]:
    if not path.exists():
        raise StartupError(f"{path} is missing: only weights in safetensors are loaded")
    try:
        # For torch it would make a private mapping, which cannot be larger than the memory.
        with safe_open(path, "numpy") as file:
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

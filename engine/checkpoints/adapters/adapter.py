"""Reads an adapter's weights into memory, checked against the model and named by a digest."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from headrace.engine.backends.lora import LowRank
from headrace.engine.backends.memory import available_memory
from headrace.engine.backends.quantized import QuantizedWeight, Weight, dequantize
from headrace.engine.checkpoints.adapters.files import WEIGHTS, AdapterFiles
from headrace.engine.checkpoints.hub import one_line
from headrace.engine.errors import AdapterError

HEAD = "lm_head"

_HEAD_COPY = re.compile(rf"base_model\.model\.(.+\.)?{HEAD}\.base_layer\.weight")
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_BODY = re.compile(r"((model|language_model|text_model)\.)*")  # however the decoder was wrapped
_OTHER_SENSES = re.compile(
    r"(vision_|audio_|visual\.|multi_modal_projector\.|embed_(vision|audio))"
)
_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_COMPARED_ROWS = 1024  # at a time, so that a head is never widened whole
# How far a row of a head's copy may be from the model's, relative to its length.
_ROUNDED, _QUANTIZED = 0.01, 0.5


@dataclass(frozen=True, eq=False)
class Adapter:
    """Whoever holds one can go on using it, whatever becomes of its name or its files."""

    digest: bytes  # of all that it adds to the model: the same in any process
    modules: Mapping[str, LowRank] = field(repr=False)  # by name within the decoder


@dataclass(frozen=True)
class AdapterReader:
    shapes: Mapping[str, tuple[int, int]]  # outputs and inputs of each module that can be adapted
    unused: Collection[str]  # modules that the model never runs
    most_rank: int
    text_only: bool  # so what an adapter does to a vision or audio tower cannot matter
    read_head: Callable[[], Weight]

    def read(self, files: AdapterFiles) -> Adapter:
        factors: dict[str, dict[str, Tensor]] = {}
        for key, tensor in sorted(_read_tensors(files.weights).items()):
            if _HEAD_COPY.fullmatch(key):
                self._check_head(tensor)
                continue
            if not (found := _FACTOR.fullmatch(key)):
                raise AdapterError(
                    f"it has the weight {key!r:.150}, and only lora_A and lora_B of linears "
                    "are supported"
                )
            factors.setdefault(found[1], {})[found[2]] = tensor
        modules: dict[str, LowRank] = {}
        for module, pair in factors.items():
            name = _BODY.sub("", module, count=1)
            is_idle = name in self.unused or (self.text_only and _OTHER_SENSES.match(name))
            if files.config.targets(module) and not is_idle:
                a, b = self._checked(module, name, pair, files.config.rank(module))
                modules[name] = LowRank(a, b, files.config.scale(module))
        if not modules:
            raise AdapterError("it has no weights for any of its target_modules")
        return Adapter(_digest(modules), modules)

    def _check_head(self, copy: Tensor) -> None:
        """PEFT saves the whole head beside its adapter, and loads it in place of the model's."""
        head = self.read_head()
        tolerance = _QUANTIZED if isinstance(head, QuantizedWeight) else _ROUNDED

        def is_near(own: Weight, theirs: Tensor) -> bool:
            rows = theirs.float()
            distances = (dequantize(own).float() - rows).norm(dim=1)
            return bool((distances <= tolerance * rows.norm(dim=1) + 1e-4).all())

        if tuple(head.shape) != copy.shape or not all(
            map(is_near, head.split(_COMPARED_ROWS), copy.split(_COMPARED_ROWS))
        ):
            raise AdapterError(
                f"it brings an {HEAD} that is not this model's: merge the adapter into its base, "
                "and serve that"
            )

    def _checked(
        self, module: str, name: str, pair: dict[str, Tensor], rank: int
    ) -> tuple[Tensor, Tensor]:
        if name not in self.shapes:
            raise AdapterError(
                f"it adapts {module!r:.150}, which this model lacks or cannot adapt: that leaves "
                "the head, and the linears of attention and of dense MLPs"
            )
        if rank > self.most_rank:
            raise AdapterError(f"its rank is {rank}, and max_lora_rank is {self.most_rank}")
        outputs, inputs = self.shapes[name]
        for letter, shape in (("A", [rank, inputs]), ("B", [outputs, rank])):
            key = f"{module}.lora_{letter}"
            if (tensor := pair.get(letter)) is None:
                raise AdapterError(f"{key} is missing")
            if list(tensor.shape) != shape:
                raise AdapterError(
                    f"{key} has the shape {list(tensor.shape)}, but this model and a rank of "
                    f"{rank} imply {shape}"
                )
            if tensor.dtype not in _FLOAT_TYPES or not tensor.isfinite().all():
                raise AdapterError(f"{key} must hold finite floats of 16 bits or more")
        return pair["A"], pair["B"]


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """Not mapped: a trainer may overwrite the file, and reading past its new end would be fatal."""
    try:
        if (needed := 2 * path.stat().st_size) > (free := available_memory()):
            raise AdapterError(f"reading it needs {needed >> 20} MiB, and {free >> 20} are free")
        return safetensors.torch.load(path.read_bytes())
    except OSError as error:
        raise AdapterError(f"{WEIGHTS} cannot be read: {error.strerror}") from None
    except (SafetensorError, KeyError) as error:  # the second, for a type that torch lacks
        raise AdapterError(f"{WEIGHTS} is corrupt or cut short: {one_line(error)}") from None


def _digest(modules: Mapping[str, LowRank]) -> bytes:
    hasher = blake2b(digest_size=32)
    for name, (a, b, scale) in sorted(modules.items()):
        hasher.update(repr((name, len(a), scale, a.dtype, b.dtype)).encode())
        for factor in (a, b):
            hasher.update(factor.view(torch.uint8).numpy().data)
    return hasher.digest()

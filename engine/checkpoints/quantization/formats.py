"""Chooses a checkpoint's format, and finds its quantized weights."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from headrace.engine.checkpoints.hub import QUANTIZER_FILES, read_json
from headrace.engine.checkpoints.quantization.awq import Awq
from headrace.engine.checkpoints.quantization.base import Config, Entry, Format, Tensors
from headrace.engine.checkpoints.quantization.compressed_tensors import CompressedTensors
from headrace.engine.checkpoints.quantization.fp8 import Fp8
from headrace.engine.checkpoints.quantization.gptq import Gptq
from headrace.engine.checkpoints.quantization.modelopt import ModelOpt
from headrace.engine.errors import StartupError

_FORMATS: dict[str, Callable[[Config], Format]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
}
# The ending of a tensor's name that calls for a quantizer's own file.
_MARKS = {"gptq": ".qweight", "awq": ".qweight", "modelopt": ".weight_scale"}
_KEYS = ("quantization_config", "compression_config")  # the second is llm-compressor's old name
_PARTS = (
    ".qweight",
    ".qzeros",
    ".scales",
    ".weight_packed",
    ".weight_zero_point",
    ".pre_quant_scale",
)
_OF_ACTIVATIONS = tuple(f".{of}_zero_point" for of in ("input", "output", "q", "k", "v"))
_NARROW_TYPES = ("F8_", "I8")


def take_quantization(config: dict[str, Any]) -> Any:
    """Removes it from a model's configuration, where transformers would act on it."""
    places = (config, config.get("text_config") or {})
    return next(filter(None, [place.pop(key, None) for place in places for key in _KEYS]), None)


def read_format(stated: object) -> Format:
    values = Config(stated, "").values
    # ModelOpt alone has a quant_algo. It may name no method, or one such as modelopt_fp4.
    implied = "modelopt" if "quant_algo" in values else "an unnamed method"
    method = values.get("quant_method") or implied
    name = re.sub(r"^modelopt-.*", "modelopt", str(method).lower().replace("_", "-"))
    if name not in _FORMATS:
        raise StartupError(
            f"the checkpoint is quantized with {method}: use one in {', '.join(_FORMATS)} or GGUF,"
            " or unquantized weights"
        )
    return _FORMATS[name](Config(stated, name))


def format_beside(folder: Path, names: Mapping[str, object]) -> Format | None:
    """Early AutoGPTQ, AutoAWQ and ModelOpt left config.json alone, and wrote their own file."""
    for method, file in QUANTIZER_FILES.items():
        is_marked = any(name.endswith(_MARKS[method]) for name in names)
        if is_marked and isinstance(stated := read_json(folder / file), dict) and stated:
            return read_format({"quant_method": method} | stated)
    return None


def find_entries(format: Format, tensors: Tensors) -> dict[str, Entry]:
    """By the names that the weights have in an ordinary checkpoint."""
    weights = dict.fromkeys(format.weight_of(name, tensors) for name in tensors.headers)
    entries = {weight: format.entry(weight, tensors) for weight in weights if weight}
    for name, header in tensors.headers.items():
        if name in tensors.used or name.endswith(_OF_ACTIVATIONS):
            continue
        # Such as the scales that AWQ puts on a GELU. To skip one would change the answer.
        if name.endswith(_PARTS) or header.dtype.startswith(_NARROW_TYPES):
            raise StartupError(f"{name} belongs to no {format.name} weight that can be read")
    return entries

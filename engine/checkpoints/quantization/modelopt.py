"""NVIDIA's ModelOpt: NVFP4, FP8 with a scale for each tensor or row, or a mix of the two."""

from headrace.engine.checkpoints.quantization.base import Config, Entry, Format, Tensors
from headrace.engine.checkpoints.quantization.fp8 import unblocked_fp8_entry
from headrace.engine.checkpoints.quantization.nvfp4 import nvfp4_entry

_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token")


class ModelOpt(Format):
    name = "modelopt"

    def __init__(self, config: Config) -> None:
        if "quantization" in config.values:  # as hf_quant_config.json nests it
            config = config.inner("quantization")
        config.choice(("quant_algo",), (*_ALGORITHMS, "mixed_precision"), "mixed_precision")
        layers = config.inner("quantized_layers")
        for layer in map(layers.inner, layers.values):
            layer.choice(("quant_algo",), _ALGORITHMS)

    def weight_of(self, tensor: str, tensors: Tensors) -> str | None:
        module, _, part = tensor.rpartition(".")
        is_narrow = part == "weight" and tensors.headers[tensor].dtype in ("U8", "F8_E4M3")
        return f"{module}.weight" if is_narrow or part == "weight_scale_2" else None

    def entry(self, weight: str, tensors: Tensors) -> Entry:
        if weight in tensors and tensors.headers[weight].dtype == "F8_E4M3":
            return unblocked_fp8_entry(weight, f"{weight}_scale", tensors)
        return nvfp4_entry(weight, f"{weight}_scale", f"{weight}_scale_2", tensors, divides=False)

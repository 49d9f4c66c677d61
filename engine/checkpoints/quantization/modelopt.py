"""NVIDIA's ModelOpt: NVFP4, FP8 with a scale for each tensor or row, or a mix of the two."""

from headrace.engine.checkpoints.quantization.base import Config, Entry, Format, Tensors
from headrace.engine.checkpoints.quantization.fp8 import fp8_entry, unblocked_fp8_entry
from headrace.engine.checkpoints.quantization.nvfp4 import nvfp4_entry

_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token")
# Inkling's config.json names ModelOpt, but its stacked experts have a layout of their own.
_INKLING_EXPERTS = (".w13_weight", ".w2_weight")
_MX_GROUP = 32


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
        is_narrow = tensors.headers[tensor].dtype in ("U8", "F8_E4M3")
        if is_narrow and tensor.endswith((".weight", *_INKLING_EXPERTS)):
            return tensor
        return f"{module}.weight" if part == "weight_scale_2" else None

    def entry(self, weight: str, tensors: Tensors) -> Entry:
        scale = f"{weight}_scale"
        is_fp8 = weight in tensors and tensors.headers[weight].dtype == "F8_E4M3"
        if weight.endswith(_INKLING_EXPERTS):
            if is_fp8:
                return fp8_entry(weight, scale, tensors, 1, _MX_GROUP)
            denominator = f"{weight}_outer_scale_denominator"
            return nvfp4_entry(weight, scale, tensors, times=f"{weight}_amax", over=denominator)
        if is_fp8:
            return unblocked_fp8_entry(weight, scale, tensors)
        return nvfp4_entry(weight, scale, tensors, times=f"{scale}_2")

"""Writes tiny quantized checkpoints, and gives transformers' model with their unpacked weights.

compressed-tensors writes and unpacks its own formats, and unpacks block FP8. AutoAWQ and the GPTQ
packages do not install beside our pins, so their packing is spelled out here, and held to words
that they packed in test_readers.py.
"""

from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from compressed_tensors.compressors import (
    ModelCompressor,
    NaiveQuantizationCompressor,
    NVFP4PackedCompressor,
    PackedQuantizationCompressor,
)
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    disable_quantization,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from tests.models.checks import edit_config, save_model

SIZES = {"hidden_size": 64, "intermediate_size": 96}
FP8 = torch.float8_e4m3fn


@dataclass
class Writer:
    config: dict
    write: object  # (outputs, inputs, generator) to the module's tensors and its float32 weight
    skip: tuple = field(default=("embed_tokens", "lm_head", ".gate", "router"))


def random_scales(shape, inputs, peak, generator):
    return (torch.rand(shape, generator=generator) + 0.5) * 2.5 / peak / inputs**0.5


def pack_words(codes, bits):
    """Each row as one long number, lowest code first, cut into int32."""
    stream = (codes[..., None].long() >> torch.arange(bits) & 1).flatten(1).unflatten(1, (-1, 32))
    return (stream << torch.arange(32)).sum(-1).to(torch.int32)


def pack_awq(codes):
    return pack_words(codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)


def pack_gptq_zeros(zeros, bits, version):
    if version == "gptq_v2":
        return pack_words(zeros, bits)
    if bits == 3:
        return pack_words((zeros - 1) % 8, bits)
    return pack_words(zeros, bits) - pack_words(torch.ones_like(zeros), bits)


def _integers(outputs, inputs, generator, bits, group, symmetric=False):
    """Codes [K, N], zeros and scales [G, N], and each input's group."""
    groups = torch.arange(inputs) // (inputs if group == -1 else group)
    shape = (int(groups[-1]) + 1, outputs)
    codes = torch.randint(2**bits, (inputs, outputs), generator=generator)
    zeros = torch.full(shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint(-1, 2, shape, generator=generator)
        zeros[0, 1], zeros[-1, 2] = 0, 2**bits - 1
    return codes, zeros, random_scales(shape, inputs, 2 ** (bits - 1), generator).half(), groups


def awq(group=32):
    def write(outputs, inputs, generator):
        codes, zeros, scales, groups = _integers(outputs, inputs, generator, 4, group)
        stored = {"qweight": pack_awq(codes), "qzeros": pack_awq(zeros), "scales": scales}
        return stored, ((codes - zeros[groups]) * scales[groups].float()).T

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    return Writer(config | {"zero_point": True, "modules_to_not_convert": None}, write)


def gptq(bits=4, group=32, *, act_order=False, symmetric=False, version="gptq"):
    def write(outputs, inputs, generator):
        codes, zeros, scales, groups = _integers(outputs, inputs, generator, bits, group, symmetric)
        if act_order:
            groups = groups[torch.randperm(inputs, generator=generator)]
        stored = {
            "qweight": pack_words(codes.T, bits).T,
            "qzeros": pack_gptq_zeros(zeros, bits, version),
            "scales": scales,
            "g_idx": groups.int(),
        }
        return stored, ((codes - zeros[groups]) * scales[groups].float()).T

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric}
    return Writer(config | {"desc_act": act_order, "checkpoint_format": version}, write)


def block_fp8(block=(16, 48), powers_of_two=False):
    def write(outputs, inputs, generator):
        values = (torch.randn(outputs, inputs, generator=generator) * 100).clamp(-448, 448).to(FP8)
        shape = (-(-outputs // block[0]), -(-inputs // block[1]))
        scales = random_scales(shape, inputs, 180, generator)
        scales = scales.to(torch.float8_e8m0fnu) if powers_of_two else scales
        stored = {"weight": values, "weight_scale_inv": scales}
        unpack = FP8BlockDequantizer(weight_block_size=block, dtype=torch.float32).process
        return stored, unpack({f"a.{name}": tensor for name, tensor in stored.items()})["a.weight"]

    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    return Writer(config | {"weight_block_size": list(block)}, write)


def tensor_fp8(scale="weight_scale", inputs_scale="input_scale"):
    def write(outputs, inputs, generator):
        stored, weight = block_fp8((outputs, inputs)).write(outputs, inputs, generator)
        scales = {scale: stored["weight_scale_inv"].view(()), inputs_scale: torch.tensor(0.02)}
        return {"weight": stored["weight"]} | scales, weight

    return Writer({"quant_method": "fp8", "activation_scheme": "static"}, write)


def compressed(format, activations=None, **weights):
    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, input_activations=activations)
    packs = format == "pack-quantized"
    compressor = PackedQuantizationCompressor if packs else NaiveQuantizationCompressor

    def write(outputs, inputs, generator):
        rows, columns = args.block_structure or (1, args.group_size or inputs)
        shape = (1,) if args.strategy == "tensor" else (-(-outputs // rows), -(-inputs // columns))
        peak = 448 if args.type == "float" else 2 ** (args.num_bits - 1)
        scales = random_scales(shape, inputs, peak / 1.5, generator).bfloat16()
        weight = torch.randn(outputs, inputs, generator=generator) * 1.5 / inputs**0.5
        state = {"weight": weight, "weight_scale": scales.float()}
        if not args.symmetric:
            state["weight_zero_point"] = torch.randint(-2, 2, shape, generator=generator).char()
        stored = compressor.compress(state, scheme)
        return stored | {"weight_scale": scales}, compressor.decompress(stored, scheme)["weight"]

    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=format,
        ignore=["lm_head"],
        quantization_status="compressed",
    )
    return Writer(config.model_dump(mode="json"), write)


def nvfp4(*, modelopt=False, exact=True):
    """If not `exact`, a tensor's scale is no power of two, so that dividing by it rounds."""
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])

    def write(outputs, inputs, generator):
        whole = 2.0 ** torch.randint(7, 11, (1,), generator=generator) * (1 if exact else 1.234)
        scales = (random_scales((outputs, inputs // 16), inputs, 4, generator) * whole).to(FP8)
        weight = torch.randn(outputs, inputs, generator=generator) * 1.5 / inputs**0.5
        state = {"weight": weight, "weight_scale": scales.float(), "weight_global_scale": whole}
        stored = NVFP4PackedCompressor.compress(state, scheme)
        # Its own `decompress` rounds to bfloat16.
        values = unpack_fp4_from_uint8(stored["weight_packed"], outputs, inputs, torch.float32)
        weight = dequantize(values, scales.float(), args=scheme.weights, global_scale=whole)
        if modelopt:
            own = {"weight_scale_2": 1 / whole[0], "input_scale": torch.tensor(0.02)}
            stored = {"weight": stored["weight_packed"], "weight_scale": scales} | own
        return stored, weight

    if modelopt:
        return Writer({"quant_method": "modelopt", "quant_algo": "NVFP4"}, write)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="nvfp4-pack-quantized")
    return Writer(config.model_dump(mode="json"), write)


_packed = partial(compressed, "pack-quantized", strategy="group", group_size=32)
_by_token = partial(QuantizationArgs, strategy="token", dynamic=True)
_fp8 = partial(compressed, "float-quantized", _by_token(type="float"), type="float")

WRITERS = {
    "awq": awq(),
    "awq-whole-rows": awq(-1),
    "awq-many-groups": awq(16),
    "gptq": gptq(symmetric=True),
    "gptq-asymmetric": gptq(),
    "gptq-v2": gptq(version="gptq_v2"),
    "gptq-act-order": gptq(act_order=True),
    "gptq-act-order-short-group": gptq(group=64, act_order=True),
    "gptq-8-bits-whole-rows": gptq(8, -1),
    "gptq-3-bits": gptq(3),
    "gptq-2-bits": gptq(2, 16),
    "fp8-block": block_fp8(),
    "fp8-block-ue8m0": block_fp8(powers_of_two=True),
    "fp8-tensor": tensor_fp8(),
    "fp8-tensor-inv": tensor_fp8("weight_scale_inv", "activation_scale"),
    "ct-fp8-tensor": _fp8(strategy="tensor"),
    "ct-fp8-channel": _fp8(strategy="channel"),
    "ct-fp8-block": _fp8(strategy="block", block_structure=[16, 32]),
    "ct-w8a8": compressed("int-quantized", _by_token(), strategy="channel"),
    "ct-w8a8-asymmetric": compressed("int-quantized", strategy="channel", symmetric=False),
    "ct-w4a16": _packed(num_bits=4),
    "ct-w4a16-asymmetric": _packed(num_bits=4, symmetric=False),
    "ct-w8a16": compressed("pack-quantized", strategy="channel"),
    "ct-w3a16": _packed(num_bits=3, symmetric=False),
    "ct-w6a16": _packed(num_bits=6),
    "ct-nvfp4": nvfp4(),
    "modelopt-nvfp4": nvfp4(modelopt=True),
    "modelopt-fp8": Writer({"quant_method": "modelopt", "quant_algo": "FP8"}, tensor_fp8().write),
}


def save_quantized(folder, writer, model_type="llama", special=None, **settings):
    """`special` gives the modules whose names end so another writer, or None to leave them."""
    kind = type(save_model(folder, model_type, **SIZES | settings))
    plain = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    stored, generator = {}, torch.Generator().manual_seed(0)
    rules = (special or {}) | {name: None for name in writer.skip if name not in (special or {})}
    for name, tensor in plain.items():
        module = name.removesuffix(".weight")
        own = next((rules[end] for end in rules if module.endswith(end)), writer)
        if tensor.ndim != 2 or own is None:
            stored[name] = tensor
            continue
        tensors, plain[name] = own.write(*tensor.shape, generator)
        stored |= {f"{module}.{part}": tensor for part, tensor in tensors.items()}
    config = transformers.AutoConfig.from_pretrained(folder)
    model = kind.from_pretrained(None, config=config, state_dict=plain, attn_implementation="eager")
    save_tensors(folder, stored)
    edit_config(folder, quantization_config=writer.config)
    return model


def save_preset(folder, model, preset, **weights):
    """All by compressed-tensors. `model` is returned as it unpacks it, with float activations."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            args, weight = scheme.weights, module.weight.data
            block = args.block_structure or (1, args.group_size or weight.shape[1])
            peaks = (F.max_pool2d(w[None], block, ceil_mode=True)[0] for w in (-weight, weight))
            scales, zeros = calculate_qparams(-next(peaks), next(peaks), args)
            module.weight_scale.data, module.weight_zero_point.data = scales, zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model.apply(disable_quantization)


def save_tensors(folder, tensors):
    tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors")


def edit_tensors(folder, edit):
    edit(tensors := load_file(folder / "model.safetensors"))
    save_tensors(folder, tensors)

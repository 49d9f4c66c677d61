"""Writes tiny models as llama.cpp's converter and quantizer would, with the gguf package."""

import re
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from tokenizers import pre_tokenizers

from tests.tiny import CHAT_TEMPLATE, EOS, SPECIAL

PERMUTED = ("llama", "granite", "granitemoe", "smollm3")
# Where a block has its float16 scales, and a size for them that makes its values about 1.
SCALES = {
    Type.Q2_K: {80: 0.08, 82: 0.12},
    Type.Q4_K: {0: 0.004, 2: 0.03},
    Type.Q5_K: {0: 0.002, 2: 0.031},
    Type.Q6_K: {208: 0.0007},
}
BYTE_VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())],
    "tokenizer.ggml.token_type": [int(TokenType.CONTROL)] * 3 + [int(TokenType.NORMAL)] * 256,
    "tokenizer.ggml.merges": ["no token"],  # the writer leaves out an empty array
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": EOS,
    "tokenizer.chat_template": CHAT_TEMPLATE,
}


@dataclass
class File:
    """Keys that start with a dot are the architecture's. `...` removes a key."""

    architecture: str = "llama"
    metadata: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)  # each an array, or its blocks and their type

    def changed(self, metadata=(), tensors=(), architecture=None):
        changed = (self.metadata | dict(metadata), self.tensors | dict(tensors))
        kept = ({k: v for k, v in each.items() if v is not ...} for each in changed)
        return File(architecture or self.architecture, *kept)

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            key = self.architecture + key if key.startswith(".") else key
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def blocks_like(values, kind):
    """The package cannot write K-quants, so those are random blocks of about this size."""
    if kind not in SCALES:
        return gguf.quants.quantize(values, kind)
    (count, size), units = gguf.GGML_QUANT_SIZES[kind], SCALES[kind]
    generator = np.random.default_rng(values.flat[0].view(np.uint32))
    blocks = generator.integers(256, size=(values.size // count, size), dtype=np.uint8)
    scales = generator.uniform(0.5, 1, (len(blocks), 1)) * values.std()
    for place, unit in units.items():
        blocks[:, place : place + 2] = (scales * unit).astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def convert(model, architecture, type_of=lambda name: None, metadata=()):
    """A matrix is quantized to `type_of` its name, and `model` is left with what that keeps."""
    config, file = model.config, File(architecture, BYTE_VOCABULARY | _sizes(model.config))
    (arch,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for ours, weight in model.state_dict().items():
        if ours == "lm_head.weight" and config.tie_word_embeddings:
            continue
        for name, values in _renamed(ours, weight.numpy(), names, architecture):
            is_matrix = values.ndim > 1 and name.endswith("weight") and "gate_inp" not in name
            if kind := is_matrix and type_of(name):
                blocks = blocks_like(np.ascontiguousarray(values), kind)
                values[:], values = gguf.quants.dequantize(blocks, kind), blocks
            if architecture in PERMUTED and re.search(r"attn_[qk]\.", name):
                halves = values.reshape(
                    -1, 2, file.metadata[".attention.key_length"] // 2, *values.shape[1:]
                )
                values = halves.swapaxes(1, 2).reshape(values.shape)
            if architecture == "gemma3" and name.endswith("norm.weight"):
                values = values + 1
            file.tensors[name] = (values, kind) if kind else values
    return file.changed(metadata)


def _renamed(name, values, names, architecture):
    """Each with a view of the model's own values."""
    at = "blk." + "".join(re.findall(r"layers\.(\d+)", name))
    suffix = "bias" if name.endswith("bias") else "weight"
    if architecture == "gpt-oss" and values.ndim == 3:
        values = values.swapaxes(1, 2)
    if "experts.gate_up_proj" in name:
        interleaved = values[:, ::2], values[:, 1::2]
        gate, up = interleaved if architecture == "gpt-oss" else np.split(values, 2, axis=1)
        return [(f"{at}.ffn_gate_exps.{suffix}", gate), (f"{at}.ffn_up_exps.{suffix}", up)]
    special = {
        "experts.down_proj": f"ffn_down_exps.{suffix}",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "dt_bias": "ssm_dt.bias",
        "in_proj_qkvz": "ssm_in.weight",
        "router.": f"ffn_gate_inp.{suffix}",
    }
    if found := next((theirs for ours, theirs in special.items() if ours in name), None):
        return [(f"{at}.{found}", values)]
    return [(f"{names.get_name(name.removesuffix('.' + suffix))}.{suffix}", values)]


def _sizes(config):
    stated = config.to_dict()
    rope = stated["rope_parameters"].get("full_attention", stated["rope_parameters"])
    head_dim = stated.get("head_dim") or config.hidden_size // config.num_attention_heads
    sizes = {
        ".block_count": config.num_hidden_layers,
        ".context_length": config.max_position_embeddings,
        ".embedding_length": config.hidden_size,
        ".feed_forward_length": stated.get("intermediate_size"),
        ".attention.head_count": config.num_attention_heads,
        ".attention.head_count_kv": stated["num_key_value_heads"],
        ".attention.key_length": head_dim,
        ".attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        ".rope.freq_base": float(rope["rope_theta"]),
        ".expert_count": stated.get("num_local_experts") or stated.get("num_experts"),
        ".expert_used_count": stated.get("num_experts_per_tok") or stated.get("top_k_experts"),
        ".expert_feed_forward_length": stated.get("moe_intermediate_size"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        sizes[".rope.scaling.type"] = rope["rope_type"]
        sizes[".rope.scaling.factor"] = rope["factor"]
    sizes[".rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return {key: value for key, value in sizes.items() if value is not None}


def llama3_divisors(model):
    """What transformers' own frequencies have been divided by."""
    scaled = model.model.rotary_emb.inv_freq
    base = model.config.rope_parameters["rope_theta"]
    return (base ** -(torch.arange(len(scaled)) / len(scaled)) / scaled).numpy()

"""Writes tiny models as llama.cpp's converter and quantizer would, with the gguf package."""

import re
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from tokenizers import pre_tokenizers

from tests.models.gguf_inkling import renamed_for_inkling
from tests.models.gguf_settings import architecture_of, settings_of
from tests.tiny import CHAT_TEMPLATE, EOS, SPECIAL

MAMBA = ("granitehybrid", "nemotron_h", "nemotron_h_moe")
PERMUTED = ("llama", "mistral3", "granite", "granitemoe", "smollm3", *MAMBA)
TILED = ("qwen35", "qwen35moe", "qwen4exp")
NORMS_PLUS_ONE = ("gemma3", "qwen3next", *TILED)
# The gguf package does not know Qwen4 yet. Its other weights have the names of Qwen3.5's.
QWEN4_NAMES = {
    r".*\.ngram_embedding": "per_layer_token_embd",
    r"model\.layers": "blk",
    r"model\.hyper_connection_mixer": "output_hc",
    r"attn_hyper_connection": "hc_attn",
    r"mlp_hyper_connection": "hc_ffn",
    r"\.(?:hc|input_mix_weight|block)_([a-z]+)(?:_weight)?\.weight": r"_\1.weight",
    r"self_attn\.indexer": "indexer",
    r"layernorm": "norm",
    r"ple\.(\w+?)(?:_proj)?\.": r"ple_\1.",
}
ALWAYS_FLOATS = r"gate_inp|conv1d|\.conv\.|norm|_conv\.|_clip|_query|rel_bias|_ctrl_"
# Where a block has its float16 scales, and a size for them that makes its values about 1.
SCALES = {
    Type.Q2_K: {80: 0.08, 82: 0.12},
    Type.Q3_K: {108: 0.025},
    Type.Q4_K: {0: 0.004, 2: 0.03},
    Type.Q5_K: {0: 0.002, 2: 0.031},
    Type.Q6_K: {208: 0.0007},
    Type.IQ2_XXS: {0: 0.02},
    Type.IQ2_XS: {0: 0.02},
    Type.IQ2_S: {0: 0.02},
    Type.IQ3_XXS: {0: 0.007},
    Type.IQ3_S: {0: 0.007},
    Type.IQ4_NL: {0: 0.015},
    Type.IQ4_XS: {0: 0.0008},
    Type.NVFP4: {},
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
            items = gguf.GGUFValueType.UINT64 if key.endswith("layer_multipliers") else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), items)
        for name, tensor in self.tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def blocks_like(values, kind):
    """The package cannot write most types, so those are random blocks of about this size."""
    if kind not in SCALES:
        return gguf.quants.quantize(np.ascontiguousarray(values), kind)
    (count, size), units = gguf.GGML_QUANT_SIZES[kind], SCALES[kind]
    generator = np.random.default_rng(values.flat[0].view(np.uint32))
    blocks = generator.integers(256, size=(values.size // count, size), dtype=np.uint8)
    scales = generator.uniform(0.5, 1, (len(blocks), 1)) * values.std()
    for place, unit in units.items():
        blocks[:, place : place + 2] = (scales * unit).astype(np.float16).view(np.uint8)
    if kind == Type.NVFP4:  # which has four scales in FP8
        own = scales * generator.uniform(0.2, 0.5, (len(blocks), 4))
        blocks[:, :4] = torch.from_numpy(own).to(torch.float8_e4m3fn).view(torch.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def convert(model, architecture=None, type_of=lambda name: None, metadata=()):
    """A matrix is quantized to `type_of` its name, and `model` is left with what that keeps."""
    config, architecture = model.config, architecture or architecture_of(model.config)
    file = File(architecture, BYTE_VOCABULARY | settings_of(model, architecture))
    known = {"qwen4exp": "qwen35moe", "inkling2_loop": "llama"}.get(architecture, architecture)
    (arch,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
    names = gguf.get_tensor_name_map(arch, file.metadata[".block_count"])
    for ours, weight in model.state_dict().items():
        if ours == "lm_head.weight" and getattr(config, "tie_word_embeddings", False):
            continue
        if not weight.is_floating_point():  # the constants of a hash, which are settings
            continue
        flat = weight.view(-1).numpy()
        whole = np.arange(flat.size).reshape(weight.shape)
        for name, part in _renamed(ours, whole, names, file):
            places = _arranged(name, part, file)  # of each of the file's values in `flat`
            values = _adjusted(name, flat[places], architecture)
            if kind := _is_matrix(name, values) and type_of(name):
                values = blocks_like(values, kind)
                flat[places] = gguf.quants.dequantize(values, kind)
            file.tensors[name] = (values, kind) if kind else values
    return file.changed(metadata, _rope_divisors(model))


def _is_matrix(name, values):
    return values.ndim > 1 and name.endswith("weight") and not re.search(ALWAYS_FLOATS, name)


def _renamed(name, values, names, file):
    """The tensors that one of transformers' weights becomes."""
    at, sizes = "blk." + "".join(re.findall(r"layers\.(\d+)", name)), file.metadata
    if file.architecture == "inkling2_loop":
        return renamed_for_inkling(name, values, sizes)
    suffix = "bias" if name.endswith("bias") else "weight"
    shared = "_shexp" if sizes.get(".expert_count") else ""
    if file.architecture == "gpt-oss" and values.ndim == 3:
        values = values.swapaxes(1, 2)
    if "experts.gate_up_proj" in name and file.architecture == "gemma4":
        return [(f"{at}.ffn_gate_up_exps.weight", values)]
    if "experts.gate_up_proj" in name:
        interleaved = values[:, ::2], values[:, 1::2]
        gate, up = interleaved if file.architecture == "gpt-oss" else np.split(values, 2, axis=1)
        return [(f"{at}.ffn_gate_exps.{suffix}", gate), (f"{at}.ffn_up_exps.{suffix}", up)]
    if "shared_mlp.input_linear" in name:
        gate, up = np.split(values, 2)
        return [(f"{at}.ffn_gate{shared}.weight", gate), (f"{at}.ffn_up{shared}.weight", up)]
    if "kv_b_proj" in name:
        heads = values.reshape(sizes[".attention.head_count"], -1, values.shape[1])
        keys, own = np.split(heads, [-sizes[".attention.value_length_mla"]], axis=1)
        return [(f"{at}.attn_k_b.weight", keys.swapaxes(1, 2)), (f"{at}.attn_v_b.weight", own)]
    if "in_proj_qkvz" in name:
        heads, size = (
            values.reshape(sizes[".ssm.group_count"], -1, values.shape[1]),
            sizes[".ssm.state_size"],
        )
        cuts = np.cumsum([size, size, sizes[".ssm.inner_size"] // len(heads)])
        *qkv, z = (part.reshape(-1, values.shape[1]) for part in np.split(heads, cuts, axis=1))
        return [(f"{at}.attn_qkv.weight", np.concatenate(qkv)), (f"{at}.attn_gate.weight", z)]
    if re.search(r"hyper_connection|\.indexer\.|\.ple\.", name):
        return _renamed_for_qwen4(name, values, sizes)
    special = {
        ".experts.up_proj": "ffn_up_exps.weight",
        ".experts.down_proj": f"ffn_down_exps.{suffix}",
        "shared_mlp.output_linear": f"ffn_down{shared}.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "router.": f"ffn_gate_inp.{suffix}",
        "e_score_correction_bias": "exp_probs_b.bias",
        "expert_bias": "exp_probs_b.bias",
        "dt_bias": "ssm_dt.bias",
        "A_log": "ssm_a",
        ".D": "ssm_d",
    }
    if found := next((theirs for ours, theirs in special.items() if ours in name), None):
        return [(f"{at}.{found}", values)]
    if file.architecture.startswith("nemotron_h"):
        name = name.replace("model.", "backbone.")
    return [(f"{names.get_name(name.removesuffix('.' + suffix))}.{suffix}", values)]


def _renamed_for_qwen4(name, values, sizes):
    for ours, theirs in QWEN4_NAMES.items():
        name = re.sub(ours, theirs, name)
    if "index_qk" not in name:
        return [(name, values)]
    queries, key = np.split(values, [-sizes[".attention.indexer.key_length"]])
    return [(name.replace("index_qk", "q"), queries), (name.replace("index_qk", "k"), key)]


def _arranged(name, values, file):
    """In the order and the shape that llama.cpp's kernels take."""
    sizes, module = file.metadata, name.removesuffix(".weight").removesuffix(".bias").split(".")[-1]
    if file.architecture in PERMUTED and module in ("attn_q", "attn_k"):
        size = sizes.get(".attention.key_length") or sizes[".rope.dimension_count"]
        halves = values.reshape(-1, 2, size // 2, *values.shape[1:])
        return halves.swapaxes(1, 2).reshape(values.shape)
    values = values[:, 0] if values.ndim == 3 and "conv" in module else values
    if file.architecture in MAMBA and module in ("ssm_a", "ssm_d", "ssm_norm"):
        return values.reshape(sizes[".ssm.group_count"] if "norm" in name else len(values), -1)
    if file.architecture in TILED and name.startswith("blk."):
        return _tiled(module, values, sizes)
    return values


def _tiled(module, values, sizes):
    """From key head by key head to each one's first value head, then each one's second, and on."""
    if module == "ssm_out":
        return _tiled("attn_gate", values.T, sizes).T
    groups = sizes[".ssm.group_count"]
    firsts = dict.fromkeys(["attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt", "ssm_a"], 0)
    firsts |= dict.fromkeys(["attn_qkv", "ssm_conv1d"], 2 * groups * sizes[".ssm.state_size"])
    if (first := firsts.get(module)) is None:
        return values
    heads = values[first:].reshape(groups, sizes[".ssm.time_step_rank"] // groups, -1)
    return np.concatenate([values[:first], heads.swapaxes(0, 1).reshape(values[first:].shape)])


def _adjusted(name, values, architecture):
    if architecture in NORMS_PLUS_ONE and "norm" in name and "ssm" not in name:
        return values + 1
    return -np.exp(values) if name.endswith("ssm_a") else values


def _rope_divisors(model):
    """What the frequencies are divided by, where the settings cannot say it."""
    rope = getattr(model.config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        return {"rope_freqs.weight": (plain / scaled).numpy()}
    if rope.get("rope_type") == "proportional":
        turns = model.model.rotary_emb.full_attention_inv_freq.numpy() > 0
        return {"rope_freqs.weight": np.float32(np.where(turns, 1, 1e30))}
    kinds = ("short", "long") if "long_factor" in rope else ()
    return {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in kinds}

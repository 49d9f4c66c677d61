"""The other layouts that llama.cpp's converter has had for Qwen3.5 and Qwen3-Next."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.models.checks import assert_matches, logprobs_of, save_model, start
from tests.models.gguf_files import convert
from tests.models.test_gguf import assert_right

KEY_HEADS, HEADS, KEY_SIZE, SIZE = 2, 8, 16, 32
DELTA = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": HEADS,
    "linear_key_head_dim": KEY_SIZE,
    "linear_value_head_dim": SIZE,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERTS |= {"shared_expert_intermediate_size": 64}


def convert_qwen3_5(model, metadata=()):
    """One block of a K-quant spans all the value heads, in the file's order of them."""
    return convert(model, None, lambda name: Type.Q4_K if "ssm_out" in name else None, metadata)


def test_qwen3_5_with_joined_inputs_and_a_draft_head(tmp_path, backend):
    model = save_model(tmp_path, "qwen3_5_text", **DELTA)
    file = convert_qwen3_5(model, {".block_count": 3, ".nextn_predict_layers": 1})
    file.tensors["blk.2.nextn.enorm.weight"] = np.ones(64, np.float32)
    joined = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for name, parts in joined.items():
        apart = [file.tensors.pop(f"blk.0.{part}.weight") for part in parts]
        file.tensors[f"blk.0.{name}.weight"] = np.concatenate(apart)
    assert_matches(start(file.write(tmp_path / "model.gguf"), backend), logprobs_of(model))


def test_qwen3_nexts_early_files_keep_its_inputs_joined(tmp_path):
    model = save_model(tmp_path, "qwen3_next", **DELTA | EXPERTS)
    joined = model.model.layers[0].linear_attn.in_proj_qkvz.weight.detach().numpy()
    tensors = {"ssm_in": joined, "attn_qkv": ..., "attn_gate": ...}
    interval = {".attention.recurrent_layers": ..., ".full_attention_interval": 2}
    file = convert(model).changed(interval, {f"blk.0.{k}.weight": v for k, v in tensors.items()})
    assert_right(file.write(tmp_path / "model.gguf"), model)

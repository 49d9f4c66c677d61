"""Qwen3.5, Qwen3-Next and shared experts in GGUF, as llama.cpp's converter rearranges them."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.models.checks import assert_matches, logprobs_of, save_model, start
from tests.models.gguf_files import blocks_like, convert
from tests.models.test_gguf import assert_right

KEY_HEADS, HEADS, KEY_SIZE, SIZE = 2, 8, 16, 32
KEYS = 2 * KEY_HEADS * KEY_SIZE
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
SHARED = {".expert_shared_feed_forward_length": 64}
METADATA = {
    ".full_attention_interval": 2,
    ".rope.dimension_count": 4,
    ".ssm.conv_kernel": 4,
    ".ssm.group_count": KEY_HEADS,
    ".ssm.time_step_rank": HEADS,
    ".ssm.state_size": KEY_SIZE,
    ".ssm.inner_size": HEADS * SIZE,
}


def convert_hybrid(model, architecture, metadata=()):
    file = convert(model, architecture, metadata=METADATA | dict(metadata))
    for name, values in file.tensors.items():
        if name.endswith("norm.weight") and "ssm" not in name:
            file.tensors[name] = values + 1
    file.tensors["blk.0.ssm_a"] = -np.exp(file.tensors.pop("blk.0.ssm_a.weight"))
    file.tensors["blk.0.ssm_conv1d.weight"] = file.tensors["blk.0.ssm_conv1d.weight"][:, 0]
    return file


def tiled(values, first=0):
    """From `first` on, rows go from key head by key head to each one's first value head, and on."""
    heads = values[first:].reshape(KEY_HEADS, HEADS // KEY_HEADS, -1)
    return np.concatenate([values[:first], heads.swapaxes(0, 1).reshape(values[first:].shape)])


def convert_qwen3_5(model, architecture, metadata=()):
    file = convert_hybrid(model, architecture, metadata)
    firsts = dict.fromkeys(["attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt", "ssm_a"], 0)
    firsts |= {"attn_qkv": KEYS, "ssm_conv1d": KEYS}
    for name, values in file.tensors.items():
        if name.startswith("blk.0.") and (first := firsts.get(name.split(".")[2])) is not None:
            file.tensors[name] = tiled(values, first)
    # One block of a K-quant spans all the value heads, in their tiled order.
    out = file.tensors["blk.0.ssm_out.weight"]
    blocks = blocks_like(out, Type.Q4_K)
    out[:, tiled(np.arange(HEADS * SIZE))] = gguf.quants.dequantize(blocks, Type.Q4_K)
    return file.changed(tensors={"blk.0.ssm_out.weight": (blocks, Type.Q4_K)})


def test_qwen3_5_with_joined_inputs_and_a_draft_head(tmp_path, backend):
    model = save_model(tmp_path, "qwen3_5_text", **DELTA)
    file = convert_qwen3_5(model, "qwen35", {".block_count": 3, ".nextn_predict_layers": 1})
    file.tensors["blk.2.nextn.enorm.weight"] = np.ones(64, np.float32)
    joined = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for name, parts in joined.items():
        apart = [file.tensors.pop(f"blk.0.{part}.weight") for part in parts]
        file.tensors[f"blk.0.{name}.weight"] = np.concatenate(apart)
    assert_matches(start(file.write(tmp_path / "model.gguf"), backend), logprobs_of(model))


def test_qwen3_5_with_experts(tmp_path):
    model = save_model(tmp_path, "qwen3_5_moe_text", **DELTA | EXPERTS, intermediate_size=...)
    assert_right(convert_qwen3_5(model, "qwen35moe", SHARED).write(tmp_path / "model.gguf"), model)


@pytest.mark.parametrize("is_early", [False, True])
def test_qwen3_next(tmp_path, is_early):
    model = save_model(tmp_path, "qwen3_next", **DELTA | EXPERTS)
    file = convert_hybrid(model, "qwen3next", SHARED)
    if not is_early:
        by_head = file.tensors.pop("blk.0.ssm_in.weight").reshape(KEY_HEADS, -1, 64)
        cuts = np.cumsum([KEY_SIZE, KEY_SIZE, HEADS // KEY_HEADS * SIZE])
        *qkv, z = (part.reshape(-1, 64) for part in np.split(by_head, cuts, axis=1))
        file.tensors |= {"blk.0.attn_qkv.weight": np.concatenate(qkv), "blk.0.attn_gate.weight": z}
    assert_right(file.write(tmp_path / "model.gguf"), model)


def test_qwen2_moe(tmp_path):
    model = save_model(tmp_path, "qwen2_moe", **EXPERTS)
    file = convert(model, "qwen2moe", lambda name: Type.Q4_0, SHARED)
    assert_right(file.write(tmp_path / "model.gguf"), model)

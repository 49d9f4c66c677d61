"""GGUF's families and types, against transformers on the weights that the gguf package unpacks."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from headrace.engine.backends import mxfp4
from headrace.engine.backends.quantized import IntegerWeight, dequantize, parts_of
from headrace.engine.checkpoints.gguf import blocks
from headrace.engine.checkpoints.gguf.container import read_header
from headrace.engine.checkpoints.gguf.metadata import Metadata
from headrace.engine.models.architectures.deepseek import read_gguf_experts
from headrace.engine.models.blocks.experts import Experts
from tests.architectures import CASES, MIXTURE, save_case
from tests.drafters.checks import draft_always
from tests.models.checks import (
    GREEDY,
    assert_agrees,
    assert_matches,
    block_named,
    load,
    logprobs_of,
    prompts,
    save_model,
    start,
)
from tests.models.gguf_files import File, blocks_like, convert
from tests.tiny import VOCAB

WIDE = {"hidden_size": 256, "intermediate_size": 256}
EVEN = {"intermediate_size": 96}  # in whole blocks of 32
BLOCKS = {  # the sizes that a case has, in whole blocks too
    **dict.fromkeys(["moe_intermediate_size", "moe_latent_size", "linear_value_head_dim"], 32),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "v_head_dim"], 32),
    "hidden_size_per_layer_input": 32,
    "shared_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
    "mamba_head_dim": 8,
}
NO_WINDOW = {"sliding_window": None}
NO_QWEN_WINDOW = {"use_sliding_window": False}
# What some cases must give up, because the converter cannot write it.
WRITABLE = {
    "mistral-window": NO_WINDOW,
    "mixtral-window": NO_WINDOW,
    "qwen2-late-window": NO_QWEN_WINDOW,
    "qwen2-moe-window": NO_QWEN_WINDOW,
    "smollm3": NO_QWEN_WINDOW | NO_WINDOW,
    "gemma3": {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "sliding_window_pattern": 6},
    "qwen3-moe-one-dense-layer": {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3-next-one-dense-layer": {"mlp_only_layers": []},
    "qwen4-exp": {"ple_embed_dim": 128},
    "qwen4-moe-two-tables": {"ple_layer_ids": [1]},
    "glm4-flash-whole-queries": {"first_k_dense_replace": 1},
    "nemotron-h": {"hybrid_override_pattern": "M*-"},
    "granite4-dense-rope": {"position_embedding_type": "nope"},
    "lfm2": {"conv_bias": False, "block_multiple_of": 32},
}
WITHOUT_GGUF = {"qwen4"}  # llama.cpp has no architecture for them


def save_writable(folder, name, **changes):
    sizes = {key: size for key, size in BLOCKS.items() if CASES[name][1].get(key)}
    return save_case(folder, name, **EVEN | sizes | WRITABLE.get(name, {}) | changes)


def q4_k_m(name):
    return Type.Q6_K if any(part in name for part in ("attn_v", "down", "embd")) else Type.Q4_K


def small_blocks(model):
    """Q8_0, with MXFP4 for experts, wherever the rows are whole blocks."""
    tensors = convert(model).tensors
    return lambda name: (
        None if tensors[name].shape[-1] % 32 else Type.MXFP4 if "exps" in name else Type.Q8_0
    )


def assert_right(path, model):
    with start(path, "reference") as engine:
        assert not [warning for warning in engine.warnings if "GGUF" in warning]
        assert_agrees(engine.generate(prompts()[:1], GREEDY)[0], logprobs_of(model))


@pytest.mark.parametrize("name", [name for name in CASES if name not in WITHOUT_GGUF])
def test_every_architecture(tmp_path, name):
    model = save_writable(tmp_path, name)
    assert_right(convert(model, type_of=small_blocks(model)).write(tmp_path / "m.gguf"), model)


def test_a_llama_file_that_states_a_window(tmp_path):
    model = save_case(tmp_path, "mistral-window")
    file = convert(model, metadata={".attention.sliding_window": 19})
    assert_right(file.write(tmp_path / "m.gguf"), model)


def test_mistral_small_3_has_no_temperature(tmp_path):
    model = save_model(tmp_path, "mistral", head_dim=32, **NO_WINDOW)
    assert_right(convert(model, "mistral3").write(tmp_path / "m.gguf"), model)


def test_a_granite_4_with_only_attention_is_written_as_granite(tmp_path):
    changes = {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"}
    model = save_writable(tmp_path, "granite4-dense-rope", **changes)
    assert_right(convert(model, "granite").write(tmp_path / "m.gguf"), model)


@pytest.mark.parametrize("in_both_forms", [False, True])
def test_deepseeks_earlier_files_keep_kv_b_whole(tmp_path, in_both_forms):
    model = save_writable(tmp_path, "deepseek-v3")
    sizes = {".attention.key_length": 38, ".attention.value_length": 32}
    sizes |= {".attention.key_length_mla": ..., ".attention.value_length_mla": ...}
    file = convert(model, metadata=sizes | {".attention.head_count_kv": 4})
    for index, layer in enumerate(model.model.layers):
        weight = layer.self_attn.kv_b_proj.weight.detach().numpy()
        stored = blocks_like(weight, Type.Q8_0)
        weight[:] = gguf.quants.dequantize(stored, Type.Q8_0)
        file.tensors[f"blk.{index}.attn_kv_b.weight"] = stored, Type.Q8_0
        if not in_both_forms:
            file = file.changed(tensors={f"blk.{index}.attn_{p}_b.weight": ... for p in "kv"})
    assert_right(file.write(tmp_path / "m.gguf"), model)


@pytest.mark.parametrize(("experts", "groups"), [(256, (8, 4)), (384, (1, 1))])
def test_deepseek_v3s_groups_where_a_file_lacks_them(tmp_path, experts, groups):
    stated = {".expert_count": experts, ".expert_feed_forward_length": 8, ".expert_gating_func": 2}
    header = read_header(File("deepseek2", stated).write(tmp_path / "m.gguf"))
    config = {"num_hidden_layers": 61}
    read_gguf_experts(Metadata(header, "deepseek2"), config)
    assert (config["n_group"], config["topk_group"]) == groups


@pytest.mark.parametrize(
    "name", ["glm4-flash-whole-queries", "glm4-moe", "nemotron-h-latent-experts"]
)
def test_a_draft_block_after_the_last_layer(tmp_path, name):
    file = convert(model := save_writable(tmp_path, name))
    count = file.metadata[".block_count"]
    last = {n: t for n, t in file.tensors.items() if n.startswith(f"blk.{count - 1}.")}
    block = {n.replace(str(count - 1), str(count), 1): tensor for n, tensor in last.items()}
    block[f"blk.{count}.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)
    by_layer = {
        k: [*v, max(v)] for k, v in file.metadata.items() if k[0] == "." and type(v) is list
    }
    stated = by_layer | {".block_count": count + 1, ".nextn_predict_layers": 1}
    assert_right(file.changed(stated, block).write(tmp_path / "m.gguf"), model)


def test_experts_and_heads_stay_packed(tmp_path, backend):
    model = save_writable(tmp_path, "deepseek-v3")
    path = convert(model, type_of=lambda name: Type.Q5_1).write(tmp_path / "m.gguf")
    assert_matches(start(path, backend), logprobs_of(model))
    loaded = load(path)
    attention = block_named(loaded, "layers.1.self_attn")
    heads = (each._grouped for each in (attention._fold_keys, attention._unfold_values))
    linears = [block_named(loaded, "layers.1.mlp").experts.down[0], *(h.each[0] for h in heads)]
    assert {type(linear.weight) for linear in linears} == {IntegerWeight}


def test_gemma_4s_experts_stay_packed(tmp_path):
    model = save_writable(tmp_path, "gemma4-experts")
    path = convert(model, type_of=lambda name: Type.Q5_1).write(tmp_path / "m.gguf")
    assert isinstance(
        block_named(load(path), "layers.0", Experts).experts.down[0].weight, IntegerWeight
    )


@pytest.mark.parametrize("kind", [k for k in Type if k in blocks.PACKED], ids=lambda k: k.name)
def test_no_value_changes(kind):
    values = np.random.default_rng(0).standard_normal((40, 768), np.float32)
    stored = blocks_like(values, kind)
    weight = blocks.keep_packed(stored, kind)
    ours = mxfp4.widen(dequantize(weight))
    assert torch.equal(ours, torch.from_numpy(gguf.quants.dequantize(stored, kind)))
    # These hold an eighth sign for each seven, which spares the kernels its parity.
    most = 1.15 if kind in (Type.IQ2_XXS, Type.IQ2_XS, Type.IQ3_XXS) else 1.05
    assert weight.nbytes < most * stored.nbytes


@pytest.fixture(scope="module")
def k_quants(tmp_path_factory):
    folder = tmp_path_factory.mktemp("k-quants")
    model = save_model(folder, "llama", **WIDE, tie_word_embeddings=True)
    file = convert(model, "llama", q4_k_m, {"general.file_type": 15})
    return file.write(folder / "model.gguf"), model


def test_q4_k_m(k_quants, backend):
    path, model = k_quants
    engine = start(path, backend)
    assert engine.backend.precision == "Q4_K_M"
    assert_matches(engine, logprobs_of(model))


def test_q4_k_m_stays_packed(k_quants):
    model = load(k_quants[0])
    attention, mlp = (block_named(model, f"layers.0.{name}") for name in ("self_attn", "mlp"))
    linears = (model.plan.embedding.table, attention.qkv, mlp.down)
    assert [[part.bits for part in parts_of(each.weight)] for each in linears] == [[6], [4, 6], [6]]


def test_other_types_are_widened_with_a_warning(tmp_path):
    model = save_model(tmp_path, "llama", **WIDE)
    types = {"attn_q": Type.TQ2_0, "attn_k": Type.BF16, "ffn_up": Type.MXFP4, "attn_v": Type.F16}
    file = convert(model, "llama", lambda name: types.get(name.split(".")[-2]))
    with start(file.write(tmp_path / "model.gguf")) as engine:
        assert "MXFP4, TQ2_0 weights, 28% of all, are widened" in engine.warnings[0]
        assert_agrees(engine.generate(prompts()[:1], GREEDY)[0], logprobs_of(model))


def test_fused_tensors_are_cut_apart(tmp_path):
    model = save_model(tmp_path, "mixtral", **MIXTURE)
    file = convert(model, "llama")
    for layer in range(2):
        for fused, parts, axis in (
            ("attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
            ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
        ):
            apart = [file.tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
            file.tensors[f"blk.{layer}.{fused}.weight"] = np.concatenate(apart, axis)
    assert_right(file.write(tmp_path / "model.gguf"), model)


@pytest.mark.parametrize(("target_rows", "draft_rows"), [(VOCAB, 272), (272, VOCAB)])
def test_drafts_for_safetensors_with_another_padding(tmp_path, target_rows, draft_rows):
    target = save_model(tmp_path, "llama", vocab_size=target_rows, **EVEN)
    draft = save_model(tmp_path / "draft", "llama", vocab_size=draft_rows, **EVEN)
    with torch.no_grad():
        for own, theirs in zip(draft.parameters(), target.parameters(), strict=True):
            own[: len(theirs)] = theirs[: len(own)]
    file = convert(draft, "llama", lambda name: Type.Q8_0)
    padding = [f"[PAD{i}]" for i in range(VOCAB, draft_rows)]
    for key, more in (("tokens", padding), ("token_type", [5] * len(padding))):
        file.metadata[f"tokenizer.ggml.{key}"] = file.metadata[f"tokenizer.ggml.{key}"] + more
    path = file.write(tmp_path / "draft.gguf")
    with start(tmp_path, draft_model=str(path)) as engine:
        draft_always(engine)
        (result,) = engine.generate(prompts()[:1], GREEDY)
        assert_agrees(result, logprobs_of(target))
        assert engine.stats().accepted_tokens > 0

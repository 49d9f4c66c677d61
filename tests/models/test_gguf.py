"""GGUF's families and types, against transformers on the weights that the gguf package unpacks."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from headrace.engine.backends import mxfp4
from headrace.engine.backends.quantized import IntegerWeight, dequantize, parts_of
from headrace.engine.checkpoints.gguf import blocks
from headrace.engine.models.blocks.experts import Experts
from tests.architectures import CASES, GRANITE, LINEAR, LONGROPE, MIXTURE, QWEN_MIXTURE, save_case
from tests.engine.ledger import FixedCost
from tests.models.checks import (
    GEMMA,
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
from tests.models.gguf_files import blocks_like, convert, llama3_divisors
from tests.tiny import VOCAB

WIDE = {"hidden_size": 256, "intermediate_size": 256}
EVEN = {"intermediate_size": 96}  # in whole blocks of 32
GRANITE_SCALES = {
    ".embedding_scale": 3.0,
    ".attention.scale": 0.2,
    ".residual_scale": 0.4,
    ".logit_scale": 0.8,
}
GEMMA4 = {
    ".attention.key_length": 32,
    ".attention.key_length_swa": 16,
    ".attention.sliding_window": 11,
    ".attention.sliding_window_pattern": [True, False] * 2,
    ".final_logit_softcapping": 4.0,
}
# The architecture, transformers' model, and the metadata that is the family's own.
FAMILIES = {
    "llama-biases-odd-sizes": ("llama", *CASES["llama-biases-odd-sizes"], {}),
    "llama3": ("llama", *CASES["llama3-rope-tied"], {}),
    "mistral": ("llama", *CASES["mistral-window"], {".attention.sliding_window": 19}),
    "mixtral": ("llama", "mixtral", MIXTURE | EVEN, {}),
    "qwen2": ("qwen2", "qwen2", {}, {}),
    "qwen3-yarn": ("qwen3", *CASES["qwen3-yarn"], {}),
    "qwen3-moe": ("qwen3moe", "qwen3_moe", QWEN_MIXTURE | {"norm_topk_prob": True}, {}),
    "gemma3": (
        "gemma3",
        "gemma3_text",
        GEMMA | {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "rope_scaling": LINEAR},
        {".attention.sliding_window": 11},
    ),
    "phi3": ("phi3", *CASES["phi3-longrope"], {".rope.dimension_count": 12}),
    "granite": ("granite", *CASES["granite"], GRANITE_SCALES),
    "granite-moe": ("granitemoe", "granitemoe", GRANITE | MIXTURE | EVEN, GRANITE_SCALES),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 4}, {}),
    "gpt-oss": (
        "gpt-oss",
        *CASES["gpt-oss"],
        {".attention.sliding_window": 9, ".expert_feed_forward_length": 96},
    ),
}


def q4_k_m(name):
    return Type.Q6_K if any(part in name for part in ("attn_v", "down", "embd")) else Type.Q4_K


def small_blocks(model):
    """Q8_0, with MXFP4 for experts, wherever the rows are whole blocks."""
    config = model.config
    inner = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    if config.hidden_size % 32:
        return lambda name: None
    return lambda name: (
        None if "down" in name and inner % 32 else Type.MXFP4 if "exps" in name else Type.Q8_0
    )


def assert_right(path, model):
    with start(path, "reference") as engine:
        assert not [warning for warning in engine.warnings if "GGUF" in warning]
        assert_agrees(engine.generate(prompts()[:1], GREEDY)[0], logprobs_of(model))


@pytest.mark.parametrize("name", FAMILIES)
def test_family(tmp_path, name):
    architecture, model_type, settings, metadata = FAMILIES[name]
    model = save_model(tmp_path, model_type, **settings)
    file = convert(model, architecture, small_blocks(model), metadata)
    if name == "llama3":
        file.tensors["rope_freqs.weight"] = llama3_divisors(model)
    if name == "phi3":
        for kind in ("short", "long"):
            file.tensors[f"rope_factors_{kind}.weight"] = np.float32(LONGROPE[f"{kind}_factor"])
        file.metadata[".rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
    assert_right(file.write(tmp_path / "model.gguf"), model)


@pytest.mark.parametrize("variant", ["small", "experts"])
def test_gemma4(tmp_path, variant):
    own = {
        ".attention.shared_kv_layers": 2,
        ".embedding_length_per_layer_input": 32,
        ".feed_forward_length": [96, 96, 192, 192],
    }
    sizes = {"hidden_size_per_layer_input": 32}
    if variant == "experts":
        own, sizes = {".attention.head_count_kv": [2, 1]}, {"moe_intermediate_size": 32}
    model = save_case(tmp_path, f"gemma4-{variant}", **EVEN | sizes)
    file = convert(model, "gemma4", lambda name: Type.Q5_1, GEMMA4 | own)
    file.tensors["rope_freqs.weight"] = np.float32([1] * 4 + [1e30] * 12)
    path = file.write(tmp_path / "model.gguf")
    assert_right(path, model)
    if variant == "experts":
        experts = block_named(load(path), "layers.0", Experts).experts
        assert isinstance(experts.down[0].weight, IntegerWeight)


@pytest.mark.parametrize("kind", blocks.PACKED, ids=lambda kind: kind.name)
def test_no_value_changes(kind):
    values = np.random.default_rng(0).standard_normal((5, 768), np.float32)
    stored = blocks_like(values, kind)
    weight = blocks.keep_packed(stored, kind)
    ours = mxfp4.widen(dequantize(weight))
    assert torch.equal(ours, torch.from_numpy(gguf.quants.dequantize(stored, kind)))
    assert weight.nbytes < 1.05 * stored.nbytes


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
    types = {"attn_q": Type.Q2_K, "attn_k": Type.BF16, "ffn_up": Type.MXFP4, "attn_v": Type.F16}
    file = convert(model, "llama", lambda name: types.get(name.split(".")[-2]))
    with start(file.write(tmp_path / "model.gguf")) as engine:
        assert "MXFP4, Q2_K weights, 28% of all, are widened" in engine.warnings[0]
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
    with start(tmp_path, draft_model=str(path), cost=FixedCost(token=0)) as engine:
        engine.core.speculator.draft_share = 0.0  # so that guessing is free
        (result,) = engine.generate(prompts()[:1], GREEDY)
        assert_agrees(result, logprobs_of(target))
        assert engine.stats().accepted_tokens > 0

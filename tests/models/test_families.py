"""The tuned path against transformers, on tiny random models."""

from dataclasses import replace

import pytest
import torch
import transformers

from headrace.engine.backends.layers import Rope
from headrace.engine.frontend.engine import Engine
from headrace.engine.models.config import find_model_config
from headrace.engine.models.decoder import Decoder
from headrace.engine.models.families import FAMILIES
from tests.models.checks import (
    GEMMA,
    GREEDY,
    TOLERANCE,
    assert_agrees,
    assert_matches,
    edit_config,
    errors,
    load,
    logprobs_of,
    prompts,
    save_model,
    start,
)
from tests.tiny import SIZES, VOCAB, save_llama, save_tokenizer, sharpen

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "factor": 8.0}
LONGROPE = {
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.5, 2.0, 4.0, 8.0, 16.0, 32.0],
}
PHI_LONG = {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 128}
ODD = {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 3, "head_dim": 10}
MIXTURE = {"num_local_experts": 5, "num_experts_per_tok": 3}
QWEN_MIXTURE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.4}
GRANITE |= {"logits_scaling": 0.8, "rms_norm_eps": 0.05}
GPT_OSS = MIXTURE | {"head_dim": 16, "sliding_window": 9, "intermediate_size": 96}
SHARED = QWEN_MIXTURE | {"shared_expert_intermediate_size": 40}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}

CASES = {
    "llama": ("llama", {}),
    "llama3-rope-tied": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-biases-odd-sizes": (
        "llama",
        ODD | {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral-window": ("mistral", {"sliding_window": 19}),
    "qwen2-late-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 13, "max_window_layers": 1},
    ),
    "qwen3-yarn": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "gemma3": ("gemma3_text", GEMMA | {"sliding_window_pattern": 2, "rope_scaling": LINEAR}),
    "phi3-window": ("phi3", {"sliding_window": 21}),
    "phi3-longrope": ("phi3", PHI_LONG | {"rope_parameters": LONGROPE | {"type": "longrope"}}),
    "mixtral-window": ("mixtral", MIXTURE | {"sliding_window": 17}),
    "qwen3-moe-one-dense-layer": ("qwen3_moe", QWEN_MIXTURE | {"mlp_only_layers": [0]}),
    "qwen3-moe-renormalized": ("qwen3_moe", QWEN_MIXTURE | {"norm_topk_prob": True}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": ("granitemoe", GRANITE | MIXTURE | {"tie_word_embeddings": True}),
    "smollm3": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 15},
    ),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "qwen2-moe-window": ("qwen2_moe", SHARED | {"use_sliding_window": True, "sliding_window": 8}),
    "qwen3.5": ("qwen3_5_text", DELTA | {"attention_bias": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA | SHARED),
    "qwen3-next-one-dense-layer": ("qwen3_next", DELTA | SHARED | {"mlp_only_layers": [1]}),
}


@pytest.fixture(scope="module", params=CASES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model_type, settings = CASES[request.param]
    return folder, save_model(folder, model_type, **settings)


def reloaded(folder):
    auto = transformers.AutoModelForCausalLM
    return logprobs_of(auto.from_pretrained(folder, dtype=torch.float32))


def test_matches_transformers(family, backend):
    folder, model = family
    assert type(load(folder)) is Decoder
    assert_matches(start(folder, backend), logprobs_of(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_in_16_bits(tmp_path, backend, dtype):
    model = sharpen(transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**SIZES)))
    model.to(dtype).save_pretrained(tmp_path, max_shard_size="50KB")
    save_tokenizer(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(start(tmp_path, backend), reloaded(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "sizes", "written"),
    [
        ("llama", {}, {"rope_theta": 500.0, "rope_scaling": LLAMA3}),
        ("llama", {}, {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("llama", {}, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        ("qwen2", {}, {"rope_scaling": YARN | {"beta_fast": 8, "truncate": False}}),
        ("qwen2", {}, {"sliding_window": 5, "max_window_layers": 0, "use_sliding_window": False}),
        ("gemma3_text", GEMMA, {"sliding_window_pattern": 3, "rope_scaling": LINEAR}),
        ("gemma3_text", GEMMA, {"rope_local_base_freq": 50.0}),
        ("qwen3_next", DELTA | SHARED, {"full_attention_interval": 2, "rope_theta": 500.0}),
        ("phi3", PHI_LONG, PHI_LONG | {"rope_scaling": LONGROPE | {"type": "su"}}),
    ],
)
def test_configurations_as_older_versions_wrote_them(tmp_path, model_type, sizes, written):
    save_model(tmp_path, model_type, **sizes)
    edit_config(tmp_path, rope_parameters=..., layer_types=..., **written)
    with start(tmp_path) as engine:
        assert_agrees(engine.generate(prompts()[:1], GREEDY)[0], reloaded(tmp_path))


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - {"ouro"}))
def test_defaults_are_those_of_transformers(model_type):
    stated = transformers.AutoConfig.for_model(model_type).to_dict()
    bare, full = find_model_config({"model_type": model_type}), find_model_config(stated)

    def meaning(plan):
        sizes = {key: value for key, value in vars(plan).items() if key != "values"}
        ropes = [plan.rope_parameters(sliding=sliding) for sliding in (False, True)]
        windows = [plan.window(layer) for layer in range(plan.layers)]
        flags = [plan.values[key] for key in ("rms_norm_eps", "tie_word_embeddings")]
        flags += [(plan.has_experts(i), plan.family.rotates(plan.values, i)) for i in range(8)]
        flags += [plan.is_recurrent(layer) for layer in range(plan.layers)]
        flags += [plan.values[key] for key in plan.family.defaults if key.startswith("linear_")]
        flags += [plan.renormalizes, plan.embedding_scale]
        context = plan.context_length(None)
        return sizes, ropes, windows, flags, context, plan.activation, plan.attention_scale

    assert meaning(bare) == meaning(full)


def test_longrope_takes_its_long_factors_only_for_a_long_context(tmp_path):
    model_type, settings = CASES["phi3-longrope"]
    model = save_model(tmp_path, model_type, **settings | {"original_max_position_embeddings": 32})
    assert load(tmp_path).info.context_length == 32
    with start(tmp_path, max_model_len=256) as engine:
        assert_agrees(engine.generate(prompts()[:1], GREEDY)[0], logprobs_of(model))


def test_the_text_half_of_a_gemma3_with_vision(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    tower |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=SIZES | GEMMA, vision_config=tower, mm_tokens_per_image=4
    )
    model = sharpen(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    assert type(load(tmp_path)) is Decoder
    assert_matches(start(tmp_path), logprobs_of(model))


def test_a_stored_head_outweighs_the_tying_flag(tmp_path):
    model = save_llama(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_matches(start(tmp_path), logprobs_of(model))


def test_a_tied_head_is_held_once(tmp_path):
    save_llama(tmp_path, tie_word_embeddings=True)
    model = load(tmp_path)
    assert model.head is model.embedding
    assert model.head.outputs == VOCAB


def _nudge_theta(layer):
    frequencies = layer.attention.rope.frequencies**1.01
    return replace(layer, attention=replace(layer.attention, rope=Rope(frequencies)))


def _interleave_pairs(layer):
    """The other RoPE convention: dimension 2i turns with 2i + 1."""
    rotated = layer.qkv.weight[: 6 * 16]
    rotated.copy_(rotated.view(6, 8, 2, -1).transpose(1, 2).reshape(rotated.shape).clone())
    return layer


def _deal_heads_round_robin(layer):
    """Query head h reads KV head h % 2, where it should read h // 2."""
    order = torch.arange(64).view(4, 16)[[0, 2, 1, 3]].flatten()
    layer.qkv.weight[:64] = layer.qkv.weight[order]
    layer.attention_out.weight[:] = layer.attention_out.weight[:, order]
    return layer


def _forget_a_norm(layer):
    return replace(layer, mlp_norm=replace(layer.mlp_norm, weight=torch.ones(64)))


@pytest.mark.parametrize(
    "mistake", [_nudge_theta, _interleave_pairs, _deal_heads_round_robin, _forget_a_norm]
)
def test_the_tiny_models_are_sharp_enough_to_show_a_mistake(tmp_path, mistake):
    oracle, model = logprobs_of(save_llama(tmp_path)), load(tmp_path)
    model.layers = [mistake(layer) for layer in model.layers]
    with Engine(model, kv_cache_tokens=1024) as engine:
        outcomes = [errors(result, oracle) for result in engine.generate(prompts(), GREEDY)]
    assert max(distances.max() for distances, _ in outcomes) > 30 * TOLERANCE

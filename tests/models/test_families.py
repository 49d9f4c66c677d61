"""How checkpoints on the tuned path may be written, against transformers."""

from dataclasses import replace

import pytest
import torch
import transformers

from headrace.engine.backends.layers import Rope
from headrace.engine.frontend.engine import Engine
from headrace.engine.models.decoder import Decoder
from tests.architectures import CASES, DELTA, LINEAR, LLAMA3, LONGROPE, PHI_LONG, SHARED, YARN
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


def reloaded(folder):
    auto = transformers.AutoModelForCausalLM
    return logprobs_of(auto.from_pretrained(folder, dtype=torch.float32))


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
    plan = load(tmp_path).plan
    assert plan.head.linear is plan.embedding.table
    assert plan.head.linear.outputs == VOCAB


def _nudge_theta(block, mlp_norm):
    frequencies = block.attention.rope.frequencies**1.01
    block.attention = replace(block.attention, rope=Rope(frequencies))


def _interleave_pairs(block, mlp_norm):
    """The other RoPE convention: dimension 2i turns with 2i + 1."""
    rotated = block.qkv.weight[: 6 * 16]
    rotated.copy_(rotated.view(6, 8, 2, -1).transpose(1, 2).reshape(rotated.shape).clone())


def _deal_heads_round_robin(block, mlp_norm):
    """Query head h reads KV head h % 2, where it should read h // 2."""
    order = torch.arange(64).view(4, 16)[[0, 2, 1, 3]].flatten()
    block.qkv.weight[:64] = block.qkv.weight[order]
    block.output.weight[:] = block.output.weight[:, order]


def _forget_a_norm(block, mlp_norm):
    mlp_norm.norm.weight.fill_(1)


@pytest.mark.parametrize(
    "mistake", [_nudge_theta, _interleave_pairs, _deal_heads_round_robin, _forget_a_norm]
)
def test_the_tiny_models_are_sharp_enough_to_show_a_mistake(tmp_path, mistake):
    oracle, model = logprobs_of(save_llama(tmp_path)), load(tmp_path)
    for attention, mlp in model.plan.layers:
        mistake(attention.children[1], mlp.children[0])
    with Engine(model, kv_cache_tokens=1024) as engine:
        outcomes = [errors(result, oracle) for result in engine.generate(prompts(), GREEDY)]
    assert max(distances.max() for distances, _ in outcomes) > 30 * TOLERANCE

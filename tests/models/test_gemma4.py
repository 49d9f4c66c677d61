"""Gemma 4's variants against transformers."""

import pytest
import transformers

from headrace import Engine
from headrace.engine.models.gemma4 import Gemma4
from tests.engine.test_same_answer import answer, prompts
from tests.models.checks import assert_matches, edit_config, load, logprobs_of, start
from tests.tiny import SIZES, VOCAB, save_tokenizer, sharpen

COMMON = SIZES | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 11}
COMMON |= {"final_logit_softcapping": 4.0, "vocab_size_per_layer_input": VOCAB}
KINDS = ["sliding_attention", "full_attention"]
VARIANTS = {
    "small": {
        "num_hidden_layers": 4,
        "layer_types": KINDS * 2,
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "experts": {
        "layer_types": KINDS,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
}


def save_gemma4(folder, variant, *, wrapped=False, **changes):
    text = transformers.Gemma4TextConfig(**COMMON | VARIANTS[variant] | changes)
    if wrapped:
        config = transformers.Gemma4Config(text_config=text)
        model = sharpen(transformers.Gemma4ForConditionalGeneration(config))
    else:
        model = sharpen(transformers.Gemma4ForCausalLM(text))
    for name, weight in model.state_dict().items():
        if name.endswith("layer_scalar"):
            weight.fill_(0.7)
        elif name.endswith("scale"):
            weight += 1
        elif name.endswith("q_norm.weight"):  # scores have no other scale
            weight *= 0.3
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_transformers(tmp_path, variant, backend):
    oracle = logprobs_of(save_gemma4(tmp_path, variant, wrapped=variant == "small"))
    assert type(load(tmp_path)) is Gemma4
    assert_matches(start(tmp_path, backend), oracle)


def test_heads_of_512_as_published_configurations_state_them(tmp_path):
    model = save_gemma4(tmp_path, "experts", global_head_dim=512)
    edit_config(tmp_path, per_layer_config=..., global_head_dim=512, num_global_key_value_heads=1)
    assert_matches(start(tmp_path), logprobs_of(model))


def test_the_cache_takes_what_the_engine_counts(tmp_path):
    save_gemma4(tmp_path, "small")
    model = load(tmp_path)
    cache = model.allocate_cache(model.cache_shape, 1, 16)
    taken = sum(part.data.nbytes for part in cache.parts.values())
    assert taken == 16 * model.backend.token_bytes(model.cache_shape) == 16 * 2 * 2 * (16 + 32) * 4


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_same_answer_under_load(tmp_path, variant):
    save_gemma4(tmp_path, variant)
    crowd, usual = prompts(6), {"device": "cpu", "kv_cache_tokens": 4096}
    expected = answer(plain := Engine(str(tmp_path), **usual), crowd[-1:])
    assert answer(plain, crowd) == expected
    more = {"kv_cache_tokens": 288, "max_num_batched_tokens": 29, "draft_model": str(tmp_path)}
    assert answer(Engine(str(tmp_path), **usual | more), crowd) == expected

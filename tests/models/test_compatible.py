"""Decoders that run through transformers' own modules, and those that must not."""

import re

import pytest
import torch
import transformers

from headrace.engine.errors import StartupError
from headrace.engine.models.fallback import compatibility
from headrace.engine.models.fallback.compatible import CompatibleDecoder
from headrace.engine.params import SamplingParams
from tests.models.checks import (
    GEMMA,
    GREEDY,
    assert_matches,
    edit_config,
    errors,
    load,
    logprobs_of,
    prompts,
    save_model,
    start,
)

pytestmark = pytest.mark.usefixtures("without_blocks")

PLAIN = {"num_key_value_heads": ...}
CASES = {
    "gpt2": PLAIN | {"intermediate_size": ..., "scale_attn_by_inverse_layer_idx": True},
    "opt": PLAIN | {"ffn_dim": 96, "word_embed_proj_dim": 48},
    "gpt_neox": PLAIN,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "phi": {},  # its head has a bias
    "cohere": {},  # scales its logits, and rotates neighbouring dimensions
    "gemma3_text": GEMMA | {"final_logit_softcapping": 2.0},  # more than the one decoder does
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
UNTUNED_MIXTURE = {"num_experts": 4, "hidden_act": "relu"}
CONVOLUTION = {"layer_types": ["conv", "full_attention"]}


@pytest.fixture(scope="module", params=CASES)
def decoder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_model(folder, request.param, **CASES[request.param])


def test_matches_transformers(decoder, backend):
    folder, model = decoder
    assert_matches(start(folder, backend), logprobs_of(model))


def test_no_large_weight_stays_in_torch(decoder):
    model = load(decoder[0])
    assert isinstance(model, CompatibleDecoder)
    kept = [name for name, weight in model._model.named_parameters() if weight.ndim > 1]
    assert [n for n in kept if not any(w in n for w in ("wpe", "positions", ".gate."))] == []


def test_bfloat16_and_a_beam_search(tmp_path):
    model = save_model(tmp_path, "gpt2", **CASES["gpt2"])
    prompt = prompts()[1]
    with start(tmp_path, dtype="bfloat16") as engine:
        distances, _ = errors(engine.generate([prompt], GREEDY)[0], logprobs_of(model))
    assert 0 < distances.mean() < 0.04
    beams = SamplingParams(n=3, use_beam_search=True, max_tokens=6, ignore_eos=True)
    with start(tmp_path) as engine:
        (result,) = engine.generate([prompt], beams)
    stock = model.generate(
        torch.tensor([prompt]), num_beams=3, num_return_sequences=3, max_new_tokens=6
    )
    assert [output.token_ids for output in result.outputs] == stock[:, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("lfm2", CONVOLUTION, "conv layers"),
        ("llama4_text", {"attention_chunk_size": 8, "intermediate_size_mlp": 32}, "in chunks"),
        ("olmo", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("olmo", {"rope_parameters": LONGROPE}, "longrope RoPE"),
        ("qwen2_moe", UNTUNED_MIXTURE | {"use_sliding_window": True, "sliding_window": 8}, "mask"),
        ("gemma2", {"head_dim": 16}, "soft-caps"),
        ("bloom", PLAIN, "another attention"),
    ],
)
def test_what_would_be_wrong_takes_its_own_cache(tmp_path, model_type, settings, reason):
    save_model(tmp_path, model_type, **settings)
    assert re.search(f"its own modules and cache, because .*{reason}", load(tmp_path).info.path)


def test_the_trial_catches_state_that_the_configuration_does_not_declare(tmp_path, monkeypatch):
    save_model(tmp_path, "lfm2", layer_types=["full_attention", "conv"])
    monkeypatch.setattr(compatibility, "check_class", lambda *_: None)
    assert "disagreed with transformers" in load(tmp_path).info.path


def test_a_token_classifier_is_refused_although_its_body_is_a_llama(tmp_path):
    save_model(tmp_path, "llama", transformers.AutoModelForTokenClassification)
    with pytest.raises(StartupError, match="neither a text decoder nor an encoder"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"n_layer": 3}, r"no weight named transformer\.h\.2\."),
        ({"n_inner": 100}, r"c_fc\.bias has the shape \[256\], but config.json implies \[100\]"),
    ],
)
def test_no_weight_is_made_up(tmp_path, changes, cause):
    save_model(tmp_path, "gpt2", **CASES["gpt2"])
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)

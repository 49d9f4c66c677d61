"""Checkpoints as their makers publish them, which is not how transformers would save them today."""

import pytest
import torch

from headrace.engine.models.config import UnsupportedError
from headrace.engine.models.decoder import Decoder
from headrace.engine.models.registry import plan_model
from tests.architectures import CASES, DEEPSEEK, save_case
from tests.models.checks import (
    GREEDY,
    assert_agrees,
    edit_config,
    load,
    logprobs_of,
    prompts,
    refusal,
    start,
)
from tests.models.quantization.writers import WRITERS, block_fp8, edit_tensors, save_quantized

DEEPSEEK_SPELLING = {
    "rope_parameters": ...,
    "rope_interleave": ...,
    "head_dim": ...,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 512,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}
SPELLINGS = {
    "glm4-moe": {"rope_parameters": ..., "rope_scaling": None, "partial_rotary_factor": 0.5},
    "glm4-flash-whole-queries": {"mlp_layer_types": ..., "first_k_dense_replace": 1},
    "nemotron-h": {
        "layers_block_type": ...,
        "hybrid_override_pattern": "M*E-",
        "num_hidden_layers": 4,
        "time_step_limit": [0.0, float("inf")],
    },
    "nemotron-h-latent-experts": {"layers_block_type": ["mamba", "moe", "attention"]},
    "granite4-experts": {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
    "lfm2": {
        "layer_types": ...,
        "full_attn_idxs": [1],
        "intermediate_size": ...,
        "block_ff_dim": 112,
        "rope_parameters": ...,
        "rope_theta": 1e6,
    },
}


def assert_tuned_and_right(folder, model):
    assert type(load(folder)) is Decoder
    with start(folder) as engine:
        assert_agrees(engine.generate(prompts()[:1], GREEDY)[0], logprobs_of(model))


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_earlier_spelling(tmp_path, name):
    model = save_case(tmp_path, name)
    edit_config(tmp_path, **SPELLINGS[name])
    assert_tuned_and_right(tmp_path, model)


def test_deepseek_in_block_fp8_with_its_draft_layer(tmp_path):
    """The 576 rows of `kv_a_proj_with_mqa` end in half a block."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    sizes |= {
        "v_head_dim": 128,
        "q_lora_rank": 256,
        "hidden_size": 256,
        "moe_intermediate_size": 128,
    }
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "attention_bias": False}
    writer, plain = block_fp8((128, 128)), {"mlp.gate": None}
    model = save_quantized(tmp_path, writer, "deepseek_v3", plain, **DEEPSEEK | sizes)

    def add_draft_layer(tensors):
        last = {name: t for name, t in tensors.items() if ".layers.1." in name}
        tensors |= {name.replace(".1.", ".2.", 1): t.clone() for name, t in last.items()}
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(256, 512)

    edit_tensors(tmp_path, add_draft_layer)
    edit_config(tmp_path, **DEEPSEEK_SPELLING)
    assert_tuned_and_right(tmp_path, model)


def test_an_ordinary_layer_is_not_taken_for_a_draft_layer(tmp_path):
    save_case(tmp_path, "deepseek-v3", num_hidden_layers=3)
    edit_config(tmp_path, num_hidden_layers=2)
    assert "more layers than the 2 in config.json" in refusal(tmp_path)


def test_devstral_in_static_fp8_beside_its_vision_tower(tmp_path):
    writer, settings = WRITERS["fp8-tensor-inv"], CASES["ministral3"][1]
    model = save_quantized(tmp_path, writer, "ministral3", **settings)

    def wrap(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        tensors["vision_tower.ln_pre.weight"] = torch.ones(8)

    edit_tensors(tmp_path, wrap)
    text = model.config.to_dict()
    edit_config(
        tmp_path,
        **dict.fromkeys(text, ...)
        | {
            "model_type": "mistral3",
            "architectures": ["Mistral3ForConditionalGeneration"],
            "text_config": text,
            "tie_word_embeddings": False,
            "quantization_config": writer.config | {"weight_block_size": None},
        },
    )
    assert_tuned_and_right(tmp_path, model)


@pytest.mark.parametrize(
    "stated", [{"scoring_func": "softmax"}, {"topk_method": "greedy"}, {"moe_layer_freq": 2}]
)
def test_a_setting_that_transformers_would_ignore_is_refused(tmp_path, stated):
    save_case(tmp_path, "deepseek-v3", **stated)
    assert f"{next(iter(stated))} must be" in refusal(tmp_path)


@pytest.mark.parametrize("model_type", ["lfm2", "granitemoehybrid"])
def test_another_type_of_layer_is_not_taken_for_one_of_ours(model_type):
    stated = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
    with pytest.raises(UnsupportedError, match="a layer of the type sliding_attention"):
        plan_model({"model_type": model_type} | stated)

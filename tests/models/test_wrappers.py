"""The text model inside a vision wrapper, on the tuned path."""

import json

import pytest
import transformers

from headrace.engine.models.decoder import Decoder
from tests.architectures import DELTA, QWEN_MIXTURE, SHARED
from tests.models.checks import assert_matches, edit_config, load, logprobs_of, start
from tests.models.test_experts import edit_weights
from tests.tiny import SIZES, save_tokenizer, sharpen

PIXTRAL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "head_dim": 16}
PIXTRAL |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 1, "patch_size": 4}
LATER_TOWER = QWEN_TOWER | {"intermediate_size": 16, "out_hidden_size": 64}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}}

WRAPPERS = {
    "mistral3": ({"sliding_window": None}, PIXTRAL),
    "qwen2_vl": (MROPE, QWEN_TOWER | {"embed_dim": 16}),
    "qwen2_5_vl": (MROPE, LATER_TOWER),
    "qwen3_vl": (MROPE | {"head_dim": 16}, LATER_TOWER),
    "qwen3_vl_moe": (MROPE | QWEN_MIXTURE, LATER_TOWER),
    "qwen3_5": (DELTA, LATER_TOWER),
    "qwen3_5_moe": (DELTA | SHARED, LATER_TOWER),
}


def save_wrapper(folder, model_type):
    text, tower = WRAPPERS[model_type]
    config = transformers.AutoConfig.for_model(
        model_type, text_config=json.loads(json.dumps(SIZES | text)), vision_config=dict(tower)
    )
    model = sharpen(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_matches_transformers(tmp_path, model_type):
    oracle, model = logprobs_of(save_wrapper(tmp_path, model_type)), load(tmp_path)
    assert type(model) is Decoder
    assert model.info.vision is None  # this vocabulary has no token for an image
    assert_matches(start(tmp_path), oracle)


def test_qwen2_vl_with_its_text_settings_at_the_top(tmp_path):
    model = save_wrapper(tmp_path, "qwen2_5_vl")
    rope = {"type": "mrope", "mrope_section": [4, 2, 2]}
    edit_config(tmp_path, text_config=..., rope_scaling=rope, **SIZES)
    assert_matches(start(tmp_path), logprobs_of(model))


def test_qwen3_vl_with_its_experts_inputs_first(tmp_path):
    def transpose(tensors):
        for name, weight in model.named_parameters():
            if ".experts." in name:
                assert name in tensors
                tensors[name] = weight.detach().mT.contiguous()

    model = save_wrapper(tmp_path, "qwen3_vl_moe")
    edit_weights(tmp_path, transpose)
    assert_matches(start(tmp_path), logprobs_of(model))

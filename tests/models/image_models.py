"""Tiny random models that take images of any shape, with transformers as their oracle."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from headrace.engine.frontend.images import Picture, build_prompt
from tests.architectures import CASES, DELTA, GEMMA4, GEMMA4_SMALL, KINDS, touch_up
from tests.models.checks import EAGER, GREEDY, TOLERANCE, errors
from tests.models.pictures import TEMPLATE, file_of
from tests.tiny import SIZES, VOCAB, save_tokenizer, sharpen

TOKENS = ["<|image_pad|>", "<|image>", "<|image|>", "<image|>"]
QWEN_ID, BEFORE, GEMMA_ID, AFTER = range(VOCAB, VOCAB + 4)
# The oracle would take a generated image token for part of an image.
PLAIN = replace(GREEDY, logit_bias=dict.fromkeys(range(VOCAB, VOCAB + len(TOKENS)), -100.0))

_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_QWEN_ROPE = {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}}
_QWEN4_ROPE = _QWEN_ROPE | {"partial_rotary_factor": 0.5}
_QWEN_TOWER = {"depth": 3, "hidden_size": 48, "num_heads": 2, "intermediate_size": 40}
_QWEN_TOWER |= {"patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 25}
_GEMMA_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 24}
_GEMMA_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 1, "patch_size": 4}
_GEMMA_TOWER |= {"position_embedding_size": 256}
_UNIFIED = {"patch_size": 4, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 80}
_TWO_WAY = GEMMA4 | {"layer_types": KINDS, "use_bidirectional_attention": "vision"}
_TWO_WAY |= {"hidden_size_per_layer_input": 0}

FAMILIES = {
    "qwen3_5": ("qwen3_5", DELTA | _QWEN_ROPE, _QWEN_TOWER),
    "qwen4": ("qwen4", CASES["qwen4"][1] | _QWEN4_ROPE, _QWEN_TOWER),
    "qwen4-exp": ("qwen4_exp", CASES["qwen4-exp"][1] | _QWEN4_ROPE, _QWEN_TOWER),
    "qwen4-moe": ("qwen4_moe", CASES["qwen4-moe-two-tables"][1] | _QWEN4_ROPE, _QWEN_TOWER),
    "gemma4-small": (
        "gemma4",
        GEMMA4_SMALL | {"vocab_size_per_layer_input": VOCAB + 4},
        _GEMMA_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4": ("gemma4", _TWO_WAY, _GEMMA_TOWER | {"standardize": True}),
    "gemma4-unified": ("gemma4_unified", _TWO_WAY, _UNIFIED),
}


class Saved(NamedTuple):
    folder: Any
    model: Any  # transformers' own, in float32
    processor: Any

    @property
    def is_qwen(self):
        return isinstance(self.processor, Qwen2VLImageProcessorPil)


def save_family(folder, name, text_changes=()):
    model_type, text, tower = copy.deepcopy(FAMILIES[name])
    if is_qwen := model_type.startswith("qwen"):
        ids, size = {"image_token_id": QWEN_ID}, {"shortest_edge": 256, "longest_edge": 64 * 80}
        processor = Qwen2VLImageProcessorPil(
            patch_size=4, size=size, image_mean=[0.4, 0.5, 0.6], image_std=[0.5, 0.4, 0.3]
        )
    else:
        ids = {"boi_token_id": BEFORE, "image_token_id": GEMMA_ID, "eoi_token_id": AFTER}
        processor = Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    text = SIZES | text | copy.deepcopy(dict(text_changes)) | {"vocab_size": VOCAB + len(TOKENS)}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=tower, **ids
    )
    model = sharpen(transformers.AutoModelForImageTextToText.from_config(config, **EAGER))
    with torch.no_grad():
        touch_up(model)
        for key, values in model.state_dict().items():
            if key.endswith(("_min", "_max")):
                values.uniform_(1.5, 2.5).mul_(-1 if key.endswith("_min") else 1)
            elif key.endswith(("std_bias", "std_scale")):
                values.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    save_tokenizer(folder, TEMPLATE.replace("<image>", TOKENS[0 if is_qwen else 2]), TOKENS)
    return Saved(folder, model, processor)


def prompt_with(engine, text, images, **detail):
    """`text` has a @ for each image."""
    token = TOKENS[engine.info.vision.image_token_id - VOCAB]
    ids = engine.tokenizer.encode(text.replace("@", token))
    pictures = [Picture(file_of(image), **detail) for image in images]
    return build_prompt(engine.info, ids, pictures, 1024, 10**6)


def oracle_for(saved, images):
    """It has seen what transformers' own processor makes of the images."""
    model, inputs = saved.model, dict(saved.processor(images=images, return_tensors="pt"))
    inputs.pop("num_soft_tokens_per_image", None)
    if is_unified := model.config.model_type == "gemma4_unified":
        inputs = _joined_patches(**inputs)

    def oracle(ids, prompt_length):
        ids = torch.tensor([ids])
        kinds = (ids == model.config.image_token_id).int()
        assert not kinds[0, prompt_length:].any()
        masks = None
        # Its `forward` alone would let full layers look ahead, which Google's do not.
        if is_unified:
            shape = torch.empty(*ids.shape, 1)
            masks = model.create_masks_for_generate(model.config, shape, None, None, None, kinds)
        logits = model(ids, mm_token_type_ids=kinds, attention_mask=masks, **inputs).logits
        return logits[0].log_softmax(-1)

    return oracle


def assert_close(result, oracle):
    assert errors(result, oracle)[0].max() < TOLERANCE


def _joined_patches(pixel_values, image_position_ids):
    """Unified's processor needs torchvision. It is Gemma 4's, with 3 x 3 patches joined."""
    values, places = (
        torch.zeros(len(pixel_values), 70, 432),
        torch.full((len(pixel_values), 70, 2), -1),
    )
    for index, (patches, own) in enumerate(zip(pixel_values, image_position_ids, strict=True)):
        columns, rows = ((own.max(0).values + 1) // 3).tolist()
        grid = patches[: 9 * rows * columns].view(rows, 3, columns, 3, 4, 4, 3)
        values[index, : rows * columns] = grid.permute(0, 2, 1, 4, 3, 5, 6).reshape(-1, 432)
        at = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        places[index, : rows * columns] = at.flip(1)
    return {"pixel_values": values, "image_position_ids": places}

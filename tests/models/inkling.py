"""A tiny Inkling-2-Mini laid out as the published one is."""

import re

import torch
import transformers

from tests.architectures import INKLING, touch_up
from tests.models.checks import EAGER, edit_config
from tests.models.quantization.writers import FP8, edit_tensors
from tests.tiny import SIZES, VOCAB, save_tokenizer, sharpen

PADDED_VOCAB = VOCAB + 29
_TEXT = SIZES | INKLING | {"vocab_size": PADDED_VOCAB}
_TEXT |= dict.fromkeys(["intermediate_size", "moe_intermediate_size"], 32)
_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"intermediate_size": 16, "text_hidden_size": SIZES["hidden_size"]}
_LOOP = {"core_start": 2, "core_end": 6, "num_passes": 3, "gate_rank": 6, "is_varloop": False}
_FIRST_IN_MXFP8 = 5


def save_published(folder, *, quantized=True):
    """Returns transformers' float32 model, which has read the files as they are."""
    config = transformers.AutoConfig.for_model(
        "inkling2_loop", text_config=dict(_TEXT), vision_config=dict(_TOWER)
    )
    auto = transformers.AutoModelForImageTextToText
    touch_up(model := sharpen(auto.from_config(config, **EAGER)))
    model.save_pretrained(folder)
    save_tokenizer(folder)
    text = {k: v for k, v in config.text_config.to_dict().items() if not k.startswith("loop_")}
    local = [i for i, kind in enumerate(text.pop("layer_types")) if kind == "hybrid_sliding"]
    text |= {"loop_config": _LOOP, "local_layer_ids": local}
    edit_config(folder, text_config=text)
    edit_tensors(folder, _fill_the_padding)
    if quantized:
        edit_tensors(folder, _quantize_experts)
    model = auto.from_pretrained(folder, config=config, dtype=torch.float32, **EAGER)
    if quantized:
        edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    return model


def _fill_the_padding(tensors):
    """With rows that would win, if they were taken for tokens."""
    padding = tensors["model.llm.unembed.weight"][VOCAB:]
    padding.copy_(torch.randn(padding.shape))


def _quantize_experts(tensors):
    for name in list(tensors):
        if found := re.search(r"layers\.(\d+)\.mlp\.experts\.", name):
            make = _mxfp8 if int(found[1]) >= _FIRST_IN_MXFP8 else _nvfp4
            tensors |= {name + part: own for part, own in make(*tensors[name].shape).items()}


def _nvfp4(experts, outputs, inputs):
    return {
        "": torch.randint(256, (experts, outputs, inputs // 2), dtype=torch.uint8),
        "_scale": (torch.rand(experts, outputs, inputs // 16) * 300 + 100).to(FP8),
        "_amax": torch.rand(experts) + 0.5,
        "_outer_scale_denominator": torch.tensor([448.0 * 6]),
    }


def _mxfp8(experts, outputs, inputs):
    return {
        "": (torch.randn(experts, outputs, inputs) * 64).to(FP8),
        "_scale": torch.randint(117, 120, (experts, outputs, inputs // 32), dtype=torch.uint8),
    }

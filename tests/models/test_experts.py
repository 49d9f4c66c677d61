"""Mixtures of experts as checkpoints store them."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from headrace.engine.checkpoints import checkpoint, open_files
from headrace.engine.errors import StartupError
from tests.architectures import CASES, GPT_OSS, MIXTURE
from tests.models.checks import (
    assert_matches,
    block_named,
    edit_config,
    load,
    logprobs_of,
    save_model,
    start,
)


def edit_weights(folder, edit):
    tensors = load_file(path := folder / "model.safetensors")
    edit(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)


def save_in_mxfp4(folder):
    """Returns the model with its experts as transformers itself unpacks them."""
    model, generator = save_model(folder, "gpt_oss", **GPT_OSS), torch.Generator().manual_seed(0)
    kind = {"dtype": torch.uint8, "generator": generator}

    def pack(tensors):
        for name, weight in model.named_parameters():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                experts, inputs, outputs = tensors.pop(name).shape
                shape = (experts, outputs, inputs // 32)
                blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **kind)
                scales = tensors[f"{name}_scales"] = torch.randint(120, 125, shape, **kind)
                weight.data = convert_moe_packed_tensors(blocks, scales).float()

    edit_weights(folder, pack)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return model


def test_gpt_oss_in_mxfp4(tmp_path, backend):
    oracle = logprobs_of(save_in_mxfp4(tmp_path))
    assert_matches(start(tmp_path, backend), oracle)


def test_mxfp4_stays_packed(tmp_path):
    save_in_mxfp4(tmp_path)
    down = block_named(load(tmp_path), "layers.0.mlp").experts.down[0]
    assert down.weight.nbytes == down.inputs * down.outputs * 17 // 32


def test_mxfp4_is_refused_where_it_cannot_be_read(tmp_path):
    save_in_mxfp4(tmp_path)
    edit_config(tmp_path, swiglu_limit=5.0)
    with pytest.raises(StartupError, match="mxfp4"):
        load(tmp_path)


@pytest.mark.parametrize("case", ["mixtral-window", "qwen3-moe-renormalized", "granite-moe"])
def test_experts_stacked_as_transformers_holds_them(tmp_path, case):
    model_type, settings = CASES[case]
    model = save_model(tmp_path, model_type, **settings)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert_matches(start(tmp_path), logprobs_of(model))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_experts_per_tok": 6}, "more than the 5 experts"),
        ({"num_local_experts": 4}, r"gate.weight has the shape \[5, 64\]"),
        ({"num_local_experts": None}, "num_local_experts must be a whole number"),
    ],
)
def test_a_configuration_that_does_not_fit_its_experts(tmp_path, change, cause):
    save_model(tmp_path, "mixtral", **MIXTURE)
    edit_config(tmp_path, **change)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)


def test_a_file_is_not_opened_anew_for_each_expert(tmp_path, monkeypatch):
    """Each opening parses the whole header, so loading would take the square of the count."""
    save_model(tmp_path, "mixtral", num_local_experts=40, num_hidden_layers=1)
    opened = []
    for module in (checkpoint, open_files):
        monkeypatch.setattr(module, "safe_open", lambda *a: opened.append(a) or safe_open(*a))
    load(tmp_path)
    assert len(opened) < 20

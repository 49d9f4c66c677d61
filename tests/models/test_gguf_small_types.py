"""Models in GGUF's types of 2 to 4 bits, and those whose tensors have scales of their own."""

from dataclasses import replace
from itertools import cycle

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from headrace.engine.checkpoints.gguf.tensor_types import NewerType
from tests.architectures import MIXTURE
from tests.backends.quantized_cases import SMALL
from tests.engine.test_same_answer import answer
from tests.engine.test_same_answer import prompts as crowd_of
from tests.models.checks import (
    GREEDY,
    assert_agrees,
    logprobs_of,
    prompts,
    refusal,
    save_model,
    start,
)
from tests.models.gguf_files import convert
from tests.models.test_gguf import WIDE, assert_right, save_writable

FP8 = torch.float8_e4m3fn


def save_mixed(folder):
    """Every type in one file, as its table, its head, its attention or its experts."""
    kinds = cycle(SMALL[2:] + SMALL[:2])
    model = save_model(folder, "mixtral", **MIXTURE | WIDE)
    file = convert(model, "llama", lambda name: Type[next(kinds)])
    return file.write(folder / "model.gguf"), model


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return save_mixed(tmp_path_factory.mktemp("small-types"))


def test_any_mix_stays_packed(mixed, backend):
    path, model = mixed
    small = {"max_model_len": 16, "max_num_seqs": 2, "max_num_batched_tokens": 8}  # few graphs
    with start(path, backend, **small) as engine:
        assert not [warning for warning in engine.warnings if "widened" in warning]
        for result in engine.generate(prompts()[1:3], replace(GREEDY, max_tokens=3)):
            assert_agrees(result, logprobs_of(model))


def test_the_same_answer_in_a_crowd(mixed):
    answers = []
    for batch, chunk in ((crowd_of(5)[-1:], 128), (crowd_of(5), 19)):
        with start(mixed[0], dtype="auto", max_num_batched_tokens=chunk) as engine:
            answers.append(answer(engine, batch))
    assert answers[0] == answers[1]


def with_scale(file, module, kind):
    """Stores it smaller, with the scales that restore it: one, or one for each expert."""
    blocks, stored = file.tensors[f"{module}.weight"]
    scales = 2.0 ** -np.arange(1, 1 + (len(blocks) if blocks.ndim == 3 else 1), dtype=np.float32)
    factors = scales.reshape(-1, *[1] * (blocks.ndim - 1))
    values = gguf.quants.dequantize(blocks, stored) / factors
    if kind == Type.NVFP4:
        blocks = blocks.reshape(*blocks.shape[:-1], -1, 36).copy()
        levels = torch.from_numpy(blocks[..., :4]).view(FP8)
        levels.copy_(levels.float() / torch.from_numpy(factors[..., None]))
        values = blocks.reshape(*values.shape[:-1], -1)
    file.tensors[f"{module}.weight"] = (values, kind)
    file.tensors[f"{module}.scale"] = scales
    file.tensors[f"{module}.input_scale"] = scales * 3


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("nvfp4"), "mixtral", **MIXTURE | WIDE)
    output = model.model.layers[1].self_attn.o_proj.weight.data
    codes = (output * 64).to(FP8)
    output.copy_(codes.float() / 64)
    file = convert(model, "llama", lambda name: None if "1.attn_output" in name else Type.NVFP4)
    for module in ("output", "blk.0.attn_k", "blk.0.ffn_up_exps", "blk.1.ffn_down_exps"):
        with_scale(file, module, Type.NVFP4)
    with_scale(file, "blk.1.attn_v", Type.F32)
    # As int8, or the writer asks the package for the size of this type's blocks.
    file.tensors["blk.1.attn_output.weight"] = (codes.view(torch.int8).numpy(), NewerType.F8_E4M3)
    file.tensors["blk.1.attn_output.scale"] = np.float32([1 / 64])
    file.tensors["blk.1.attn_k.k_scale"] = np.float32([0.1])
    return file, model


def test_a_tensors_scale_multiplies_it(scaled, tmp_path):
    file, model = scaled
    assert_right(file.write(tmp_path / "model.gguf"), model)


@pytest.mark.parametrize(
    ("scales", "complaint"),
    [
        (np.float32([1, 2]), "has output.scale as F32 [2], and not as F32 [1]"),
        (np.float16([1]), "has output.scale as F16 [1]"),
        (np.float32([np.nan]), "output.scale that is not a finite number"),
    ],
)
def test_a_scale_that_cannot_be(scaled, tmp_path, scales, complaint):
    file = scaled[0].changed(tensors={"output.scale": scales})
    assert complaint in refusal(file.write(tmp_path / "model.gguf"))


def test_gemma_4s_scales_for_its_experts_count_once(tmp_path):
    """Its router's scales have the name that the scales of NVFP4 experts would have."""
    model = save_writable(tmp_path, "gemma4-experts", moe_intermediate_size=64)
    file = convert(model, type_of=lambda name: "exps" in name and Type.NVFP4)
    assert_right(file.write(tmp_path / "model.gguf"), model)

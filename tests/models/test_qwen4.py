"""What Qwen4 has beyond its rows in the table of architectures."""

import sys
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.models.footprint import Footprint
from headrace.engine.models.loader import open_checkpoint
from headrace.engine.models.ngram_hash import NgramHash
from headrace.engine.models.registry import plan_model
from headrace.engine.options import EngineOptions
from tests.architectures import save_case
from tests.models.checks import (
    GREEDY,
    assert_agrees,
    edit_config,
    logprobs_of,
    random_ids,
    refusal,
    start,
)
from tests.models.gguf_files import convert
from tests.tiny import EOS

TABLE = "model.layers.2.ple.ple_embedding.ngram_embedding"


def assert_one_agrees(folder, model, prompt=None, backend="cpu"):
    with start(folder, backend) as engine:
        (result,) = engine.generate([prompt or random_ids(40)], GREEDY)
    assert_agrees(result, logprobs_of(model))


def edit_weights(folder, edit):
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors")


def test_the_prompts_of_these_tests_make_attention_sparse(tmp_path):
    ids = random_ids(40)
    sparse = logprobs_of(save_case(tmp_path, "qwen4-exp"))(ids, 0)
    dense = logprobs_of(save_case(tmp_path, "qwen4-exp", indexer_budget=64))(ids, 0)
    distances = (sparse - dense).abs().amax(dim=1)
    assert distances[:11].max() < 1e-4 and distances[11:].min() > 1e-2


def test_a_tie_goes_to_the_earlier_group(tmp_path, monkeypatch):
    """With one head, half the scores are zero."""
    model = save_case(tmp_path, "qwen4", indexer_n_heads=1, indexer_budget=24)
    module = sys.modules[type(model).__module__]
    stable = partial(module.select_topk_indices, deterministic=True)
    monkeypatch.setattr(module, "select_topk_indices", stable)
    assert_one_agrees(tmp_path, model, random_ids(60))


def test_ngrams_start_afresh_after_the_first_end_of_text(tmp_path):
    model = save_case(tmp_path, "qwen4-moe-two-tables", eos_token_id=[EOS, 9])
    in_first_chunk = [EOS, 5, 6, 7, 8, EOS, EOS, 9, *random_ids(14), EOS]
    prompt = [*in_first_chunk, 4, 5, 9, 6, 7]
    assert_one_agrees(tmp_path, model, prompt)


def test_the_published_hash_is_exact():
    from transformers.models.qwen4_exp.modeling_qwen4_exp import _build_layer_multipliers

    own = NgramHash.seeded(1234, 1, 3, 16, 20_000_000, 248320)
    first, second, third = _build_layer_multipliers(248320, 3, 1, 1234).tolist()
    pair = 248319 * first ^ 248001 * second
    hashes = [pair] * 8 + [pair ^ 199999 * third] * 8
    expected = [h % n + at for h, n, at in zip(hashes, own.sizes, own.offsets, strict=True)]
    assert own.rows(np.array([[248319, 248001, 199999]])).tolist() == [expected]


def test_stored_constants_outweigh_the_seed_which_stands_in_for_them(tmp_path):
    model = save_case(tmp_path, "qwen4-exp", seed=7)
    edit_config(tmp_path, seed=...)
    assert_one_agrees(tmp_path, model)
    edit_config(tmp_path, seed=7)
    edit_weights(tmp_path, lambda w: w.pop(TABLE.replace("ngram_embedding", "layer_multipliers")))
    assert_one_agrees(tmp_path, model)


def test_a_table_in_fp8(tmp_path):
    model = save_case(tmp_path, "qwen4-exp")
    table = model.get_submodule(TABLE).weight
    table.data = (table.data * 64).to(torch.float8_e4m3fn).float() / 64

    def narrow(weights):
        for name in [name for name in weights if name.startswith(TABLE)]:
            weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[f"{TABLE}.weight_scale"] = torch.tensor([1 / 64])

    edit_weights(tmp_path, narrow)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    assert_one_agrees(tmp_path, model)


def test_the_table_is_not_counted_as_memory(tmp_path):
    def sizes(path):
        checkpoint = open_checkpoint(EngineOptions(model=str(path)))
        held = Footprint.of(plan_model(checkpoint.config).plan, 2).parameters
        return held, sum(checkpoint.loaded_bytes(1, lambda name: False).values())

    model = save_case(tmp_path, "qwen4-exp")
    others = sum(p.numel() for name, p in model.named_parameters() if not name.startswith(TABLE))
    assert sizes(convert(model).write(tmp_path / "m.gguf")) == (others, others)
    assert sizes(tmp_path) == (others, others + 3 + 4 + 4)  # and the hash's constants


def test_a_table_larger_than_any_memory_is_read_from_its_file(tmp_path):
    rows, size = 2**30, 2**30 * 160 * 2  # 320 GiB, nearly all a hole
    header = f'{{"t.weight":{{"dtype":"BF16","shape":[{rows},160],"data_offsets":[0,{size}]}}}}'
    last = torch.arange(160).bfloat16()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.seek(size - 320, 1)
        file.write(last.view(torch.uint8).numpy().tobytes())
    (tmp_path / "config.json").write_text('{"model_type": "qwen4_exp"}')
    table = Checkpoint(EngineOptions(model=str(tmp_path))).mapped_table("t", rows, 160)
    assert table.read(np.array([rows - 1, 5])).tolist() == [last.tolist(), [0] * 160]


def test_refusals(tmp_path):
    save_case(tmp_path, "qwen4-exp")
    assert "multiple of 4" in refusal(tmp_path, backend="reference", block_size=6)
    edit_config(tmp_path, ple_conv_kernel_size=9)
    assert "an n-gram table needs the tuned path" in refusal(tmp_path)
    edit_config(tmp_path, ple_conv_kernel_size=4)
    edit_weights(tmp_path, lambda weights: weights.pop(f"{TABLE}.shard_3.weight"))
    assert "is not the table [256, 6]" in refusal(tmp_path)

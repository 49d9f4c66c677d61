"""Sharded models against transformers, and against themselves under load."""

import dataclasses

import pytest
import torch

from headrace import Engine, SamplingParams
from tests.app.live import wait_until
from tests.architectures import CASES, DELTA, save_case, save_uneven
from tests.drafters.cases import DRAFTERS
from tests.drafters.checks import assert_drafts_match, draft_always
from tests.engine.test_same_answer import PARAMS, answer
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
from tests.models.ouro import Ouro, save_ouro
from tests.models.pictures import file_of, noise, save_idefics
from tests.models.test_experts import save_in_mxfp4
from tests.models.test_vision import TEXT, WHOLE, prompt_of, stock
from tests.tiers.moving import assert_blocks_can_move
from tests.tiny import save_llama

SHORT = dataclasses.replace(GREEDY, max_tokens=3)
BRIEF = dataclasses.replace(PARAMS, max_tokens=8)


def assert_ranks_match(folder, oracle, size, backend="cpu", **options):
    options = {"tensor_parallel_size": size, "max_num_batched_tokens": 64} | options
    with start(folder, backend, **options) as engine:
        for result in engine.generate(prompts(), SHORT):
            assert_agrees(result, oracle)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_architecture(followers, tmp_path, case):
    model = save_uneven(tmp_path, case)
    assert_ranks_match(tmp_path, logprobs_of(model), 3 if "odd" in case else 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "size", "backend"),
    [
        ("llama3-rope-tied", 4, "reference"),
        ("phi3-window", 4, "cpu"),
        ("gemma4-small", 4, "cpu"),
        ("qwen3-moe-one-dense-layer", 4, "cpu"),
        ("qwen3.5-moe", 2, "reference"),
    ],
)
def test_more_ranks_and_the_reference_backend(followers, tmp_path, case, size, backend):
    assert_ranks_match(tmp_path, logprobs_of(save_case(tmp_path, case)), size, backend)


@pytest.mark.slow
def test_experts_in_mxfp4(followers, tmp_path):
    assert_ranks_match(tmp_path, logprobs_of(save_in_mxfp4(tmp_path)), 2)
    assert refusal(tmp_path, tensor_parallel_size=4).endswith("96 in its MLPs: use 1 or 2")


@pytest.mark.slow
def test_a_looped_model_whose_tokens_leave_early(followers, tmp_path):
    assert_ranks_match(tmp_path, Ouro(save_ouro(tmp_path), 0.7), 2, early_exit_threshold=0.7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"), [(2, {"quantization": "int8"}), (4, {})], ids=["2-int8", "4-bf16"]
)
def test_the_same_answer_under_any_load(followers, monkeypatch, tiny_llama, size, options):
    # Steps with a prompt then take one way to sum, and decodes the other.
    monkeypatch.setattr("headrace.engine.backends.parallel.group.SCATTER_BYTES", 4096)

    def engine(**more):
        usual = {"device": "cpu", "kv_cache_tokens": 4096, "tensor_parallel_size": size}
        return Engine(tiny_llama, **usual | options | more)

    crowd = crowd_of(6)
    with engine() as plain:
        expected = answer(plain, crowd[-1:], BRIEF)
        assert answer(plain, crowd, BRIEF) == expected
        assert plain.stats().cached_tokens > 0
    with engine(kv_cache_tokens=240, max_num_batched_tokens=29, speculative="ngram") as tight:
        assert answer(tight, crowd, BRIEF) == expected
        assert tight.stats().preemptions > 0


@pytest.mark.slow
def test_a_hybrid_shares_its_states_out_and_keeps_its_answer(followers, tmp_path):
    save_model(tmp_path, "qwen3_5_text", **DELTA)
    assert refusal(tmp_path, tensor_parallel_size=4).endswith("delta layers: use 1 or 2")
    crowd, options = crowd_of(4), {"tensor_parallel_size": 2, "speculative": "ngram"}
    with start(tmp_path) as alone, start(tmp_path, **options) as engine:
        assert engine.limits.state_bytes == alone.limits.state_bytes
        expected = answer(engine, crowd[-1:], BRIEF)
        assert answer(engine, crowd, BRIEF) == expected
        assert engine.stats().cached_tokens > 0


@pytest.mark.slow
def test_a_draft_model_stays_whole_and_changes_no_answer(followers, tiny_llama, tmp_path):
    save_llama(tmp_path, hidden_size=48, num_attention_heads=3, num_key_value_heads=3)
    usual = {"device": "cpu", "kv_cache_tokens": 4096, "tensor_parallel_size": 2}
    params = SamplingParams(seed=3, max_tokens=16, logprobs=2, logit_bias={50: 20, 51: 20})
    with (
        Engine(tiny_llama, **usual) as plain,
        Engine(tiny_llama, draft_model=str(tmp_path), **usual) as fast,
    ):
        draft_always(fast)
        assert answer(fast, crowd_of(2), params) == answer(plain, crowd_of(2), params)
        assert fast.stats().accepted_tokens > 0


@pytest.mark.slow
def test_a_block_is_exported_and_imported_with_every_ranks_part(followers, tiny_llama):
    with start(tiny_llama, tensor_parallel_size=4) as engine:
        assert_blocks_can_move(engine)


@pytest.mark.slow
def test_images(followers, tmp_path):
    idefics = tmp_path, *save_idefics(tmp_path)
    with start(tmp_path, tensor_parallel_size=2) as engine:
        (result,) = engine.generate([prompt_of(engine, file_of(noise(0)))], SHORT)
    assert_agrees(result, stock(idefics, TEXT, [noise(0)], **WHOLE)[1])


def weight_bytes(model):
    """Of every tensor that the model reaches, by its storage, so that a view counts in full."""
    storages, waiting = {}, [model.plan.head.linear]
    for _, block in model.plan.named_blocks():
        waiting += vars(block).values()
    while waiting:
        if isinstance(item := waiting.pop(), torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif isinstance(item, list | tuple):
            waiting += item
        elif dataclasses.is_dataclass(item):
            waiting += vars(item).values()
    return sum(storages.values())


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_a_rank_holds_its_share(followers, tmp_path, size):
    sizes = {"intermediate_size": 128, "moe_intermediate_size": 128, "num_key_value_heads": 4}
    save_model(tmp_path, "qwen3_moe", **CASES["qwen3-moe-one-dense-layer"][1] | sizes)
    with start(tmp_path, "reference") as alone:
        whole = weight_bytes(alone.core.runner.model)
    with start(tmp_path, "reference", tensor_parallel_size=size) as engine:
        wait_until(lambda: len(followers) == size - 1)
        for runner in (engine.core.runner, *followers):
            assert weight_bytes(runner.model) / whole == pytest.approx(1 / size, abs=0.01)
            assert runner.model.cache_specs[0].kv_heads == 4 // size


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAFTERS)
def test_every_drafter(followers, tmp_path, name):
    drafted = DRAFTERS[name](tmp_path)
    assert_drafts_match(drafted.start(tensor_parallel_size=2), drafted.oracle)

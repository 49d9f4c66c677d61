"""On the native backend a seeded request's tokens and logprobs never move by a bit."""

import random

import pytest
import torch

from headrace import Engine, SamplingParams
from tests.architectures import CASES
from tests.drafters.checks import draft_always
from tests.engine.ledger import engine_in_a_child
from tests.models.checks import save_model
from tests.tiny import SMOL, save_llama

PARAMS = SamplingParams(
    n=2,
    seed=11,
    temperature=0.9,
    top_p=0.95,
    frequency_penalty=0.1,
    max_tokens=24,
    ignore_eos=True,
    logprobs=5,
    prompt_logprobs=2,
)


def prompts(count, length=70):
    rng = random.Random(0)
    stem = rng.choices(range(3, 250), k=40)
    return [stem * (i % 2) + rng.choices(range(3, 250), k=length - i) for i in range(count)]


def answer(engine, batch, params=PARAMS):
    assert engine.backend.name == "cpu"
    result = engine.generate(batch, params)[-1]
    return result.prompt.logprobs, [(o.token_ids, o.logprobs) for o in result.outputs]


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float32"}, {"quantization": "int8"}], ids=["bf16", "f32", "int8"]
)
def test_under_any_load(tiny_llama, options):
    def engine(**more):
        return Engine(tiny_llama, **{"device": "cpu", "kv_cache_tokens": 4096} | options | more)

    crowd = prompts(16)
    expected = answer(plain := engine(), crowd[-1:])
    assert answer(plain, crowd[-1:]) == expected
    assert plain.stats().cached_tokens > 0
    assert answer(engine(), crowd) == expected
    for more in ({"max_num_batched_tokens": 7}, {"threads": 1}, {"threads": 3}, {"block_size": 32}):
        assert answer(engine(**more), crowd[-3:]) == expected
    tight = engine(kv_cache_tokens=288)
    assert answer(tight, crowd[-6:]) == expected
    assert tight.stats().preemptions > 0


@pytest.mark.parametrize(
    "case",
    [
        "mixtral-window",
        "qwen3-moe-one-dense-layer",
        "granite-moe",
        "gpt-oss",
        "smollm3",
        "qwen2-moe-window",
        "qwen3.5-moe",
        "qwen3-next-one-dense-layer",
    ],
)
def test_other_families_under_load(tmp_path, case):
    model_type, settings = CASES[case]
    save_model(tmp_path, model_type, **settings)
    crowd, usual = prompts(8), {"device": "cpu", "kv_cache_tokens": 4096}
    expected = answer(plain := Engine(str(tmp_path), threads=1, **usual), crowd[-1:])
    assert answer(plain, crowd) == expected
    more = {"kv_cache_tokens": 288, "max_num_batched_tokens": 29, "speculative": "ngram"}
    assert answer(Engine(str(tmp_path), **usual | more), crowd) == expected


async def test_in_a_child_process(tiny_llama):
    crowd = prompts(6)
    expected = answer(Engine(tiny_llama, device="cpu", kv_cache_tokens=4096), crowd[-1:])
    async with engine_in_a_child(tiny_llama, device="cpu", kv_cache_tokens=288) as engine:
        for batch in (crowd[-1:], crowd[-1:], crowd):
            result = (await (await engine.submit(batch, PARAMS)).results())[-1]
            outputs = [(output.token_ids, output.logprobs) for output in result.outputs]
            assert (result.prompt.logprobs, outputs) == expected
        assert engine.stats().cached_tokens > 0
        assert engine.stats().preemptions > 0


def test_a_real_model_alone_warm_and_among_others():
    engine = Engine(SMOL, device="cpu", kv_cache_tokens=4096, max_num_batched_tokens=48)
    crowd = prompts(4, length=20)
    expected = answer(engine, crowd[-1:])
    assert answer(engine, crowd[-1:]) == expected
    engine.flush_cache()
    assert answer(engine, crowd) == expected


@pytest.mark.parametrize("temperature", [0, 0.3])
@pytest.mark.parametrize("drafter", ["ngram", "itself", "another"])
def test_speculation(tiny_llama, tmp_path, drafter, temperature):
    save_llama(tmp_path, seed=1, num_hidden_layers=1)
    options = {
        "ngram": {"speculative": "ngram"},
        "itself": {"draft_model": tiny_llama},
        "another": {"draft_model": str(tmp_path)},
    }[drafter]
    usual = {"device": "cpu", "kv_cache_tokens": 4096}
    plain = Engine(tiny_llama, **usual)
    fast = Engine(tiny_llama, **usual | options)
    draft_always(fast)
    params = SamplingParams(
        n=2,
        seed=3,
        temperature=temperature,
        max_tokens=60,
        logprobs=2,
        presence_penalty=0.2,
        logit_bias=dict.fromkeys(range(50, 54), 20),  # few tokens, so that they repeat
    )
    assert answer(fast, prompts(3), params) == answer(plain, prompts(3), params)
    stats = fast.stats()
    assert stats.accepted_tokens > 10
    assert (stats.accepted_tokens == stats.drafted_tokens) == (drafter == "itself")

"""Qwen3.5 on the native backend: what its recurrent states must not change."""

import pytest

from headrace import Engine, SamplingParams
from headrace.engine.models.fallback.own_cache import OwnCacheDecoder
from tests.architectures import DELTA
from tests.drafters.checks import draft_always
from tests.engine.test_same_answer import answer, prompts
from tests.models.checks import load, refusal, save_model

USUAL = {"device": "cpu", "kv_cache_tokens": 4096}
REPETITIVE = SamplingParams(
    n=2,
    seed=3,
    temperature=0.3,
    max_tokens=40,
    logprobs=2,
    logit_bias=dict.fromkeys(range(50, 54), 20),
)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3.5")
    save_model(folder, "qwen3_5_text", **DELTA)
    return str(folder)


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}], ids=["bf16", "int8"])
def test_the_same_answer_under_any_load(hybrid, options):
    def engine(**more):
        return Engine(hybrid, **USUAL | options | more)

    crowd = prompts(6)
    expected = answer(plain := engine(), crowd[-1:])
    assert answer(plain, crowd[-1:]) == expected
    assert plain.stats().cached_tokens == 96
    assert answer(engine(max_num_batched_tokens=7, block_size=32), crowd[-3:]) == expected
    tight = engine(kv_cache_tokens=288)
    assert answer(tight, crowd) == expected
    assert tight.stats().preemptions > 0


def test_each_beam_has_its_own_state(hybrid):
    engine, prompt = Engine(hybrid, **USUAL), prompts(1, length=20)[0]
    params = SamplingParams(n=3, use_beam_search=True, max_tokens=15, ignore_eos=True, logprobs=0)
    for beam in engine.generate([prompt], params)[0].outputs:
        engine.flush_cache()
        scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
        scored = engine.generate([prompt + beam.token_ids], scoring)[0].prompt.logprobs[20:]
        assert [s.logprob for s in beam.logprobs] == [s.logprob for s in scored]


@pytest.mark.parametrize(
    ("target", "drafter"),
    [("hybrid", "ngram"), ("hybrid", "hybrid"), ("hybrid", "llama"), ("llama", "hybrid")],
)
def test_speculation_changes_no_answer(hybrid, tiny_llama, target, drafter):
    folders = {"hybrid": hybrid, "llama": tiny_llama}
    options = {"speculative": "ngram"} if drafter == "ngram" else {"draft_model": folders[drafter]}
    fast = Engine(folders[target], **USUAL | options)
    draft_always(fast)
    expected = answer(Engine(folders[target], **USUAL), prompts(3), REPETITIVE)
    for _ in ("cold", "from saved states"):
        assert answer(fast, prompts(3), REPETITIVE) == expected
    stats = fast.stats()
    assert stats.accepted_tokens > 10
    assert (stats.accepted_tokens == stats.drafted_tokens) == (drafter == target)


def test_a_model_with_no_attention_takes_its_own_cache(tmp_path):
    save_model(tmp_path, "qwen3_5_text", **DELTA | {"layer_types": ["linear_attention"] * 3})
    assert isinstance(load(tmp_path), OwnCacheDecoder)


def test_more_saved_states_than_memory_holds_are_refused(hybrid, monkeypatch):
    monkeypatch.setattr("headrace.engine.backends.base.available_memory", lambda: 10 << 20)
    assert "state_cache_gib" in refusal(hybrid, state_cache_gib=1)

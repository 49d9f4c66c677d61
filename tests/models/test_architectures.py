"""What holds for every architecture on the tuned path. See also parallel, tiers and traces."""

from dataclasses import replace

import pytest
import torch
import transformers

from headrace.engine.frontend.engine import Engine
from headrace.engine.models.architecture import Architecture
from headrace.engine.models.decoder import Decoder
from headrace.engine.models.footprint import Footprint
from headrace.engine.models.registry import model_types, plan_model
from headrace.engine.params import SamplingParams
from tests.architectures import CASES, QWEN4, save_case, save_uneven
from tests.drafters.checks import draft_always
from tests.models.checks import (
    GREEDY,
    assert_agrees,
    assert_matches,
    load,
    logprobs_of,
    prompts,
    start,
)

DECODERS = {name for name, each in model_types().items() if isinstance(each, Architecture)}
WITHOUT_ORACLE = {"ouro"}  # transformers lacks it: see test_looped.py
ONLY_WRAPPED = {"qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"}
# Between them these have every kind of block. The longer tests of the others are marked slow.
QUICK = {"gemma4-small", "qwen3-next-one-dense-layer", "deepseek-v3", "nemotron-h", "lfm2-moe"}
QUICK |= {"qwen4-exp"}
MOSTLY_SLOW = [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in CASES]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_uneven(folder, request.param)


def test_the_table_has_every_architecture():
    assert {
        model_type for model_type, _ in CASES.values()
    } == DECODERS - WITHOUT_ORACLE - ONLY_WRAPPED


def test_matches_transformers(case, backend):
    folder, model = case
    assert type(load(folder)) is Decoder
    assert_matches(start(folder, backend), logprobs_of(model))


def test_a_plan_counts_the_weights_that_transformers_has(case):
    _, model = case
    declared = plan_model(model.config.to_dict()).plan.parameter_count
    tensors = {w.data_ptr(): w for w in model.state_dict().values() if w.is_floating_point()}
    biases = sum(p.numel() for name, p in model.named_parameters() if name.endswith("bias"))
    assert 0 <= sum(weight.numel() for weight in tensors.values()) - declared <= biases


@pytest.mark.parametrize("name", MOSTLY_SLOW)
def test_the_same_answer_under_any_load(tmp_path, name):
    from tests.engine.test_same_answer import PARAMS, answer
    from tests.engine.test_same_answer import prompts as crowd_of

    save_uneven(tmp_path, name)
    folder, params = str(tmp_path), replace(PARAMS, max_tokens=20)
    crowd = crowd_of(5, length=14)[::2] * 2 + crowd_of(4, 66)[1:]  # short ones outgrow the cache
    beams = SamplingParams(n=3, use_beam_search=True, max_tokens=6, ignore_eos=True, logprobs=0)
    usual = {"device": "cpu", "kv_cache_tokens": 4096}
    with Engine(folder, **usual) as plain:
        expected = [answer(plain, crowd[-1:], each) for each in (params, beams)]
        assert answer(plain, crowd, params) == expected[0]
        assert plain.stats().cached_tokens > 0
    with Engine(folder, **usual | {"kv_cache_tokens": 208, "max_num_batched_tokens": 29}) as tight:
        assert [answer(tight, crowd, each) for each in (params, beams)] == expected
        assert tight.stats().preemptions > 0
    with Engine(folder, draft_model=folder, **usual) as fast:
        draft_always(fast)
        assert answer(fast, crowd[-2:], params) == expected[0]
        assert fast.stats().accepted_tokens > 0


@pytest.mark.parametrize("name", MOSTLY_SLOW)
def test_an_adapter_on_every_linear_matches_peft(tmp_path, name):
    from tests.lora.adapters import adaptable_linears, peft_oracle, save_adapter

    base, adapter = tmp_path / "base", tmp_path / "adapter"
    save_adapter(base, adapter, target_modules=adaptable_linears(save_uneven(base, name)))
    with start(base, lora_modules={"own": adapter}) as engine:
        for result in engine.generate(prompts()[:2], replace(GREEDY, adapter="own")):
            assert_agrees(result, peft_oracle(base, adapter))


@pytest.mark.parametrize(
    ("model_type", "billions", "active", "kib_a_token"),
    [("deepseek_v3", 671, 37, 61 * 576 * 2 / 1024), ("glm4_moe_lite", 30, 4, 47 * 576 * 2 / 1024)],
)
def test_a_published_model_is_sized_without_weights(model_type, billions, active, kib_a_token):
    size = Footprint.of(plan_model({"model_type": model_type}).plan, itemsize=2)
    assert (round(size.parameters / 1e9), round(size.active_parameters / 1e9)) == (billions, active)
    assert size.token_bytes / 1024 == kib_a_token


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_latent_attention_caches_the_latent_and_not_the_heads(tmp_path, backend):
    save_case(tmp_path, "deepseek-v3", kv_lora_rank=48, qk_rope_head_dim=16, v_head_dim=40)
    with start(tmp_path, backend) as engine:
        floats = engine.limits.cache_bytes / engine.limits.cache_tokens / 4
    assert floats == 2 * (48 + 16) + 64  # in each of two layers, and the final hidden state


def described(value):
    """All that a plan's blocks were built with, in a form that can be compared."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [described(each) for each in value]
    return (type(value), described(vars(value))) if hasattr(value, "__dict__") else value


@pytest.mark.parametrize("model_type", sorted(DECODERS - WITHOUT_ORACLE))
def test_defaults_are_those_of_transformers(model_type):
    # Some have no attention by default, and so no tuned path.
    given = (
        {"layer_types": ["linear_attention", "full_attention"] * 16}
        if "hybrid" in model_type
        else {}
    )
    if model_type == "qwen4_exp_text":  # and this one has no indexer
        given = {key: value for key, value in QWEN4.items() if key.startswith("indexer")}
        given |= {"indexer_head_dim": 256, "ple_layer_ids": [2], "eos_token_id": 2}
    stated = transformers.AutoConfig.for_model(model_type, **given).to_dict()
    bare, full = (
        plan_model(config).plan for config in ({"model_type": model_type} | given, stated)
    )
    assert bare.config.context_length == full.config.context_length
    assert described([*bare.stack(), bare.head]) == described([*full.stack(), full.head])

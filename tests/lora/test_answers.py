"""Adapters give PEFT's logprobs, and the same bits whatever else is in the batch."""

import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.engine.checkpoints.adapters.files import WEIGHTS
from tests.architectures import DELTA, save_case
from tests.lora.adapters import (
    adaptable_linears,
    edit_adapter,
    load_base,
    peft_oracle,
    save_adapter,
)
from tests.models.checks import (
    BACKENDS,
    GREEDY,
    assert_agrees,
    errors,
    logprobs_of,
    prompts,
    random_ids,
    save_model,
    start,
)
from tests.tiny import SMOL


def generate(engine, requests):
    """Each is a prompt and an adapter's name."""
    params = [replace(GREEDY, adapter=name) for _, name in requests]
    return engine.generate([prompt for prompt, _ in requests], params)


def bits(result):
    return result.outputs[0].logprobs, result.prompt.logprobs


@pytest.fixture(scope="module")
def oracles(tiny_llama, adapters):
    each = {name: peft_oracle(tiny_llama, folder) for name, folder in adapters.items()}
    return each | {None: logprobs_of(load_base(tiny_llama))}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mixed_batch_matches_peft(tiny_llama, adapters, oracles, backend):
    requests = [(prompt, name) for prompt in prompts() for name in oracles]
    with start(tiny_llama, backend, lora_modules=adapters) as engine:
        for warm in (False, True):
            results = generate(engine, requests)
            for result, (_, name) in zip(results, requests, strict=True):
                assert_agrees(result, oracles[name])
            assert [r.prompt.cached_tokens for r in results[:4]] == [64 * warm] * 4
    assert len({tuple(result.outputs[0].token_ids) for result in results[:4]}) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"quantization": "int8", "max_loras": 1},
        pytest.param({"speculative": "ngram", "kv_cache_tokens": 160}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_bits_are_the_same_alone_and_in_a_mixed_batch(tiny_llama, adapters, options):
    requests = [(prompt, name) for prompt in prompts() for name in (None, *adapters)]
    with start(tiny_llama, lora_modules=adapters, **options) as engine:
        together = generate(engine, requests)
    with start(tiny_llama, **options | {"max_num_batched_tokens": 100}) as plain:
        for result, request in zip(together[::4], requests[::4], strict=True):
            assert bits(result) == bits(*generate(plain, [request]))
    calm = {"max_num_batched_tokens": 100, "max_loras": 3, "enable_prefix_caching": False}
    with start(tiny_llama, lora_modules=adapters, **options | calm) as engine:
        for result, request in zip(together, requests, strict=True):
            assert bits(result) == bits(*generate(engine, [request]))


def test_a_draft_model_changes_no_answer(tiny_llama, adapters, oracles):
    with start(tiny_llama, lora_modules=adapters, draft_model=tiny_llama) as engine:
        for name in ("all", "patterns"):
            for result in generate(engine, [(prompt, name) for prompt in prompts()]):
                assert_agrees(result, oracles[name])


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_adapter_on_a_tied_head_leaves_the_embedding_alone(tmp_path, backend):
    save_model(base := tmp_path / "base", "llama", tie_word_embeddings=True)
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=["lm_head"])
    assert "base_model.model.lm_head.base_layer.weight" in load_file(f"{adapter}/{WEIGHTS}")
    assert_like_peft(base, adapter, backend=backend)


def test_a_cached_prompt_is_scored_by_an_adapter_that_has_lost_its_slot(
    tiny_llama, adapters, oracles
):
    with start(tiny_llama, lora_modules=adapters, max_loras=1) as engine:
        for name in ("patterns", "all", "patterns"):
            (result,) = generate(engine, [(random_ids(130), name)])
            assert_agrees(result, oracles[name])
    assert result.prompt.cached_tokens == 128


def test_weights_for_keys_that_gemma_4_shares_are_passed_over(tmp_path):
    save_case(base := tmp_path / "base", "gemma4-small")
    targets = ["q_proj", "k_proj", "v_proj", "lm_head"]
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=targets)
    weights = {key: value.clone() for key, value in load_file(f"{adapter}/{WEIGHTS}").items()}
    # Earlier versions of transformers made these modules in every layer.
    idle = {k: v for k, v in weights.items() if re.search(r"\.1\.self_attn\.[kv]_proj", k)}
    idle = {key.replace(".1.", ".3."): value.clone() for key, value in idle.items()}
    assert len(idle.keys() - weights.keys()) == 4
    save_file(weights | idle, f"{adapter}/{WEIGHTS}")
    assert_like_peft(base, adapter)


def test_cached_prefixes_go_by_contents_and_not_by_name(tiny_llama, adapters, adapter, oracles):
    def ask(name):
        return generate(engine, [(random_ids(40), name)])[0]

    with start(tiny_llama, lora_modules={"a": adapters["all"], "copy": adapter}) as engine:
        assert [ask(name).prompt.cached_tokens for name in (None, "a", "copy")] == [0, 0, 32]
        engine.load_adapter("a", adapters["attention"], replace=True)
        assert_agrees(replaced := ask("a"), oracles["attention"])
        edit_adapter(adapter, lora_alpha=7)
        engine.load_adapter("scaled", adapter)
        assert (replaced.prompt.cached_tokens, ask("scaled").prompt.cached_tokens) == (0, 0)
        engine.unload_adapter("copy")
        engine.load_adapter("back", adapters["all"])
        assert ask("back").prompt.cached_tokens == 32


@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": ["o_proj", "layers.0.mlp.up_proj"], "fan_in_fan_out": True},
        {"exclude_modules": ["up_proj"], "lora_alpha": -3, "task_type": "SEQ_2_SEQ_LM"},
        {"exclude_modules": r".*\.0\..*", "use_rslora": True},
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": 1},
        {"target_modules": ["v_proj"], "layers_to_transform": [0], "layers_pattern": "layers"},
    ],
    ids=str,
)
def test_weights_that_the_config_leaves_out_are_not_used(tiny_llama, adapter, changes):
    edit_adapter(adapter, **changes)
    assert_like_peft(tiny_llama, adapter)


def assert_like_peft(base, adapter, **options):
    oracle = peft_oracle(base, adapter)
    with start(base, lora_modules={"a": adapter}, **options) as engine:
        results = generate(engine, [(prompt, name) for prompt in prompts() for name in ("a", None)])
    for result in results[::2]:
        assert_agrees(result, oracle)
    assert errors(results[1], oracle)[0].max() > 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "settings"), [("phi3", {}), ("qwen3_5_text", DELTA)])
def test_ranks_each_take_their_share(tmp_path, model_type, settings):
    targets = [*adaptable_linears(save_model(tmp_path / "base", model_type, **settings)), "lm_head"]
    adapter = save_adapter(tmp_path / "base", tmp_path / "adapter", target_modules=targets)
    assert_like_peft(tmp_path / "base", adapter, tensor_parallel_size=2)


@pytest.mark.slow
def test_a_real_model(tmp_path):
    adapter = save_adapter(SMOL, tmp_path, strength=0.4, r=16, lora_alpha=32)
    oracle, text = peft_oracle(SMOL, adapter), "The mill stood where the river left the hills, and"
    with start(SMOL, lora_modules={"a": adapter}, max_model_len=512) as engine:
        adapted, base = generate(engine, [(text, "a"), (text, None)])
    assert_agrees(adapted, oracle)
    assert errors(base, oracle)[0].max() > 0.1
    with start(SMOL, lora_modules={"a": adapter}, max_model_len=512, dtype="bfloat16") as engine:
        together = generate(engine, [(text, None), (text, "a")])[1]
        assert bits(together) == bits(*generate(engine, [(text, "a")]))
    assert torch.mean(errors(together, oracle)[0]) < 0.05

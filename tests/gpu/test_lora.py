"""Adapters' kernels against the reference, and bit for bit against themselves."""

from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from headrace.engine.frontend.engine import Engine
from headrace.engine.models.loader import load_model
from headrace.engine.options import EngineOptions
from headrace.engine.params import SamplingParams
from tests.backends.quantized_cases import KINDS, random_weight
from tests.gpu.support import HALF, TOLERANCES, needs_fp8, randn, reference, tuned
from tests.lora.products import AdaptedLinears, assert_rows_are_independent, mixed_rows

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "inputs", "options"),
    [
        (HALF, 71, {}),
        pytest.param(torch.float32, 1100, {"batch_invariant": False}, marks=slow),
        pytest.param(HALF, 64, {"quantization": "fp8"}, marks=[slow, needs_fp8]),
    ],
)
def test_adapters_match_the_reference(dtype, inputs, options):
    x, slots = mixed_rows(9, inputs)
    x, slots = x.repeat(3, 1), slots + [1] * 18  # one slot has two tiles
    actual, expected = (
        AdaptedLinears(make(dtype, **options), inputs)(x, slots) for make in (tuned, reference)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCES[dtype] * expected.max())


@slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_token_depends_on_another():
    assert_rows_are_independent(AdaptedLinears(tuned()), *mixed_rows(40))


@slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_adapters_over_quantized_weights():
    weight, (x, slots) = partial(random_weight, KINDS[0]), mixed_rows(9, 256)
    ours, theirs = (AdaptedLinears(make(), 256, weight=weight) for make in (tuned, reference))
    expected = theirs(x, slots)
    tolerance = TOLERANCES[HALF] * expected.max()
    torch.testing.assert_close(ours(x, slots), expected, rtol=0, atol=tolerance)
    assert_rows_are_independent(ours, x, slots)


@slow
def test_steps_with_and_without_adapters_replay_their_own_graphs(tiny_model, tmp_path):
    weights = {}
    for module, outputs in (("self_attn.v_proj", 16), ("mlp.gate_proj", 112)):
        key = f"base_model.model.model.layers.0.{module}"
        weights[f"{key}.lora_A.weight"] = randn(8, 64) / 8
        weights[f"{key}.lora_B.weight"] = randn(outputs, 8) / 3
    save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 32}
    greedy = {"temperature": 0, "max_tokens": 3, "ignore_eos": True, "logprobs": 0}
    both = [SamplingParams(**greedy, adapter=name) for name in ("a", None)]

    def engine_on(ops):
        model = load_model(EngineOptions(model=tiny_model), ops)
        return Engine(model, lora_modules={"a": tmp_path}, kv_cache_tokens=128, **options)

    def logprobs(engine, params):
        results = engine.generate([[5, 6, 7]] * len(params), params)
        return [[each.logprob for each in result.outputs[0].logprobs] for result in results]

    with engine_on(tuned(torch.float32, **options)) as engine:
        together = logprobs(engine, both)
        assert together == [logprobs(engine, [params])[0] for params in both]
        assert not engine.warnings and together[0] != together[1]
    with engine_on(reference(torch.float32)) as engine:
        for ours, theirs in zip(together, logprobs(engine, both), strict=True):
            assert ours == pytest.approx(theirs, abs=1e-3)

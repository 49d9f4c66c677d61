"""The families with delta layers or shared experts, whole, against transformers."""

import pytest
import torch

from headrace.engine.frontend.engine import Engine
from headrace.engine.models.loader import load_model
from headrace.engine.options import EngineOptions
from headrace.engine.params import SamplingParams
from tests.architectures import DELTA, SHARED
from tests.gpu.support import tuned
from tests.models.checks import assert_agrees, logprobs_of, random_ids, save_model

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# The interpreter pays for each head and layer.
SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID = DELTA | SMALL | {"layer_types": ["linear_attention", "full_attention"]}
CASES = {
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | SHARED,
    "qwen3_next": HYBRID | SHARED | {"mlp_only_layers": [1]},
    "qwen2_moe": SMALL | SHARED | {"num_hidden_layers": 1},
}
LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 7, "block_size": 4, "max_model_len": 16}
GREEDY = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=0, prompt_logprobs=0)


@pytest.mark.parametrize("model_type", CASES)
def test_batched_chunked_and_from_the_cache(tmp_path, model_type):
    oracle = logprobs_of(save_model(tmp_path, model_type, **CASES[model_type]))
    backend = tuned(torch.float32, enforce_eager=model_type != "qwen3_5_text", **LIMITS)
    model = load_model(EngineOptions(model=str(tmp_path)), backend)
    with Engine(model, kv_cache_tokens=64, **LIMITS) as engine:
        other, cold = engine.generate([random_ids(2, seed=1), random_ids(10)], GREEDY)
        (warm,) = engine.generate([random_ids(10)], GREEDY)
    for result in (other, cold):
        assert_agrees(result, oracle)
    assert warm.prompt.cached_tokens == 8
    assert warm.outputs[0].logprobs == cold.outputs[0].logprobs

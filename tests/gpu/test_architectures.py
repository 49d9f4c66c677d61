"""Every architecture against transformers, on so few tokens that the interpreter can run it."""

import numpy as np
import pytest
import torch

from headrace.engine.backends.cuda.paths import Paths
from headrace.engine.frontend.engine import Engine
from headrace.engine.models.loader import load_model
from headrace.engine.options import EngineOptions
from headrace.engine.params import SamplingParams
from headrace.engine.worker.caches import Caches, plan_caches
from tests.architectures import CASES, save_uneven
from tests.gpu.support import Span, make_batch, tuned
from tests.models.checks import assert_agrees, logprobs_of, random_ids

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

IN_GRAPHS = {"gemma4-small", "qwen3.5", "qwen4", "deepseek-v3", "granite4-experts"}  # take longer
LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 7, "block_size": 4, "max_model_len": 16}
GREEDY = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=0, prompt_logprobs=0)


@pytest.mark.parametrize("name", CASES)
def test_batched_chunked_and_from_the_cache(tmp_path, name):
    oracle = logprobs_of(save_uneven(tmp_path, name))
    backend = tuned(torch.float32, enforce_eager=name not in IN_GRAPHS, **LIMITS)
    model = load_model(EngineOptions(model=str(tmp_path)), backend)
    with Engine(model, kv_cache_tokens=64, **LIMITS) as engine:
        other, cold = engine.generate([random_ids(2, seed=1), random_ids(10)], GREEDY)
        (warm,) = engine.generate([random_ids(10)], GREEDY)
    for result in (other, cold):
        assert_agrees(result, oracle)
    assert warm.prompt.cached_tokens == 8
    assert warm.outputs[0].logprobs == cold.outputs[0].logprobs


@pytest.mark.parametrize(
    "name", ["qwen4-exp", "inkling2", "deepseek-v3", "nemotron-h", "ministral3"]
)
def test_the_checks_of_a_models_own_shapes_pass(tmp_path, name):
    """Between them these have every operation that is checked so."""
    save_uneven(tmp_path, name)
    backend = tuned(paths=Paths("one tile", graphs="none"), **LIMITS)
    backend.checks_shapes = True
    model = load_model(EngineOptions(model=str(tmp_path)), backend)
    groups = len((layout := plan_caches(model)).windows)
    Caches(model, layout, groups, 16, 1)
    batch = make_batch([Span([0], 0)])
    batch.block_tables = np.arange(groups, dtype=np.int32).reshape(-1, 1, 1)
    batch.slots = 16 * batch.block_tables[:, 0]
    batch.states, batch.saves = batch.positions, batch.positions - 1
    staged = backend.stage(batch)
    assert model.forward(model.embed(staged), staged).isfinite().all()
    assert backend.checked_shapes and not backend.warnings

"""Looped models against an independent implementation."""

from dataclasses import replace

import pytest

from headrace.engine.errors import StartupError
from headrace.engine.models import decoder
from tests.models.checks import GREEDY, assert_agrees, errors, load, random_ids, start
from tests.models.ouro import LAYERS, PASSES, Ouro, save_ouro

THRESHOLD = 0.7
LONGER = replace(GREEDY, max_tokens=20)
PROMPTS = [random_ids(27), random_ids(5, seed=1), [7]]


@pytest.fixture(scope="module")
def ouro(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ouro")
    return folder, save_ouro(folder)


@pytest.mark.parametrize("loop_kv", ["per-pass", "shared"])
@pytest.mark.parametrize("threshold", [None, THRESHOLD])
def test_matches_the_plain_implementation(ouro, backend, threshold, loop_kv):
    folder, weights = ouro
    oracle, depths = Ouro(weights, threshold or 1, loop_kv == "shared"), set()
    with start(folder, backend, early_exit_threshold=threshold, loop_kv=loop_kv) as engine:
        for result in engine.generate(PROMPTS, LONGER):
            assert_agrees(result, oracle)
            depths.update(oracle.depths)
        (warm,) = engine.generate(PROMPTS[:1], GREEDY)
    assert_agrees(warm, oracle)
    assert warm.prompt.cached_tokens == (0 if oracle.shared else 16)
    assert depths == ({2, 3, 4} if threshold else {4})


def test_the_three_modes_give_different_answers(ouro):
    folder, weights = ouro
    with start(folder) as engine:
        (result,) = engine.generate(PROMPTS[1:2], LONGER)
    for other in (Ouro(weights, THRESHOLD), Ouro(weights, shared=True)):
        assert errors(result, other)[0].max() > 0.1


def test_a_shared_layer_takes_a_quarter_of_the_cache(ouro):
    assert len(load(ouro[0]).cache_specs) == PASSES * LAYERS
    assert len(load(ouro[0], loop_kv="shared").cache_specs) == LAYERS


def test_later_passes_skip_the_tokens_that_left(ouro, monkeypatch):
    folder, weights = ouro
    rows, run_blocks = [], decoder._run_blocks

    def counted(*arguments):
        *_, residual, _ = arguments
        rows.append(len(residual))
        return run_blocks(*arguments)

    monkeypatch.setattr(decoder, "_run_blocks", counted)
    oracle, passes = Ouro(weights, THRESHOLD), 0
    with start(folder, "reference", early_exit_threshold=THRESHOLD) as engine:
        rows.clear()
        for result in engine.generate(PROMPTS[1:], LONGER):
            assert_agrees(result, oracle)
            passes += sum(oracle.depths)
    assert sum(rows) == passes


def test_early_exited_blocks_do_not_stand_in_for_a_prompt(ouro):
    folder, weights = ouro
    with start(folder, early_exit_threshold=THRESHOLD) as engine:
        (first,) = engine.generate(PROMPTS[:1], replace(GREEDY, max_tokens=24))
        (second,) = engine.generate([PROMPTS[0] + first.outputs[0].token_ids], GREEDY)
    assert second.prompt.cached_tokens == 16  # of three full blocks, the one that was all prompt
    assert_agrees(second, Ouro(weights, THRESHOLD))


@pytest.mark.parametrize("loop_kv", ["per-pass", "shared"])
def test_a_preempted_request_replays_its_exit_depths(ouro, loop_kv):
    """Bit for bit what it gets when it runs alone."""
    options = {"early_exit_threshold": THRESHOLD, "loop_kv": loop_kv}
    params, crowd = replace(GREEDY, max_tokens=50), [random_ids(6, seed) for seed in range(4)]
    with start(ouro[0], **options) as engine:
        alone = [engine.generate([prompt], params)[0].outputs[0].logprobs for prompt in crowd]
    with start(ouro[0], kv_cache_tokens=96, **options) as engine:
        together = [result.outputs[0].logprobs for result in engine.generate(crowd, params)]
        assert engine.stats().preemptions > 0
    assert together == alone


@pytest.mark.parametrize("option", [{"early_exit_threshold": 0.5}, {"loop_kv": "shared"}])
def test_loop_options_are_refused_for_other_models(tiny_llama, option):
    with pytest.raises(StartupError, match="for looped models"):
        load(tiny_llama, **option)

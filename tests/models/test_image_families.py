"""Images in their own proportions: Qwen's and Gemma 4's, from files to logprobs."""

import shutil
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from headrace.engine.errors import GenerationError, InvalidRequestError
from headrace.engine.frontend.image_grids import choose_grid
from headrace.engine.info import GridLayout
from headrace.engine.inputs import Prompt
from headrace.engine.models.media.qwen import QwenEncoder
from headrace.engine.models.media.tower import Tower
from tests.engine.ledger import FixedCost
from tests.models.checks import load, logprobs_of, random_ids, start
from tests.models.image_models import (
    FAMILIES,
    PLAIN,
    assert_close,
    oracle_for,
    prompt_with,
    save_family,
)
from tests.models.pictures import noise, watch_slices
from tests.models.test_experts import edit_weights

TEXT = "Look: @ and say what it is, in a few words."
QUICK = {"qwen4-exp", "gemma4"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_family(tmp_path_factory.mktemp(name), name))


def bits(result):
    scores = result.prompt.logprobs[1:] + result.outputs[0].logprobs
    return result.outputs[0].token_ids, [score.logprob for score in scores]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in FAMILIES]
)
def test_matches_transformers(saved, name, backend):
    cases = [
        (TEXT, [noise(0, 75, 62)]),
        (TEXT, [noise(1, 75, 62)]),  # the same ids, so only the hash keeps the two apart
        ("@ or @?", [noise(2, 20, 90), noise(3, 200, 70)]),
    ]
    with start(saved(name).folder, backend) as engine:
        prompts = [prompt_with(engine, *case) for case in cases]
        cold, warm = (engine.generate([*prompts, random_ids(30)], PLAIN) for _ in range(2))
    assert prompts[0].token_ids == prompts[1].token_ids
    assert cold[1].prompt.cached_tokens == 0
    assert warm[0].prompt.cached_tokens > prompts[0].images[0].length
    for (_, images), *results in zip(cases, cold, warm, strict=False):
        for result in results:
            assert_close(result, oracle_for(saved(name), images))
    assert_close(cold[-1], logprobs_of(saved(name).model))


@pytest.mark.parametrize("name", [pytest.param("qwen4-exp", marks=pytest.mark.slow), "gemma4"])
def test_the_same_answer_under_load_with_each_image_encoded_once(saved, name, monkeypatch):
    images, params = (
        [noise(seed, 70, 50 + seed) for seed in range(6)],
        replace(PLAIN, max_tokens=70),
    )
    options = {"dtype": "bfloat16", "max_num_batched_tokens": 512, "enable_prefix_caching": False}
    with start(saved(name).folder, **options) as engine:
        prompts = [prompt_with(engine, TEXT, [image]) for image in images]
        alone = [bits(engine.generate([prompt], params)[0]) for prompt in prompts]
    tight = {"kv_cache_tokens": 400, "max_stall": 1e-9, "speculative": "ngram"}

    def crowd(flop):
        """Returns the preemptions, and the step in which each slice ran."""
        with (
            start(saved(name).folder, dtype="bfloat16", cost=FixedCost(flop=flop), **tight) as own,
            monkeypatch.context() as patch,
        ):
            steps = watch_slices(patch, Tower, own)
            assert [*map(bits, own.generate(prompts * 2, params))] == alone * 2
            assert len(steps) == sum(
                own.info.vision.cost.slices(p.images[0].length) for p in prompts
            )
            return own.stats().preemptions, steps

    preemptions, _ = crowd(flop=1e-15)  # images are done at once, so replies crowd each other
    assert preemptions
    _, steps = crowd(flop=1)  # no step has time for a second slice
    assert len(set(steps)) == len(steps)


def test_a_cache_hit_may_end_inside_an_image_that_attends_both_ways(saved):
    """The blocks' hashes cover the whole image, so their keys have seen its later tokens."""
    with start(saved("gemma4").folder) as engine:
        whole = prompt_with(engine, "Look: @", [noise(0)])
        cold, warm = (engine.generate([whole], PLAIN)[0] for _ in range(2))
    assert whole.images[0].start < warm.prompt.cached_tokens < whole.images[0].end
    assert bits(warm) == bits(cold)


def test_an_image_is_not_encoded_again_after_other_text_but_is_under_another_salt(
    saved, monkeypatch
):
    with start(saved("qwen3_5").folder) as engine:
        slices, counts = watch_slices(monkeypatch, Tower, engine), []
        for text, salt in [(TEXT, ""), ("And this? @.", ""), (TEXT, "other")]:
            engine.generate(
                [prompt_with(engine, text, [noise(0)])], replace(PLAIN, cache_salt=salt)
            )
            counts.append(len(slices))
    assert counts == [4, 4, 8]


def test_an_image_whose_encoding_failed_can_be_sent_again(saved, monkeypatch):
    with start(saved("qwen3_5").folder) as engine:
        prompt = prompt_with(engine, TEXT, [noise(0)])
        with monkeypatch.context() as patch, pytest.raises(GenerationError):
            patch.setattr(QwenEncoder, "project", None)
            engine.generate([prompt], PLAIN)
        (result,) = engine.generate([prompt], PLAIN)
    assert_close(result, oracle_for(saved("qwen3_5"), [noise(0)]))


def test_the_size_of_an_image_is_bounded(saved):
    with start(saved("gemma4").folder, max_image_tokens=100) as engine:
        usual, low = (prompt_with(engine, "@", [noise(0, 9, 9)], low_detail=n) for n in (0, 1))
        assert (usual.images[0].length, low.images[0].length) == (100, 64)
        thin = prompt_with(engine, "@", [noise(0, 5000, 1)])
        assert thin.images[0].length == 256 // 3  # all that it has positions for
        with pytest.raises(InvalidRequestError, match="a grid of up to 100 cells"):
            engine.generate([Prompt(usual.token_ids, [replace(usual.images[0], columns=5)])], PLAIN)


def test_the_text_is_served_without_the_encoder(saved, tmp_path):
    def strip(tensors):
        for name in [name for name in tensors if "visual" in name]:
            del tensors[name]

    model = load(saved("qwen3_5").folder, language_model_only=True)
    assert (model.image_encoder, model.info.vision, model.info.warnings) == (None, None, ())
    edit_weights(shutil.copytree(saved("qwen3_5").folder, tmp_path / "text"), strip)
    info = load(tmp_path / "text").info
    assert info.vision is None
    assert "lack the image encoder's weights" in info.warnings[0]


SIDES = st.integers(1, 9000)


@given(SIDES, SIDES, st.sampled_from([70, 280, 1120, 4096]))
def test_sizes_are_those_of_the_models_own_processors(height, width, tokens):
    qwen = GridLayout(cell=32, least_pixels=1 << 16, most_pixels=tokens << 10, low_detail_tokens=1)
    rows, columns = choose_grid(qwen, height, width, False)
    assert 0 < rows * columns <= tokens
    if max(height, width) <= 200 * min(height, width):
        theirs = smart_resize(height, width, 32, 1 << 16, tokens << 10)
        assert (32 * rows, 32 * columns) == theirs or theirs[0] * theirs[1] > tokens << 10

    gemma = GridLayout(cell=48, least_pixels=None, most_pixels=tokens * 48**2, low_detail_tokens=1)
    rows, columns = choose_grid(gemma, height, width, False)
    theirs = get_aspect_ratio_preserving_size(height, width, 16, 9 * tokens, 3)
    assert (48 * rows, 48 * columns) == theirs

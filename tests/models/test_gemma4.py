"""What is particular to Gemma 4: heads of two sizes, and layers that share keys."""

import pytest
import transformers

from headrace import SamplingParams
from tests.architectures import GEMMA4_SMALL, KINDS, save_case
from tests.models.checks import assert_matches, edit_config, logprobs_of, random_ids, start
from tests.tiny import SIZES


def test_the_text_inside_its_wrapper(tmp_path):
    text = save_case(tmp_path, "gemma4-small")
    config = transformers.Gemma4Config(text_config=SIZES | GEMMA4_SMALL)
    model = transformers.Gemma4ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path)
    assert_matches(start(tmp_path), logprobs_of(model))


def test_heads_of_512_as_published_configurations_state_them(tmp_path):
    model = save_case(tmp_path, "gemma4-experts", global_head_dim=512)
    edit_config(tmp_path, per_layer_config=..., global_head_dim=512, num_global_key_value_heads=1)
    assert_matches(start(tmp_path), logprobs_of(model))


def test_only_layers_with_keys_of_their_own_take_room(tmp_path):
    save_case(tmp_path, "gemma4-small")
    with start(tmp_path, "reference") as engine:
        cache = engine.core.runner.caches.paged
        assert [layer.stop - layer.start for layer in cache.layout.layers] == [256, 512]
        hidden_states = engine.limits.cache_blocks * 16 * 64 * 4
        assert cache.data.nbytes + hidden_states == engine.limits.cache_bytes


@pytest.mark.parametrize("with_draft", [False, True])
async def test_forty_windows_hold_under_a_third_of_the_whole_cache(tmp_path, with_draft):
    """Five layers in six slide, as in the published models."""
    window, layers = 48, {"num_hidden_layers": 6, "layer_types": KINDS[:1] * 4 + KINDS}
    save_case(tmp_path, "gemma4-experts", sliding_window=window, **layers)
    options = {"kv_cache_tokens": 2048, "draft_model": str(tmp_path) if with_draft else None}
    with start(tmp_path, **options) as engine:
        params, held = SamplingParams(max_tokens=20, ignore_eos=True), []
        async for _ in await engine.submit([random_ids(40 * window - 20)], params):
            held.append(engine.stats().used_blocks)
        layout = engine.core.runner.caches.paged.layout
    whole = 40 * window * sum(layer.stop - layer.start for layer in layout.layers)
    assert whole / 6 < max(held) * 16 * layout.token_bytes < whole / 3

"""Quantized checkpoints on several ranks, against transformers on the unpacked weights."""

import pytest

from tests.app.live import wait_until
from tests.models.checks import logprobs_of, save_model, start
from tests.models.gguf_files import convert
from tests.models.quantization.test_models import MIXTRAL, QWEN
from tests.models.quantization.writers import WRITERS, save_quantized
from tests.models.test_gguf import WIDE, q4_k_m
from tests.parallel.test_models import assert_ranks_match, weight_bytes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "model_type", "settings", "size"),
    [
        ("gptq-act-order", "mixtral", MIXTRAL, 2),
        ("fp8-block", "qwen3_moe", QWEN | {"moe_intermediate_size": 64}, 2),
        ("awq", "qwen2", {"tie_word_embeddings": True}, 4),
        ("ct-w4a16-asymmetric", "phi3", {}, 2),
    ],
)
def test_safetensors(followers, tmp_path, name, model_type, settings, size):
    model = save_quantized(tmp_path, WRITERS[name], model_type, **settings)
    assert_ranks_match(tmp_path, logprobs_of(model), size)


def test_gguf_is_cut_within_its_blocks_and_stays_packed(followers, tmp_path):
    model = save_model(tmp_path, "llama", **WIDE)
    path = convert(model, "llama", q4_k_m, {}).write(tmp_path / "model.gguf")
    assert_ranks_match(path, logprobs_of(model), 2, "reference")
    wait_until(lambda: followers)
    with start(path, "reference") as alone:
        share = weight_bytes(followers[0].model) / weight_bytes(alone.core.runner.model)
    assert_ranks_match(path, logprobs_of(model), 4)
    assert share == pytest.approx(0.5, abs=0.03)

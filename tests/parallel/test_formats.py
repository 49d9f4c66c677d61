"""Quantized checkpoints and adapters on several ranks, against transformers and PEFT."""

import pytest

from tests.app.live import wait_until
from tests.lora.adapters import save_adapter
from tests.lora.test_answers import assert_like_peft
from tests.models.checks import logprobs_of, save_model, start
from tests.models.gguf_files import convert
from tests.models.quantization.test_models import MIXTRAL, QWEN
from tests.models.quantization.writers import WRITERS, save_quantized
from tests.models.test_gguf import WIDE, q4_k_m
from tests.models.test_gguf_hybrid import DELTA, EXPERTS, convert_qwen3_5
from tests.models.test_gguf_small_types import save_mixed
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


def test_gguf_in_small_types(followers, tmp_path):
    path, model = save_mixed(tmp_path)
    assert_ranks_match(path, logprobs_of(model), 2)


def test_a_hybrid_from_gguf(followers, tmp_path):
    sizes = DELTA | EXPERTS | {"moe_intermediate_size": 64}
    model = save_model(tmp_path, "qwen3_5_moe_text", **sizes, intermediate_size=...)
    path = convert_qwen3_5(model).write(tmp_path / "model.gguf")
    assert_ranks_match(path, logprobs_of(model), 2)


@pytest.mark.parametrize(
    ("model_type", "settings", "size"), [("llama", {}, 4), ("qwen3_5_text", DELTA, 2)]
)
def test_adapters(followers, tmp_path, model_type, settings, size):
    save_model(base := tmp_path / "base", model_type, **settings)
    adapter = save_adapter(base, tmp_path / "adapter", target_modules="all-linear")
    assert_like_peft(base, adapter, tensor_parallel_size=size, max_num_batched_tokens=128)

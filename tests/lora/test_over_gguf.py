"""An adapter that was trained on transformers' weights, over their GGUF file."""

import pytest

from tests.lora.adapters import adaptable_linears, peft_oracle, save_adapter
from tests.lora.test_answers import generate
from tests.models.checks import assert_agrees, prompts, save_model, start
from tests.models.gguf_files import convert
from tests.models.test_gguf import WIDE, q4_k_m, save_writable
from tests.models.test_gguf_hybrid import DELTA, convert_qwen3_5


@pytest.mark.parametrize(
    ("model_type", "settings", "to_gguf"),
    [
        ("llama", WIDE, lambda model: convert(model, "llama", q4_k_m)),
        ("qwen3_5_text", DELTA, convert_qwen3_5),
    ],
    ids=["rows-reordered", "columns-reordered"],
)
def test_matches_peft(tmp_path, model_type, settings, to_gguf):
    model = save_model(base := tmp_path / "base", model_type, **settings)
    path = to_gguf(model).write(tmp_path / "model.gguf")
    model.save_pretrained(base)  # with the values that the file has kept
    adapter = save_adapter(base, tmp_path / "adapter")
    with start(path, lora_modules={"a": adapter}) as engine:
        adapted, _ = generate(engine, [(prompts()[0], name) for name in ("a", None)])
    assert_agrees(adapted, peft_oracle(base, adapter))


@pytest.mark.parametrize("name", ["deepseek-v3", "nemotron-h", "granite4-experts"])
def test_modules_that_the_converter_cuts_up_or_reorders(tmp_path, name):
    """Nemotron has no RoPE, so only an adapter shows the order of its queries and keys."""
    model = save_writable(base := tmp_path / "base", name)
    path = convert(model).write(tmp_path / "model.gguf")
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=adaptable_linears(model))
    with start(path, lora_modules={"a": adapter}) as engine:
        (adapted,) = generate(engine, [(prompts()[0], "a")])
    assert_agrees(adapted, peft_oracle(base, adapter))

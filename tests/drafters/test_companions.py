"""Drafters that have a checkpoint of their own: Gemma 4's assistant, and DFlash."""

import shutil

import pytest

from tests.drafters.checks import assert_drafts_match
from tests.drafters.gguf_files import convert_assistant, convert_dflash
from tests.models.checks import edit_config, refusal

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("gemma4-unified-assistant", convert_assistant),
        ("qwen3.5-dflash", convert_dflash),
        ("gemma4-dflash-window", convert_dflash),
    ],
)
def test_from_a_gguf_file(saved, tmp_path, name, convert):
    drafted = saved(name)
    file = convert(drafted.folder / "drafter").write(tmp_path / "drafter.gguf")
    assert_drafts_match(drafted.start(draft_model=str(file)), drafted.oracle)


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("gemma4-unified-assistant", {"backbone_hidden_size": 48}, "hidden size is 48, not 64"),
        ("qwen3.5-dflash", {"num_target_layers": 32}, "number of layers is 32"),
        ("qwen3.5-dflash", {"dflash_config": {"target_layer_ids": [0]}}, "mask_token_id"),
        (
            "qwen3.5-dflash",
            {"dflash_config": {"target_layer_ids": [0, 9], "mask_token_id": 1}},
            "target_layer_ids must be from 0 to",
        ),
    ],
)
def test_one_made_for_another_model_is_refused(saved, tmp_path, name, changes, complaint):
    folder = saved(name).folder
    edit_config(shutil.copytree(folder / "drafter", tmp_path / "drafter"), **changes)
    assert complaint in refusal(folder / "model", draft_model=str(tmp_path / "drafter"))


def test_an_assistant_needs_gemma_4(saved, tiny_llama):
    options = saved("gemma4-unified-assistant").options
    assert "made for Gemma 4, not for llama" in refusal(tiny_llama, **options)


@pytest.mark.parametrize("name", ["gemma4-unified-assistant", "qwen3.5-dflash"])
def test_it_cannot_be_served_alone(saved, name):
    assert "give it as --draft-model" in refusal(saved(name).folder / "drafter")

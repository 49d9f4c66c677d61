"""Files that llama.cpp's own converter writes. `LLAMA_CPP` must name a checkout of it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.drafters.cases import DRAFTERS
from tests.drafters.checks import assert_drafts_match
from tests.models.checks import edit_config, start
from tests.models.image_models import PLAIN, assert_close, oracle_for, prompt_with, save_family
from tests.models.inkling import save_published
from tests.models.pictures import noise
from tests.models.test_gguf import WRITABLE, assert_right

CHECKOUT = os.environ.get("LLAMA_CPP")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHECKOUT, reason="LLAMA_CPP is not set")]

NAMES = ["qwen3_5", "qwen4-exp", "gemma4-small", "gemma4", "gemma4-unified"]


def spell_as_published(folder):
    """The converter reads these files itself, and expects what the published ones have."""
    (folder / "merges.txt").write_text("no token")  # a file without any is refused
    path = folder / "config.json"
    text = path.read_text().replace("indexed_attention", "full_attention")
    path.write_text(text.replace("Qwen4Moe", "Qwen4Exp"))
    if json.loads(path.read_text())["model_type"] == "gemma4_unified":
        edit_config(folder, audio_config={"audio_embed_dim": 8})


def command(folder, file):
    return [str(folder), "--outtype", "f32", "--outfile", str(file)]


def run_converter(commands):
    script = Path(__file__).with_name("run_converter.py")
    subprocess.run([sys.executable, script, CHECKOUT, *map(json.dumps, commands)], check=True)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    models, commands = {}, []
    for name in NAMES:
        saved = models[name] = save_family(folder := tmp_path_factory.mktemp(name), name)
        spell_as_published(folder)
        commands.append([*command(folder, folder / "mmproj-F32.gguf"), "--mmproj"])
        commands.append(command(folder, folder / "m-F32.gguf") + ["--no-mtp"] * saved.is_qwen)
    folder = tmp_path_factory.mktemp("inkling2")
    models["inkling2"] = folder, save_published(folder, quantized=False)
    spell_as_published(folder)
    commands.append(command(folder, folder / "m-F32.gguf"))
    run_converter(commands)
    return models


@pytest.fixture(scope="module")
def converted_drafters(tmp_path_factory):
    saved, commands = {}, []
    for name, save in DRAFTERS.items():
        changes = WRITABLE.get(save.args[0], {})
        if "clusters" in save.keywords:  # the converter drops them
            changes = {"clusters": False}
        drafted = saved[name] = save(folder := tmp_path_factory.mktemp("drafted"), **changes)
        spell_as_published(target := folder / "model")
        own = Path(drafted.options.get("draft_model", target))
        for file in target.glob("tokenizer*") if own != target else ():
            shutil.copy(file, own)
        spell_as_published(own)
        commands.append([*command(own, folder / "m.gguf"), "--target-model-dir", str(target)])
    run_converter(commands)
    return saved


@pytest.mark.parametrize("name", NAMES)
def test_text_and_images_match_transformers(converted, name):
    saved, images = converted[name], [noise(0, 120, 60)]
    limit = 80 if saved.is_qwen else 70  # the processor's, which these files do not state
    with start(saved.folder / "m-F32.gguf", max_image_tokens=limit) as engine:
        assert not engine.info.warnings
        (result,) = engine.generate([prompt_with(engine, "See @ here.", images)], PLAIN)
    assert_close(result, oracle_for(saved, images))


def test_inkling_matches_transformers(converted):
    folder, model = converted["inkling2"]
    assert_right(folder / "m-F32.gguf", model)


def test_deepseek_v3_is_written_without_its_head(converted_drafters):
    drafted = converted_drafters["deepseek-mtp"]
    assert_right(drafted.folder / "m.gguf", drafted.model)


@pytest.mark.parametrize("name", [name for name in DRAFTERS if name != "deepseek-mtp"])
def test_drafts_are_the_oracles(converted_drafters, name):
    drafted = converted_drafters[name]
    file = {"draft_model" if drafted.options else "model": str(drafted.folder / "m.gguf")}
    assert_drafts_match(drafted.start(**file), drafted.oracle)

"""Adapters' files: what is refused, and how a served adapter finds its base."""

import dataclasses
import json
import shutil
from contextlib import contextmanager

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.engine.checkpoints.adapters.config import _HONOURED, _NO_SAY, AdapterConfig
from headrace.engine.checkpoints.adapters.files import holds_adapter
from headrace.engine.checkpoints.hub import Repository
from headrace.engine.errors import AdapterError
from tests.lora.adapters import edit_adapter, peft_oracle
from tests.models.checks import (
    GREEDY,
    assert_agrees,
    edit_config,
    random_ids,
    refusal,
    save_model,
    start,
)
from tests.models.mock_hub import mock_hub
from tests.tiny import save_tokenizer

WEIGHTS = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
REFUSED = {
    "use_dora": True,
    "bias": "all",
    "lora_bias": True,
    "modules_to_save": ["lm_head"],
    "trainable_token_indices": [0],
    "target_parameters": ["experts.down_proj"],
    "layer_replication": [[0, 1]],
    "alora_invocation_tokens": [5],
    "use_qalora": True,
    "use_bdlora": {"nblocks": 2},
    "arrow_config": {"top_k": 3},
    "kasa_config": {"beta": 0.1},
    "velora_config": {"num_groups": 2},
    "monteclora_config": {"num_samples": 2},
    "init_lora_weights": "pissa_niter_4",
    "peft_type": "IA3",
    "task_type": "SEQ_CLS",
}


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with start(tiny_llama, enable_lora=True) as engine:
        yield engine


def load_error(engine, folder):
    with pytest.raises(AdapterError) as caught:
        engine.load_adapter("a", folder)
    assert "\n" not in str(caught.value) and not engine.adapters.loaded
    return str(caught.value)


@pytest.mark.parametrize(("field", "value"), [*REFUSED.items(), ("use_next_years_idea", 1)])
def test_what_is_not_honoured_is_refused_by_name(field, value):
    with pytest.raises(AdapterError, match=f"has {field}=.* not supported"):
        AdapterConfig(json.dumps({"r": 4, field: value}).encode())


def test_no_field_of_peft_goes_unconsidered():
    """One that a new PEFT adds is refused, and should be looked at."""
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert fields == {*REFUSED, *_HONOURED, *_NO_SAY}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"r": 0}, "r in adapter_config.json must be a whole number"),
        ({"r": 8}, "has the shape [4, 112], but this model and a rank of 8 imply [8, 112]"),
        ({"r": 32}, "its rank is 32, and max_lora_rank is 16"),
        ({"lora_alpha": float("nan")}, "lora_alpha in adapter_config.json must be a number"),
        ({"lora_alpha": None}, "lora_alpha in adapter_config.json must be a number"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern in adapter_config.json has a bad pattern"),
        ({"alpha_pattern": ["q_proj"]}, "alpha_pattern in adapter_config.json must be an object"),
        ({"target_modules": ["c_attn"]}, "no weights for any of its target_modules"),
    ],
)
def test_a_config_that_does_not_fit(engine, adapter, changes, cause):
    edit_adapter(adapter, **changes)
    assert cause in load_error(engine, adapter)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "q_proj.lora_B is missing"),
        ({f"{QUERY}.lora_A.weight": torch.full((4, 64), torch.inf)}, "finite floats"),
        ({f"{QUERY}.lora_A.weight": torch.zeros(4, 64, dtype=torch.int8)}, "finite floats"),
        ({f"{QUERY}.lora_magnitude_vector": torch.zeros(64)}, "lora_magnitude_vector"),
        ({"base_model.model.lm_head.base_layer.weight": torch.ones(259, 64)}, "not this model's"),
        ({"base_model.model.lm_head.base_layer.weight": torch.ones(260, 64)}, "not this model's"),
        ({f"{QUERY}.lora_A.weight".replace(".0.", ".2."): torch.zeros(4, 64)}, "layers.2"),
    ],
)
def test_weights_that_do_not_fit(engine, adapter, changes, cause):
    weights = load_file(adapter / WEIGHTS) | changes
    save_file({k: v.clone() for k, v in weights.items() if v is not None}, adapter / "new")
    (adapter / "new").replace(adapter / WEIGHTS)
    edit_adapter(adapter, target_modules=".*")
    assert cause in load_error(engine, adapter)


def test_broken_files(engine, adapter):
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    assert "corrupt or cut short" in load_error(engine, adapter)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    assert "only weights in safetensors" in load_error(engine, adapter)
    (adapter / "adapter_config.json").write_text('{"r": ')
    assert "is not JSON" in load_error(engine, adapter)
    assert "there is no adapter_config.json" in load_error(engine, adapter.parent)


def test_a_config_as_windows_saves_it_and_a_tower_that_is_not_served(engine, adapters, adapter):
    config = adapter / "adapter_config.json"
    edit_adapter(adapter, target_modules=".*_proj")
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    weights = {k: v.clone() for k, v in load_file(adapter / WEIGHTS).items()}
    weights["base_model.model.model.vision_tower.q_proj.lora_A.weight"] = torch.zeros(4, 9)
    wrapped = {k.replace(".layers.", ".language_model.layers."): v for k, v in weights.items()}
    save_file(wrapped, adapter / WEIGHTS)
    engine.load_adapter("a", adapter)
    engine.load_adapter("b", adapters["all"])
    assert engine.adapters.loaded["a"].digest == engine.adapters.loaded["b"].digest
    engine.unload_adapter("a")
    engine.unload_adapter("b")


def test_a_start_that_cannot_work_says_why(tiny_llama, adapter, tmp_path):
    modules = {"a": adapter}
    assert "rank is 4, and max_lora_rank is 2" in refusal(adapter, max_lora_rank=2)
    assert "not a folder" in refusal(tiny_llama, lora_dir=tmp_path / "absent")
    save_model(tmp_path / "gpt2", "gpt2", n_inner=32)
    assert "need a model on the tuned path" in refusal(tmp_path / "gpt2", lora_modules=modules)
    edit_adapter(adapter, base_model_name_or_path=None)
    assert "names no base" in refusal(adapter)
    edit_adapter(adapter, base_model_name_or_path="/trainer/runs/base")
    assert "its base is not at hand (/trainer/runs/base is neither" in refusal(adapter)
    edit_adapter(adapter, use_dora=True)  # found before the model is looked for
    assert "adapter a cannot be served" in refusal(tmp_path / "absent", lora_modules=modules)
    with start(tiny_llama) as engine, pytest.raises(AdapterError, match="enable_lora"):
        engine.load_adapter("a", adapter)


def assert_serves(engine, oracle):
    with engine:
        assert_agrees(engine.generate([random_ids(20)], GREEDY)[0], oracle)


def test_a_served_adapter_finds_its_base_and_brings_its_own_template(tiny_llama, adapter):
    save_tokenizer(adapter, chat_template="tuned")
    assert_serves(engine := start(adapter), peft_oracle(tiny_llama, adapter))
    assert engine.tokenizer.pretrained.chat_template == "tuned"


def test_an_adapter_on_a_bitsandbytes_base_is_told_a_way_that_works(tiny_llama, adapter, tmp_path):
    oracle, plain = peft_oracle(tiny_llama, adapter), shutil.copytree(tiny_llama, tmp_path / "m")
    copy = shutil.copytree(tiny_llama, tmp_path / "m-unsloth-bnb-4bit")
    edit_config(copy, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    edit_adapter(adapter, base_model_name_or_path=str(copy))
    save_tokenizer(adapter, chat_template="tuned")
    command = f"`headrace serve {plain} --lora-modules tuned={adapter} --tokenizer {adapter}`"
    assert command in refusal(adapter)
    with start(plain, lora_modules={"tuned": adapter}, tokenizer=str(adapter)) as engine:
        params = dataclasses.replace(GREEDY, adapter="tuned")
        assert_agrees(engine.generate([random_ids(20)], params)[0], oracle)


def test_an_adapter_beside_full_weights_needs_a_choice(tiny_llama, adapter):
    oracle = peft_oracle(tiny_llama, adapter)
    edit_adapter(adapter, base_model_name_or_path="/no/longer/there")
    shutil.copytree(tiny_llama, adapter, dirs_exist_ok=True)
    for choice in ("apply", "ignore"):
        assert f"`headrace serve {adapter} --bundled-adapter {choice}`" in refusal(adapter)
    assert_serves(start(adapter, bundled_adapter="apply"), oracle)
    assert not start(adapter, bundled_adapter="ignore").adapters.slots
    (adapter / WEIGHTS).unlink()  # what a merge leaves behind
    assert not start(adapter).adapters.slots


@pytest.fixture
def hub_at(monkeypatch):
    @contextmanager
    def serve(folder):
        with mock_hub(folder) as hub:
            template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
            monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
            yield hub

    return serve


def test_that_choice_comes_before_the_download(tiny_llama, adapter, tmp_path, hub_at):
    shutil.copytree(tiny_llama, adapter, dirs_exist_ok=True)
    with hub_at(adapter) as hub:
        assert "--bundled-adapter" in refusal("owner/model", download_dir=tmp_path / "cache")
    assert "model.safetensors" not in hub.downloaded


def test_an_adapter_from_the_hub_is_fetched_once(tiny_llama, adapter, tmp_path, hub_at):
    oracle, cache = peft_oracle(tiny_llama, adapter), {"download_dir": tmp_path / "cache"}
    with hub_at(adapter) as hub:
        assert_serves(start("owner/model", **cache), oracle)
        hub.asked.clear()
        engine = start("owner/model", lora_modules={"a": "owner/model"}, **cache)
        assert engine.adapters.loaded["a"].source == "owner/model"
        assert hub.asked == []


def test_the_hub_is_asked_only_once_whether_a_model_is_an_adapter(tmp_path, hub_at):
    with hub_at(tmp_path) as hub:
        for name in ("owner/model", "owner/model", "model.gguf"):
            assert not holds_adapter(Repository(name, cache=tmp_path / "cache"))
        assert hub.asked == ["adapter_config.json"]

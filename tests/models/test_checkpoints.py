"""Finding, fetching and reading a model's files, and saying in one line what is wrong with them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from headrace.engine.checkpoints.hub import Repository
from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.models import loader
from tests.models.checks import edit_config, load, refusal, save_model, start
from tests.tiny import EOS, save_llama, save_tokenizer


@pytest.mark.parametrize("mirror", [False, True])
def test_shards_are_fetched_by_name_and_then_come_from_the_cache(hub, folder, capsys, mirror):
    (folder / "model.safetensors").unlink()
    save_llama(folder.parent / "whole").save_pretrained(folder, max_shard_size="200KB")
    (folder / "modeling_remote.py").write_text("raise SystemExit")
    if mirror:
        hub.absent = {}
    fetched = load("owner/model").info.folder
    wanted = {path.name for path in folder.iterdir()} - {"modeling_remote.py"}
    assert {path.name for path in fetched.iterdir()} == wanted
    assert "model-00002-of-00003.safetensors (2 of 3)" in capsys.readouterr().err

    hub.asked.clear()
    assert load("owner/model").info.folder == fetched
    assert hub.asked == []

    (fetched / "model-00003-of-00003.safetensors").unlink()  # as if it had been interrupted
    load("owner/model")
    assert "model-00003-of-00003.safetensors" in hub.asked


def test_an_encoder_cached_without_its_pooling_gets_it(hub, folder):
    edit_config(folder, architectures=["BertModel"])
    hub.absent = {}
    cached = Repository("owner/model").locate(vet=lambda _: None)
    Repository("owner/model").fetch_weights(cached)
    (folder / "modules.json").write_text(json.dumps([{"type": "st.Pooling", "path": "1_Pooling"}]))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text("{}")
    for _ in ("without modules.json", "with it, but without what it names"):
        assert Repository("owner/model").locate(vet=lambda _: None) == cached
        assert (cached / "1_Pooling/config.json").exists()
        (cached / "1_Pooling/config.json").unlink()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("owner/typo", "owner/typo is neither a folder nor a model on the hub"),
        ("owner/gated", "owner/gated is gated: accept its terms on the hub, and set HF_TOKEN"),
        ("./no/such/folder", "./no/such/folder is neither a folder nor a hub id"),
        ("", "is neither a folder nor a hub id"),
    ],
)
def test_a_wrong_name(hub, name, cause):
    assert cause in refusal(name)


def test_no_network_and_no_cache(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "not cached, and the hub cannot be reached" in refusal("owner/model")


def test_a_repository_in_another_format(hub, folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "only weights in safetensors" in refusal("owner/model")
    assert "pytorch_model.bin" not in hub.asked


def test_a_scheme_that_we_lack_is_refused_before_its_weights_are_fetched(hub, folder):
    edit_config(folder, quantization_config={"quant_method": "hqq"})
    assert "quantized with hqq" in refusal("owner/model")
    assert set(hub.asked) == {"adapter_config.json", "config.json"}


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:40], "config.json cannot be read as JSON"),
        ("config.json", lambda _: b"[]", "has no config.json that names a model_type"),
        ("generation_config.json", lambda _: b"{", "generation_config.json cannot be read"),
        ("model.safetensors", None, "model.safetensors is missing"),
        ("model.safetensors", lambda data: data[:-9], "model.safetensors is corrupt or cut short"),
        ("model.safetensors", lambda _: b"version https://git-lfs", "is corrupt or cut short"),
        ("tokenizer.json", None, "there is no tokenizer.json"),
        ("tokenizer.json", lambda data: data[:99], "the tokenizer in"),
    ],
)
def test_a_damaged_or_missing_file(folder, name, damage, cause):
    path = folder / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intermediate_size": 96}, "has the shape [112, 64], but config.json implies [96, 64]"),
        ({"num_hidden_layers": 3}, "no weight named model.layers.2."),
        ({"num_hidden_layers": 1}, "more layers than the 1 in config.json"),
        ({"num_attention_heads": "four"}, "num_attention_heads must be a whole number"),
        ({"num_key_value_heads": 3}, "not a multiple of num_key_value_heads"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral' is not supported"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "'low_freq_factor' is missing"),
        ({"model_type": "novel"}, "does not know it"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}, "needs remote code"),
    ],
)
def test_a_configuration_that_does_not_fit(folder, changes, cause):
    edit_config(folder, **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize("model_type", ["llama", "phi"])  # one on each path
def test_integer_weights(tmp_path, model_type):
    save_model(tmp_path, model_type)
    path, name = tmp_path / "model.safetensors", "model.layers.1.self_attn.k_proj.weight"
    weights = {key: weight.clone() for key, weight in load_file(path).items()}
    save_file(weights | {name: weights[name].to(torch.int8)}, path)
    assert f"{name} is quantized (I8)" in refusal(tmp_path)


def test_an_index_cannot_point_outside_the_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {"lm_head.weight": "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "names a file outside its folder" in refusal(folder)


def test_too_little_memory(folder, monkeypatch):
    monkeypatch.setattr(loader, "available_memory", lambda: 1000)
    assert "not enough memory: the weights" in refusal(folder)


@pytest.mark.parametrize("has_json", [True, False])
def test_a_tokenizers_remote_code_neither_runs_nor_prompts(folder, monkeypatch, has_json):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it prompted"))
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    edit_config(folder, model_type="ouro", auto_map={"AutoConfig": "remote.Config"})
    if not has_json:
        Tokenizer(folder).backend.model.save(str(folder))
        (folder / "tokenizer.json").unlink()
    remote = {"tokenizer_class": "GPT2Tokenizer", "auto_map": {"AutoTokenizer": ["remote.T", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(remote))
    tokenizer = Tokenizer(folder)
    assert tokenizer.decode(tokenizer.encode("plain text")) == "plain text"


def test_the_end_of_the_assistants_turn_ends_generation(folder):
    save_tokenizer(folder, "{% for m in messages %}{{ m.content }}\n<|endoftext|>{% endfor %}")
    with start(folder) as engine:
        assert engine.info.eos_token_ids == {EOS, 0}
    tokenizer = Tokenizer(folder)
    assert tokenizer.end_token_ids("{{ messages[-1].content }}<|im_start|>") == {EOS, 1}
    assert tokenizer.end_token_ids("{{ messages[-1].content }} text <|im_start|>") == {EOS}
    assert tokenizer.end_token_ids("{{ raise_exception('no') }}") == {EOS}


def test_special_tokens_and_a_template_from_older_files(folder):
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ eos_token }}"}))
    render = Tokenizer(folder).pretrained.apply_chat_template
    assert render([{"role": "user", "content": ""}], tokenize=False) == "<|im_end|>"


def run_fresh(script, *arguments):
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout


def test_the_tuned_path_imports_none_of_transformers_slow_parts(tiny_llama):
    script = (
        "import sys; from headrace import Engine; Engine(sys.argv[1], device='cpu').close();"
        "print(*sys.modules)"
    )
    slow = {"torch._dynamo", "transformers.configuration_utils", "transformers.modeling_utils"}
    assert slow.isdisjoint(run_fresh(script, tiny_llama).split())


def test_the_gateway_does_not_import_torch():
    modules = ", ".join(
        f"headrace.app.process.{name}" for name in ("launch", "announce", "service")
    )
    assert "torch" not in run_fresh(f"import sys, {modules}; print(*sys.modules)").split()


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    (line,) = (line for line in lines if line.startswith(field))
    return int(line.split()[1]) << 10


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux")
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", {}), ("phi", {}), ("mixtral", {"intermediate_size": 256, "num_local_experts": 4})],
)
def test_loading_never_holds_two_copies(tmp_path, model_type, settings):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 12} | settings
    model = save_model(tmp_path, model_type, **sizes)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    load(tmp_path)
    assert resident("VmHWM") - before < 1.5 * 4 * model.num_parameters()

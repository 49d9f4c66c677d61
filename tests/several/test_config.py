"""`models:` in the --config file, and llama-server's flags."""

import shlex

import pytest
from typer.testing import CliRunner

from headrace.app.cli import cli


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(line="", config=None, encoding="utf-8"):
        launched, arguments = [], ["serve", *shlex.split(line)]
        monkeypatch.setattr(
            "headrace.app.process.launch.launch", lambda own, models: launched.append((own, models))
        )
        if config:
            (tmp_path / "c.yaml").write_bytes(config.encode(encoding))
            arguments += ["--config", str(tmp_path / "c.yaml")]
        result = CliRunner().invoke(cli, arguments)
        result.settings, result.models = launched[0] if launched else (None, None)
        return result

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_models_own_flags_outweigh_the_command_line_and_the_file(run, encoding):
    config = """\r
max-model-len: 2K\r
max-wait: 5\r
models:\r
  chat: {model: owner/name, max-model-len: 8K, revision: 0123, model_aliases: [gpt-4o]}\r
  "1.10": owner/other\r
  late: {model: owner/third, load: on-demand, enable-prefix-caching: false}\r
"""
    result = run("--max-model-len 4K --port 1", config, encoding)
    assert result.settings.port == 1, result.output
    assert [(m.name, m.model, m.max_model_len, m.max_wait, m.load) for m in result.models] == [
        ("chat", "owner/name", 8192, 5, "at-start"),
        ("1.10", "owner/other", 4096, 5, "at-start"),
        ("late", "owner/third", 4096, 5, "on-demand"),
    ]
    chat, _, late = result.models
    assert (chat.revision, chat.model_aliases, late.enable_prefix_caching) == (
        "0123",
        ("gpt-4o",),
        False,
    )


def test_models_can_share_flags_through_an_anchor(run):
    result = run(
        config="models: {a: &usual {model: o/a, revision: 0123}, b: {<<: *usual, model: o/b}}"
    )
    assert [(m.model, m.revision) for m in result.models] == [("o/a", "0123"), ("o/b", "0123")]


def test_each_models_disk_cache_is_a_folder_within_the_one_named(run, tmp_path):
    result = run(f"--kv-cache-dir {tmp_path}", "models: {../a: o/a, b: o/b}")
    folders = [model.kv_cache_dir for model in result.models]
    assert folders == [tmp_path / "model-..%2Fa", tmp_path / "model-b"]


@pytest.mark.parametrize(
    ("entry", "key"),
    [
        ("{model: o/n, max-modle-len: 8K}", "max-modle-len (did you mean --max-model-len?)"),
        ("{model: o/n, max-model-len: long}", "max-model-len must be a number"),
        ("{model: o/n, max-model-len: 0}", "max_model_len must be above 0"),
        ("{model: o/n, load: lazily}", "load must be one of at-start, on-demand"),
        ("{model: o/n, port: 1}", "port is for the whole server"),
        ("{model: o/n, dry-run: true}", "dry-run is for the whole server"),
        ("{model: o/n, served-model-name: x}", "served-model-name"),
        ("{model: o/n, tensor-parallel-size: 2}", "tensor-parallel-size"),
        ("{model: o/n, model-aliases: chat}", "chat, in model-aliases, is also a name of chat"),
        ("{model: o/n, lora-modules: chat=x}", "chat, in lora-modules"),
        ("{model: [o/n, o/m]}", "give one model"),
        ("{max-model-len: 8K}", "the key model"),
        ("[o/n]", "a mapping of flags"),
        ("", "a mapping of flags"),
        ("o/n\n  embed: o/m", "two models have this name"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_model_and_the_key(run, entry, key):
    result = run(config=f"models:\n  chat: o/c\n  embed: {entry}\n")
    (line,) = result.output.splitlines()
    assert result.exit_code == 1
    assert line.startswith("error: models: embed: ")
    assert key in line


@pytest.mark.parametrize(
    ("line", "config", "cause"),
    [
        ("", "models: [o/a]", "a line like `chat: {model: owner/name}`"),
        ("", "models:", "a line like `chat: {model: owner/name}`"),
        ("", "models: {1.10: o/a}", "models: 1.10: its name must be text"),
        ("o/b", "models: {a: o/a}", "model goes under a model's name"),
        ("--no-engine-process", "models: {a: o/a}", "--no-engine-process"),
        ("o/b --load on-demand", None, "need `models:`"),
        ("o/b --max-memory-gib 4", None, "need `models:`"),
        ("o/b -ngl 20", None, "--n-cpu-moe"),
        ("o/b -ctk q8_0", None, "--kv-cache-dtype"),
        ("o/b --temp 0.7", None, "--override-generation-config"),
    ],
)
def test_other_mistakes_are_one_line_too(run, line, config, cause):
    result = run(line, config)
    (printed,) = result.output.splitlines()
    assert (result.exit_code, cause in printed) == (1, True), printed


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-m a.gguf -c 8192 -ngl 99", {"model": "a.gguf", "max_model_len": 8192, "device": "auto"}),
        ("-fa o/r -md d.gguf", {"model": "o/r", "draft_model": "d.gguf"}),
        ("-hf o/r:Q4_K_M -c 0 --jinja", {"model": "o/r:Q4_K_M", "max_model_len": None}),
        ("--n-gpu-layers 0 --ctx-size 4096 -m a.gguf", {"device": "cpu", "max_model_len": 4096}),
        ("-m a -np 4 -t 2 -fa on -a b", {"max_num_seqs": 4, "threads": 2, "name": "b"}),
    ],
)
def test_llama_servers_flags_are_understood(run, line, expected):
    result = run(line)
    assert {name: getattr(result.settings, name) for name in expected} == expected, result.output


def test_an_unknown_short_flag_is_not_taken_for_a_known_one_with_a_value(run):
    assert "there is no flag -tb" in run("o/b -tb 8").output

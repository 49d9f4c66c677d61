"""Command lines as vLLM's users write them."""

import re
import shlex
from dataclasses import fields

import pytest
from typer.testing import CliRunner

from headrace.app.cli import cli
from headrace.app.flags import vllm
from headrace.app.settings import Settings
from tests.app.test_settings import ROOT, flag


@pytest.fixture
def run(monkeypatch):
    """The result has `settings`, if the server would have started."""

    def run(line, **variables):
        launched = []
        monkeypatch.setattr(
            "headrace.app.process.launch.launch", lambda own, models: launched.append(own)
        )
        result = CliRunner().invoke(cli, ["serve", *shlex.split(line)], env=variables)
        result.settings = launched[0] if launched else None
        return result

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model m", {}),
        ("--port 1 --model=m", {"port": 1}),
        ("m --served-model-name a b", {"served_model_name": "a", "model_aliases": ("b",)}),
        ("--served-model-name a b m", {"served_model_name": "a", "model_aliases": ("b",)}),
        ("--served-model-name a b --model m", {"served_model_name": "a", "model_aliases": ("b",)}),
        ("--served-model-name a m", {"served_model_name": "a"}),
        ("--served-model-name a m --api-key k", {"served_model_name": "a", "api_key": "k"}),
        ("--served-model-name a,b --port 1 m", {"served_model_name": "a,b", "port": 1}),
        ("--api-key --not_a_flag m", {"api_key": "--not_a_flag"}),
        ("--enforce-eager -- m", {"enforce_eager": True}),
        ("m --max-model-len 32k", {"max_model_len": 32000}),
        ("m --max_model_len=32K", {"max_model_len": 32768}),
        ("m --max-num-batched-tokens 4.1k", {"max_num_batched_tokens": 4100}),
        ("m --max-body-bytes 1M", {"max_body_bytes": 1 << 20}),
        ("m --max-model-len auto", {}),
        ("m --max-model-len -1", {}),
        ("m -tp 4", {"tensor_parallel_size": 4}),
        ("m -tp=2", {"tensor_parallel_size": 2}),
        ("m --language-model-only", {"language_model_only": True}),
        ("m --logprobs-mode processed_logprobs", {"logprobs_mode": "processed_logprobs"}),
        ("m --return-tokens-as-token-ids", {"return_tokens_as_token_ids": True}),
        ("m --port 1 --enforce-eager --port 2 --no-enforce-eager", {"port": 2}),
        ("m --model-aliases a --model-aliases b,c", {"model_aliases": ("a", "b", "c")}),
        ("m -qfp8", {"quantization": "fp8"}),
        ("m --dtype half", {"dtype": "half"}),
        ("-tp 1 --enable-chunked-prefill m --no-enable-lora --load-format=auto", {}),
        ("m --no-enable_prefix_caching", {"enable_prefix_caching": False}),
        ("m --allowed-origins '[\"*\"]'", {"allowed_origins": ("*",)}),
        ("m --allowed-media-domains a b", {"allowed_media_domains": ("a", "b")}),
        ("m --limit-mm-per-prompt.image 4", {"max_images": 4}),
        ("m --limit-mm-per-prompt image=4,video=0", {"max_images": 4}),
        ("m --uvicorn-log-level warning", {"log_level": "warning"}),
        ("m --kv-offloading-backend native --kv-offloading-size 8", {"kv_offload_gib": 8}),
        (
            f"m --kv-transfer-config.kv_role kv_producer --kv-transfer-secret {'s' * 16}",
            {"kv_role": "prefill", "kv_transfer_secret": "s" * 16},
        ),
        ("m --speculative-model d", {"draft_model": "d"}),
        (
            """m --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'""",
            {"speculative": "mtp", "num_speculative_tokens": 3},
        ),
        ("m --speculative-config.method qwen3_next_mtp", {"speculative": "mtp"}),
        (
            """m --speculative-config '{"method": "dflash", "model": "owner/draft"}'""",
            {"draft_model": "owner/draft"},
        ),
        ("m --speculative none", {"speculative": "none"}),
        (
            """m --speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'""",
            {"speculative": "ngram", "num_speculative_tokens": 3},
        ),
        (
            """m --rope-scaling '{"factor": 4}' --hf-overrides '{"a": 1}' --hf-overrides.b.c_d x""",
            {"hf_overrides": {"rope_scaling": {"factor": 4}, "a": 1, "b": {"c_d": "x"}}},
        ),
    ],
)
def test_what_a_line_means(run, line, expected):
    result = run(line)
    assert (result.output, result.settings) == ("", Settings(model="m", **expected))


def test_a_checkpoints_own_format_is_accepted_with_a_note(run):
    result = run("m -q awq_marlin --load-format gguf")
    assert result.settings == Settings(model="m")
    assert "--quantization awq_marlin has no effect" in result.stderr


def test_a_recipe_for_a_hybrid_model_starts(run):
    line = "-O3 m --enable-prefix-caching --mamba-cache-mode align --mm-processor-cache-type shm"
    result = run(f"{line} -cc.mode=3 -cc.backend eager --language-model-only")
    assert result.settings == Settings(model="m", language_model_only=True)
    assert "--mamba-cache-mode has no effect" in result.stderr


def test_a_variable_is_read_only_if_no_flag_overrides_it(run):
    assert run("m --port 1", HEADRACE_PORT="tcp://a").settings == Settings(model="m", port=1)
    assert "HEADRACE_PORT must be a whole number" in run("m", HEADRACE_PORT="tcp://a").stderr


def test_remote_code_is_accepted_with_a_note(run):
    result = run("--trust-remote-code m")
    assert result.settings == Settings(model="m")
    assert (
        result.stderr
        == "note: --trust-remote-code has no effect: a model's own code is never run\n"
    )


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("-pp 4", 1, "--pipeline-parallel-size 4 is not supported: use --tensor-parallel-size"),
        ("--logits-processors a b -pp 2", 1, "--logits-processors .* --pipeline-parallel"),
        ("--quantization bitsandbytes", 1, "bitsandbytes is not supported: use int8 or fp8"),
        ("--logprobs-mode raw_logits", 1, "use raw_logprobs or processed_logprobs"),
        ("--kv-cache-dtype fp8_e5m2", 1, "use fp8"),
        ("--api-key sk-one sk-two", 1, "a file for --keys"),
        ("--hf-token sk-one", 1, "set HF_TOKEN"),
        ("--speculative-config.method eagle", 1, "the method eagle is not supported"),
        ("--hf-overrides {a:1}", 1, "--hf-overrides must be a JSON object"),
        ("--config nowhere.yaml", 1, "nowhere.yaml cannot be read"),
        ("--root-path llm", 1, "root_path must be a path like /llm"),
        ("--max-modle-len 5", 2, r"did you mean --max-model-len\?"),
        ("--trust-anything", 2, "there is no flag --trust-anything$"),
        ("--port", 2, "--port needs a value"),
    ],
)
def test_what_we_lack_is_said_in_one_line(run, line, status, said):
    result = run(f"m {line}")
    (error,) = result.stderr.splitlines()
    assert (result.exit_code, result.settings) == (status, None)
    assert re.match(f"error: .*{said}", error)
    assert "sk-one" not in error


@pytest.mark.parametrize(
    "line", ["--max-model-len 1.5K", "--block-size auto", "a b", "a --model b"]
)
def test_a_wrong_value_gets_the_usage(run, line):
    result = run(line)
    assert (result.exit_code, "Usage:" in result.stderr) == (2, True)


CONFIG = """# Für alle
model: filed
port: 1
max_model_len: 4K
served-model-name: [a, b]
allowed-media-domains: [x, y]
enable-prefix-caching: false
enforce-eager: true
trust-remote-code: false
tensor-parallel-size: 1
revision:
hf-overrides: {rope_scaling: {factor: 2.0}}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_lies_between_the_variables_and_the_line(run, tmp_path, encoding):
    (path := tmp_path / "config.yaml").write_text(CONFIG, encoding, newline="\r\n")
    filed = {"model": "filed", "port": 1, "max_model_len": 4096, "enforce_eager": True}
    filed |= {"served_model_name": "a", "model_aliases": ("b",), "enable_prefix_caching": False}
    filed |= {"allowed_media_domains": ("x", "y"), "hf_overrides": {"rope_scaling": {"factor": 2}}}
    assert run(f"--config {path}", HEADRACE_PORT="2").settings == Settings(**filed)
    typed = {"model": "m", "port": 3, "enforce_eager": False}
    typed |= {"served_model_name": "c", "model_aliases": ()}
    result = run(f"m --port 3 --no-enforce-eager --config {path} --served-model-name c")
    assert result.settings == Settings(**filed | typed)


def test_text_in_a_config_file_stays_as_it_was_written(run, tmp_path):
    (path := tmp_path / "config.yaml").write_text("api-key: 0123\nserved-model-name: [1.10, 1:30]")
    expected = {"api_key": "0123", "served_model_name": "1.10", "model_aliases": ("1:30",)}
    assert run(f"m --config {path}").settings == Settings(model="m", **expected)


def test_a_repeated_flag_never_ends_in_the_model(run):
    settings = run(
        "--allowed-media-domains a --allowed-media-domains b", HEADRACE_MODEL="m"
    ).settings
    assert settings == Settings(model="m", allowed_media_domains=("a", "b"))


def test_a_list_in_a_config_file_never_ends_in_the_model(run, tmp_path):
    (path := tmp_path / "config.yaml").write_text("served-model-name: [a, b]")
    settings = run(f"--config {path}", HEADRACE_MODEL="m").settings
    assert settings == Settings(model="m", served_model_name="a", model_aliases=("b",))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("port: 1\napi-key: sk-one: x", "not valid YAML, at line 2"),
        ("- port", "must have a line like"),
        ("prot: 1", "there is no flag --prot"),
        ("enforce-eager: maybe", "--enforce-eager takes no value"),
    ],
)
def test_a_wrong_config_file(run, tmp_path, text, said):
    (path := tmp_path / "config.yaml").write_text(text)
    (error,) = run(f"--config {path}").stderr.splitlines()
    assert (said in error, "sk-one" in error) == (True, False)


def test_help_fits_80_columns_with_every_name_whole(run):
    text = run("m -tp 8 -h", COLUMNS="80").stdout
    assert max(map(len, text.splitlines())) <= 80
    assert {flag(field.name) for field in fields(Settings)} - {"MODEL"} <= set(text.split())
    for command in ([], ["bench"]):
        assert CliRunner().invoke(cli, [*command, "-h"]).exit_code == 0


def test_the_manual_and_the_advice_name_only_flags_that_exist():
    page = (ROOT / "docs/switching.md").read_text("utf-8").partition("## From llama-server")[0]
    source = (ROOT / "app/flags/vllm.py").read_text("utf-8")
    ours = {flag(field.name) for field in fields(Settings)} | {"--model", "--config"}
    theirs = {flag.name for flag in vllm.foreign_flags()}
    named = set(re.findall(r"--[a-z][a-z0-9_-]+", page + source))
    named = {name.replace("_", "-") for name in named} - {"--no-"}
    assert not {n for n in named if n.replace("--no-", "--") not in ours and n not in theirs}

import json
import re
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

from headrace.app.cli import cli
from headrace.app.gateway.keys import Keyring
from headrace.app.http.listener import bind, check_exposure
from headrace.app.process.announce import ready_message
from headrace.app.settings import Settings
from headrace.engine.errors import StartupError

ROOT = Path(__file__).parents[2]

# A value other than the default, where adding 1 to the default does not give one.
VALUES = {
    "backend": "reference",
    "dtype": "float32",
    "quantization": "int8",
    "kv_cache_dtype": "fp8",
    "speculative": "ngram",
    "load": "on-demand",
    "loop_kv": "shared",
    "log_level": "error",
    "logprobs_mode": "processed_logprobs",
    "gpu_memory_utilization": 0.5,
    "early_exit_threshold": 0.5,
    "kv_role": "decode",
    "kv_cache_dir": Path("blocks"),
    "data_dir": Path("data"),
    "download_dir": Path("models"),
    "ssl_certfile": Path("cert.pem"),
    "ssl_keyfile": Path("key.pem"),
    "root_path": "/llm",
    "model_aliases": ("a", "b"),
    "hf_overrides": {"rope_theta": 5},
    "default_chat_template_kwargs": {"rope_theta": 5},
    "override_generation_config": {"top_k": 5},
    "lora_modules": {"a": "b"},
    "lora_dir": Path("adapters"),
    "bundled_adapter": "apply",
    "keys": Path("keys.toml"),
    "allowed_origins": ("https://a.example", "http://b.example:81"),
    "allowed_media_domains": ("a.example", "b.example"),
}


def other_value(field):
    if field.name in VALUES:
        return VALUES[field.name]
    if field.type is bool:
        return not field.default
    return "other" if field.type in (str, str | None) else (field.default or 0) + 1


def flag(name):
    return "MODEL" if name == "model" else "--" + name.replace("_", "-")


@pytest.fixture
def parse(monkeypatch):
    def parse(*arguments, **variables):
        launched = []
        monkeypatch.setattr(
            "headrace.app.process.launch.launch", lambda own, models: launched.append(own)
        )
        result = CliRunner().invoke(cli, ["serve", *arguments], env=variables)
        assert result.exit_code == 0, result.output
        return launched[0]

    return parse


@pytest.mark.parametrize("field", fields(Settings), ids=lambda field: field.name)
def test_every_setting_is_a_flag_and_a_variable(parse, monkeypatch, tmp_path, field):
    value = other_value(field)
    if field.name in ("load", "max_memory_gib"):
        (tmp_path / "models.yaml").write_text("models: {chat: owner/name}")
        parse = partial(parse, "--config", str(tmp_path / "models.yaml"))
    text = ", ".join(value) if isinstance(value, tuple) else str(value)
    text = json.dumps(value) if isinstance(value, dict) else text
    arguments = [text] if field.name == "model" else [flag(field.name), text]
    if isinstance(value, bool):
        arguments = [flag(field.name if value else f"no_{field.name}")]
    needed = {"kv_transfer_secret": "s" * 16} if field.name == "kv_role" else {}
    for name, given in needed.items():
        monkeypatch.setenv(f"HEADRACE_{name.upper()}", given)
    expected = Settings(**{field.name: value}, **needed)
    assert parse(*arguments) == parse(**{f"HEADRACE_{field.name.upper()}": text}) == expected


def test_the_manual_lists_every_flag_and_variable_with_its_default():
    page = (ROOT / "docs/configuration.md").read_text("utf-8")
    rows = re.findall(r"^\| `(MODEL|--[\w-]+)` \| `(\w+)` \| (.+?) \|", page, re.MULTILINE)
    listed = {name: (variable, default) for name, variable, default in rows}
    assert listed.keys() == {flag(field.name) for field in fields(Settings)}
    for field in fields(Settings):
        variable, default = listed[flag(field.name)]
        assert variable == f"HEADRACE_{field.name.upper()}"
        if isinstance(field.default, bool):
            assert default == ("on" if field.default else "off")
        elif field.default:
            assert re.match(f"`{re.escape(str(field.default).removesuffix('.0'))}`", default)
    sources = [*ROOT.glob("app/**/*.py"), *ROOT.glob("engine/**/*.py")]
    named = re.findall(r'"(HEADRACE_[A-Z_]+)"', "".join(s.read_text("utf-8") for s in sources))
    assert not {variable for variable in named if f"`{variable}`" not in page}


@pytest.mark.parametrize(
    "given",
    [
        {"port": 65536},
        {"max_n": 0},
        {"drain_timeout": -1},
        {"client_timeout": float("nan")},
        {"allowed_origins": ("app.example",)},
        {"allowed_origins": ("https://app.example/",)},
        {"allowed_origins": ("https://*.example",)},
        {"allowed_origins": ('["*"]',)},
    ],
)
def test_a_value_that_cannot_work_stops_the_start(given):
    with pytest.raises(StartupError, match=next(iter(given))):
        Settings(**given)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "server.example"])
def test_serving_other_machines_needs_a_key_or_the_flag_that_allows_none(host):
    with pytest.raises(StartupError, match=r"--api-key.*--keys.*--allow-no-key"):
        check_exposure(Settings(host=host, grpc_port=0, grpc_trust_router=True))
    for way in ({"api_key": "k"}, {"keys": Path("keys.toml")}, {"allow_no_key": True}):
        check_exposure(Settings(host=host, **way))


def test_the_port_is_not_taken_before_that_check(monkeypatch):
    monkeypatch.setattr("socket.create_server", None)
    with pytest.raises(StartupError, match="--allow-no-key"):
        bind(Settings(host="0.0.0.0"))


@pytest.mark.parametrize(
    ("host", "key", "warned"),
    [("0.0.0.0", None, True), ("::", None, True), ("0.0.0.0", "k", False), ("::1", None, False)],
)
def test_binding_beyond_loopback_without_a_key_is_warned_of(
    tiny_server, monkeypatch, host, key, warned
):
    monkeypatch.setattr(tiny_server.gateway, "settings", replace(tiny_server.settings, host=host))
    monkeypatch.setattr(tiny_server.gateway, "keys", Keyring(key))
    message = ready_message(tiny_server.service)
    assert ("without a key" in message) == warned
    assert re.search(r"\ncurl http://(127\.0\.0\.1|\[::1\]):\d+/v1/chat/completions ", message)

"""What is said of models before they are loaded, against what a start then finds."""

import os
import subprocess
from dataclasses import replace

import pytest

from headrace import Engine
from headrace.engine.checkpoints.cached import cached_models
from headrace.engine.core import forecast as forecasting
from headrace.engine.core import planned_model
from headrace.engine.core.forecast import forecast, plan_memory
from headrace.engine.core.planned_model import PlannedModel
from headrace.engine.errors import StartupError
from headrace.engine.info import HOST
from headrace.engine.options import EngineOptions
from tests.models.gguf_files import convert
from tests.models.mock_hub import mock_hub
from tests.several.server import HEADRACE, write_config
from tests.tiny import save_llama

GIB = 1 << 30


@pytest.mark.parametrize("name", ["chat", "embed", "rank"])
@pytest.mark.parametrize("cache_bytes", [300_000, 30_000_000])
def test_a_forecast_has_the_limits_that_a_start_settles(folders, name, cache_bytes):
    options = {"model": folders[name], "kv_cache_memory_bytes": cache_bytes}
    told = forecast(EngineOptions(**options))
    with Engine(**options) as engine:
        assert told.limits == engine.limits
        for fact in ("generates", "is_embedder", "vocab_size"):
            assert getattr(told.info, fact) == getattr(engine.info, fact)
        assert bool(told.info.classifier) == bool(engine.info.classifier)
        assert engine.limits.cache_bytes <= cache_bytes


@pytest.mark.parametrize("stated", [{"max_model_len": 2048}, {"kv_cache_tokens": 2048}])
@pytest.mark.parametrize("kind", ["padded heads", "draft model"])
def test_the_least_cache_gives_the_context_that_was_asked_for(folders, tmp_path, kind, stated):
    save_llama(tmp_path, head_dim=24)
    drafter = {"draft_model": folders["chat"]} if kind == "draft model" else {}
    options = EngineOptions(model=str(tmp_path), **stated, **drafter)
    least = PlannedModel(options).needs.bytes_for(options, 2048)
    with Engine(**vars(options) | {"kv_cache_memory_bytes": least}) as engine:
        assert (engine.limits.max_model_len, engine.limits.cache_bytes) == (2048, least)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("chat", {"speculative": "mtp"}, "no MTP head"),
        ("embed", {"enable_lora": True}, "tuned path"),
        ("chat", {"block_size": 3}, "block_size"),
        ("chat", {"generation_config": "/absent"}, "generation_config"),
        ("chat", {"kv_cache_dtype": "fp8"}, "fp8 needs a GPU"),
    ],
)
def test_a_forecast_refuses_what_a_start_would(folders, name, options, cause):
    with pytest.raises(StartupError, match=cause):
        forecast(EngineOptions(model=folders[name], **options))


@pytest.mark.parametrize("index", ["[]", '{"weight_map": null}', '{"weight_map": {}}', "{"])
def test_another_programs_files_in_the_cache_are_passed_over(tmp_path, index):
    (snapshot := tmp_path / "models--owner--other" / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (snapshot / "model.safetensors.index.json").write_text(index)
    assert cached_models(tmp_path) == []


def plan(folders, budget, on_demand=(), **own):
    options = {name: EngineOptions(model=folders["chat"], **flags) for name, flags in own.items()}
    return plan_memory(options, on_demand, budget)


def test_caches_grow_into_the_budget_and_no_further(folders, monkeypatch):
    monkeypatch.setattr(forecasting, "_LEAST_CONTEXT", 16)
    stated = {"kv_cache_tokens": 4096}
    least = plan(folders, None, a={"kv_cache_tokens": 16}, b={"kv_cache_tokens": 16}, c=stated)
    needed = least.shared_bytes + sum(each.most_bytes[HOST] for each in least.models.values())
    for spare in (0, 1 << 20, 100 << 20):
        divided = plan(folders, needed + spare, a={}, b={}, c=stated)
        a, b, c = (each.limits for each in divided.models.values())
        assert divided.has_room("abc")
        assert abs(a.cache_blocks - b.cache_blocks) <= 1
        assert (a.max_model_len == 2048, c.cache_tokens) == (spare > 1 << 22, 4096)
        assert a.cache_bytes + b.cache_bytes > 0.95 * spare
    with pytest.raises(StartupError, match=r"a needs .*c needs .*`load: on-demand`"):
        plan(folders, needed - 1000, a={}, b={}, c=stated)
    swapping = plan(folders, needed - 1000, "ab", a={}, b={}, c=stated)
    assert [swapping.has_room(names) for names in ("ac", "bc", "abc")] == [True, True, False]


def test_a_model_that_does_not_fit_says_what_it_needs(folders, monkeypatch):
    monkeypatch.setattr(forecasting, "available_memory", lambda: 1 << 20)
    with pytest.raises(StartupError, match=r"\(model.safetensors\) needs [\d.]+ GiB before any"):
        forecast(EngineOptions(model=folders["chat"]))


def test_a_card_and_the_host_each_have_a_budget(folders, monkeypatch):
    select = planned_model.select_device
    on_card = lambda own: (own.device, select(replace(own, device="cpu"))[1])  # noqa: E731
    monkeypatch.setattr(planned_model, "select_device", on_card)
    monkeypatch.setattr(planned_model, "_card_bytes", lambda device, _: 5 * GIB * (device != "cpu"))
    card = {"device": "cuda:0"}
    divided = plan(folders, None, "bc", a=card, b=card, c=card, d={"device": "cpu"})
    assert [divided.has_room(names) for names in ("abd", "acd", "abc")] == [True, True, False]
    assert [each.limits.max_num_seqs for each in divided.models.values()] == [256, 256, 256, 32]


def run(hub, cache, *arguments):
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
    result = subprocess.run([*HEADRACE, *arguments], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "file", ["model.safetensors", pytest.param("tiny-Q8_0.gguf", marks=pytest.mark.slow)]
)
def test_a_dry_run_fetches_no_weights_and_a_pull_does(tmp_path, file):
    folder, cache, name = tmp_path / "hub", tmp_path / "cache", "owner/model"
    model = save_llama(folder)
    if file.endswith(".gguf"):
        (folder := tmp_path / "gguf").mkdir()
        convert(model).write(folder / file)
    with mock_hub(folder) as hub:
        hub.lists = True
        told = run(hub, cache, "serve", "--dry-run", name)
        assert f"{file} (not downloaded)" in told
        assert "tuned, on cpu" in told
        assert "2048 tokens" in told
        assert file not in hub.downloaded

        config = write_config(tmp_path, {"chat": name})
        assert f"{file} (downloaded)" in run(hub, cache, "pull", "--config", config)
        assert hub.downloaded.count(file) == 1
        hub.asked.clear()
        _, row = run(hub, cache, "models").splitlines()
        assert row.split()[0] == (f"{name}/{file}" if file.endswith(".gguf") else name)
        assert (row.split()[3], row.split()[-1], hub.asked) == ("tuned", "2048", [])

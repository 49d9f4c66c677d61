import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from headrace.engine.models import registry
from tests.models.checks import BACKENDS
from tests.models.mock_hub import mock_hub


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def without_blocks():
    """These then stand for the families that have no tuned path, and are like them."""
    known = registry.model_types()
    others = {name: known[name] for name in known.keys() - {"lfm2", "deepseek_v3", "qwen4_text"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "model_types", lambda: others)
        yield


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """A copy of the tiny Llama, to edit."""
    return Path(shutil.copytree(tiny_llama, tmp_path / "model"))


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with mock_hub(folder) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        no_wait = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
        monkeypatch.setattr("huggingface_hub.utils._http.time", no_wait)
        yield server

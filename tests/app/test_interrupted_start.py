"""A start that is interrupted leaves no traceback, no process and no partial file."""

import os
import signal
import subprocess
import sys
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.app.live import wait_until
from tests.app.test_process import ROOT, environment
from tests.models.mock_hub import mock_hub

# Python runs this as it starts. The process then presses Ctrl-C at a chosen point of its life.
SABOTAGE = """
import os, signal, sys

class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            os.killpg(0, signal.SIGINT)

if {module!r} == "the engine's interpreter" and "headrace.engine.transport.child" in sys.orig_argv:
    os.killpg(0, signal.SIGINT)
sys.meta_path.insert(0, Interrupter())
"""


@contextmanager
def serving(*arguments, **variables):
    command = [sys.executable, "-m", "headrace", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(
        command, env=environment(**variables), stderr=subprocess.PIPE, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_the_installed_command_is_the_one_tested_here():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert project["scripts"] == {"headrace": "headrace.__main__:main"}


@pytest.mark.parametrize(
    "module", ["typer", "headrace.app.process.launch", "the engine's interpreter", "fastapi"]
)
def test_ctrl_c_in_the_first_moments(tiny_llama, tmp_path, module):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE.format(module=module))
    with serving(tiny_llama, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}") as process:
        assert process.communicate(timeout=100)[1] == b""  # whose end is that of both processes
        assert process.returncode in (130, -signal.SIGINT)


@pytest.mark.parametrize(
    ("number", "flags"),
    [
        (signal.SIGINT, []),
        pytest.param(signal.SIGTERM, [], marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, ["--no-engine-process"], marks=pytest.mark.slow),
    ],
)
def test_a_signal_in_a_download(tiny_llama, tmp_path, number, flags):
    with mock_hub(Path(tiny_llama)) as hub:
        hub.flowing.clear()
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        with serving("owner/model", "--download-dir", tmp_path, *flags, **variables) as process:
            wait_until(lambda: "model.safetensors" in hub.downloaded, 200)
            assert list(tmp_path.rglob("*.incomplete"))
            os.killpg(process.pid, number)
            assert b"Traceback" not in process.communicate(timeout=60)[1]
            assert process.returncode == 128 + number
    assert not list(tmp_path.rglob("*.incomplete"))

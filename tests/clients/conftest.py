"""Third-party clients, from their own environment, against `headrace serve` from the project's."""

import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def model():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def url(model):
    with serving(model) as address:
        yield address


@contextmanager
def serving(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    launch = ["-m", "headrace", "serve", *arguments, "--port", str(port)]
    server = subprocess.Popen([ROOT / ".venv/bin/python", *launch], cwd=ROOT)
    try:
        while not is_ready(address):
            assert server.poll() is None, "the server did not start"
            time.sleep(0.2)
        yield address
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="package", autouse=True)
def no_tracing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        patch.setenv("LANGSMITH_TRACING", "false")
        patch.setenv("HF_DATASETS_OFFLINE", "1")  # it would report each load to its makers
        yield


def is_ready(address):
    try:
        return httpx.get(f"{address}/ready", trust_env=False).is_success
    except httpx.TransportError:
        return False

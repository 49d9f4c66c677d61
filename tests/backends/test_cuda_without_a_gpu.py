"""The CUDA backend under Triton's interpreter. test_cuda_binaries.py has its compiler.

Triton reads TRITON_INTERPRET as it is imported, so each part runs in a process of its own.
"""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is for Linux only")

ROOT = Path(__file__).parents[2]
# `make gpu-check` must work where none of these is installed.
ABSENT = ("headrace.app", "fastapi", "grpc", "hypothesis", "llguidance", "pydantic", "starlette")
ABSENT += ("headrace.engine.backends.cpu._native", "orjson", "PIL", "psutil", "uvloop")
ABSENT += ("accelerate", "compressed_tensors", "gguf", "peft", "xxhash")
BARE_PYTEST = f"""
import sys, pytest
sys.modules.update(dict.fromkeys({ABSENT}))
sys.exit(pytest.main(["-c", "tests/gpu/pytest.ini", "--disable-plugin-autoload", *sys.argv[1:]]))
"""


def run(*arguments, interpret=False):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=3000
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def interpret(marks):
    return run("-c", BARE_PYTEST, "tests/gpu", "-m", marks, interpret=True)


@pytest.mark.timeout(900)
def test_the_gpu_tests_pass_under_the_interpreter():
    assert re.search(r"\d+ passed, 4 skipped", interpret("not slow"))


@pytest.mark.slow
def test_the_longer_gpu_tests_pass_under_the_interpreter():
    assert re.search(r"\d+ passed, 1 skipped, \d+ deselected", interpret("slow"))


@pytest.mark.slow
def test_experts_on_the_host_pass_under_the_interpreter():
    """They need the native CPU kernels, which the others do without."""
    options = ("-c", "tests/gpu/pytest.ini", "--disable-plugin-autoload")
    report = run("-m", "pytest", *options, "tests/gpu/test_host_experts.py", interpret=True)
    assert re.search(r"\d+ passed(?!.*skipped)", report)


@pytest.mark.slow
def test_the_benchmark_over_http_runs():
    small = ("--device", "cpu", "--shape", "tiny", "--clients", "4", "--tokens", "8")
    assert "answers that changed under load: 0" in run("-m", "benchmarks.gpu_http", *small)


@pytest.mark.slow
def test_the_benchmark_runs():
    report = run("-m", "benchmarks.gpu", "--device", "cpu", "--shapes", "tiny")
    assert len(re.findall(r"^(?:decode|prefill).* \d+\.\d\dx$", report, re.MULTILINE)) == 4

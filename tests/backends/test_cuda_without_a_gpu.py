"""All that can be proved of the CUDA backend without a device.

Triton reads TRITON_INTERPRET as it is imported, so each part runs in a process of its own.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is for Linux only")

ROOT = Path(__file__).parents[2]
# sm_86 and sm_89 run sm_80's code with less shared memory than its 163 KiB.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}
# `make gpu-check` must work where none of these is installed.
ABSENT = ("headrace.app", "fastapi", "grpc", "hypothesis", "llguidance", "pydantic", "starlette")
ABSENT += ("headrace.engine.backends.cpu._native", "orjson", "PIL", "psutil", "uvloop")
BARE_PYTEST = f"""
import sys, pytest
sys.modules.update(dict.fromkeys({ABSENT}))
sys.exit(pytest.main(["-c", "tests/gpu/pytest.ini", "--disable-plugin-autoload", "tests/gpu"]))
"""


def run(*arguments, interpret=False):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


@pytest.fixture(scope="module")
def outputs():
    with ThreadPoolExecutor(2) as pool:
        started = {"interpreter": pool.submit(run, "-c", BARE_PYTEST, interpret=True)}
        for target in SHARED_MEMORY:
            started[target] = pool.submit(
                run, "-m", "tests.backends.cuda_ahead_of_time", str(target)
            )
        yield started


@pytest.mark.timeout(900)
def test_the_gpu_tests_pass_under_the_interpreter(outputs):
    assert re.search(r"\d+ passed, 3 skipped", outputs["interpreter"].result())


@pytest.mark.timeout(900)
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_kernel_compiles_in_bfloat16_and_fits(outputs, target):
    binaries = json.loads(outputs[target].result())
    sources = "".join(p.read_text() for p in (ROOT / "engine/backends/cuda").rglob("*.py"))
    assert {name for name, _ in binaries} == set(re.findall(r"def (_\w+_kernel)\(", sources))
    assert [binary for binary in binaries if binary[1] > SHARED_MEMORY[target]] == []
    # One for each head size and tile, whatever the batch: none is left to compile under load.
    assert sum(name == "_attention_kernel" for name, _ in binaries) == 9


@pytest.mark.slow
def test_the_benchmark_runs():
    report = run("-m", "benchmarks.gpu", "--device", "cpu", "--shapes", "tiny")
    assert len(re.findall(r"^(?:decode|prefill).* \d+\.\d\dx$", report, re.MULTILINE)) == 4

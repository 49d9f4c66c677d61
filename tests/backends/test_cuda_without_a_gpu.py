"""All that can be proved of the CUDA backend without a device.

Triton reads TRITON_INTERPRET as it is imported, so each part runs in a process of its own.
"""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is for Linux only")

ROOT = Path(__file__).parents[2]
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}
QUICK_TARGETS = (89, 90)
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


def compile_for(target, *more):
    return json.loads(run("-m", "tests.backends.cuda_ahead_of_time", str(target), *more))


def check_binaries(binaries, target):
    sources = "".join(p.read_text() for p in (ROOT / "engine/backends/cuda").rglob("*.py"))
    kernels = set(re.findall(r"def (_\w+_kernel)\(", sources))
    assert kernels - {name for name, *_ in binaries} == (
        {"_quantize_kernel"} if target < 89 else set()
    )
    assert [binary for binary in binaries if binary[1] > SHARED_MEMORY[target]] == []
    # The tiles of one weight agree only if they use one instruction, in one way.
    ways = {(kind, *dot) for name, _, dot, kind in binaries if name == "_packed_matmul_kernel"}
    assert set(Counter(kind for kind, *_ in ways).values()) == {1}, ways
    (version,) = {dot[-1] for name, _, dot, _ in binaries if name == "_experts_kernel"}
    assert version == f"versionMajor = {3 if target == 90 else 2}"


@pytest.fixture(scope="module")
def outputs():
    with ThreadPoolExecutor(2) as pool:
        started = {"interpreter": pool.submit(interpret, "not slow")}
        yield started | {target: pool.submit(compile_for, target) for target in QUICK_TARGETS}


@pytest.mark.timeout(900)
def test_the_gpu_tests_pass_under_the_interpreter(outputs):
    assert re.search(r"\d+ passed, 3 skipped", outputs["interpreter"].result())


@pytest.mark.slow
def test_the_longer_gpu_tests_pass_under_the_interpreter():
    assert re.search(r"\d+ passed, \d+ deselected", interpret("slow"))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("target", QUICK_TARGETS)
def test_every_kernel_compiles_in_bfloat16_and_fits(outputs, target):
    binaries = outputs[target].result()
    check_binaries(binaries, target)
    # One for each tile, whatever the batch: none is left to compile under load.
    counts = Counter(name for name, *_ in binaries)
    assert [counts[f"_packed_{name}_kernel"] for name in ("matmul", "rows")] == [1, 1]
    assert [counts[f"_{name}_kernel"] for name in ("segments", "attention", "cut")] == [4, 2, 2]
    once = ("recur", "gated_norm", "scan", "grouped", "position_scale", "choose", "sparse")
    assert [counts[f"_{name}_kernel"] for name in (*once, "convolve")] == [1] * len(once) + [2]


@pytest.mark.slow
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_shipped_tile_compiles_and_fits(target):
    check_binaries(compile_for(target, "all"), target)


@pytest.mark.slow
def test_the_benchmark_over_http_runs():
    small = ("--device", "cpu", "--shape", "tiny", "--clients", "4", "--tokens", "8")
    assert "answers that changed under load: 0" in run("-m", "benchmarks.gpu_http", *small)


@pytest.mark.slow
def test_the_benchmark_runs():
    report = run("-m", "benchmarks.gpu", "--device", "cpu", "--shapes", "tiny")
    assert len(re.findall(r"^(?:decode|prefill).* \d+\.\d\dx$", report, re.MULTILINE)) == 4

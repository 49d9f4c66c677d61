"""Builds the extension with AVX-512 emulated, to test those kernels on a processor without it."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.cpu_cases import native

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
WIDE_SETS = ["avx512", "avx512vnni", "avx512bf16"]
KERNELS = ("ops", "attention", "recurrent", "sampler", "model", "slabs")
KERNEL_TESTS = [HERE / f"test_cpu_{name}.py" for name in KERNELS]

# Runs pytest with another extension, by file: an editable install overrides any search path.
LAUNCHER = """
import importlib.util, sys, pytest, torch
spec = importlib.util.spec_from_file_location("headrace.engine.backends.cpu._native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
sys.exit(pytest.main(sys.argv[2:]))
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="an x86 build"),
]


def run(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")
    run(
        *("cmake", "-S", ROOT, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"),
        f"-DHEADRACE_AVX512_EMULATION={HERE / 'emulated_avx512'}",
    )
    run("cmake", "--build", folder, "--parallel", "2")
    return folder


def test_the_kernel_tests_pass_on_emulated_avx512(build):
    """Only the sets that cannot run here, since each takes minutes."""
    lacking = [name for name in WIDE_SETS if name not in native.instruction_sets()]
    if not lacking:
        pytest.skip("the other tests run them all on this processor")
    # A name may end or begin a test's parameters, and "avx512" is a part of the other two.
    chosen = " or ".join(f"{name}{end}" for name in lacking for end in "]-")
    options = ("-k", chosen, "-m", "not gpu", "-o", "timeout=1500")
    [extension] = build.glob("_native*.so")
    assert " passed" in run(sys.executable, "-c", LAUNCHER, extension, *KERNEL_TESTS, *options)


@pytest.mark.parametrize("name", ["avx2", *WIDE_SETS])
def test_wide_kernels_export_only_their_table(build, name):
    """Any other symbol could be linked into code that runs on a narrower processor."""
    [compiled] = build.rglob(f"{name}.cpp.o")
    [symbol] = run("nm", "--defined-only", "--extern-only", "--demangle", compiled).splitlines()
    assert symbol.lower().endswith(f"headrace::k{name}kernels")

"""Builds the extension with AVX-512 emulated, to test those kernels on a processor without it."""

import platform

import pytest

from tests.backends.cpu_cases import native
from tests.backends.emulation import HERE, build_with_emulated_avx512, run, run_with

WIDE_SETS = ["avx512", "avx512vnni", "avx512bf16"]
KERNELS = ("ops", "attention", "recurrent", "sampler", "model", "slabs")
KERNEL_TESTS = [HERE / f"test_cpu_{name}.py" for name in KERNELS]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="an x86 build"),
]


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    return build_with_emulated_avx512(tmp_path_factory.mktemp("emulated"))


def test_the_kernel_tests_pass_on_emulated_avx512(extension):
    """Only the sets that cannot run here, since each takes minutes."""
    lacking = [name for name in WIDE_SETS if name not in native.instruction_sets()]
    if not lacking:
        pytest.skip("the other tests run them all on this processor")
    # A name may end or begin a test's parameters, and "avx512" is a part of the other two.
    chosen = " or ".join(f"{name}{end}" for name in lacking for end in "]-")
    options = ("-k", chosen, "-m", "not gpu", "-o", "timeout=1500")
    assert " passed" in run_with(extension, "pytest", *KERNEL_TESTS, *options)


@pytest.mark.parametrize("name", ["amx", "avx2", *WIDE_SETS])
def test_wide_kernels_export_only_their_table(extension, name):
    """Any other symbol could be linked into code that runs on a narrower processor."""
    [compiled] = extension.parent.rglob(f"{name}.cpp.o")
    [symbol] = run("nm", "--defined-only", "--extern-only", "--demangle", compiled).splitlines()
    assert symbol.lower().endswith(f"headrace::k{name}kernels")

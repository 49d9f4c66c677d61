"""Runs the `amx` kernels on any x86 processor, with the emulation in emulated_amx/ preloaded."""

import json
import platform
import sys

import pytest

from tests.backends.cpu_cases import native
from tests.backends.emulation import (
    EMULATED_AVX512,
    HERE,
    ROOT,
    build_with_emulated_avx512,
    run,
    run_with,
)

SOURCES = HERE / "emulated_amx"
KERNELS = ("ops", "attention", "experts", "lora", "sparse", "tiles")
HAS_AVX512 = "avx512bf16" in native.instruction_sets()
REAL_AVX512 = [f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni", "bf16")]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86"),
]


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """Runs a module. With `traps`, the extension's own machine code meets the emulation."""
    folder = tmp_path_factory.mktemp("amx")
    extension = native.__file__ if HAS_AVX512 else build_with_emulated_avx512(folder)
    vectors = REAL_AVX512 if HAS_AVX512 else ["-mavx2", "-mf16c", f"-I{EMULATED_AVX512}"]
    if not HAS_AVX512:
        vectors += ["-DHEADRACE_EMULATE_AVX512", "-Wno-psabi"]
    compiler = (
        *("c++", "-std=c++20", "-O2", "-shared", "-fPIC", "-mfma", *vectors),
        *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
        f"-I{ROOT / 'engine/backends/cpu/csrc'}",
    )
    tiles, kernels = folder / "tiles.so", folder / "kernels.so"
    run(*compiler, SOURCES / "tiles.cpp", SOURCES / "linux.cpp", "-ldl", "-o", tiles)
    run(*compiler, SOURCES / "kernels.cpp", "-o", kernels)

    def run_module(*arguments, traps=False, isa="amx", **variables):
        preload = str(tiles) if traps else f"{kernels} {tiles}"
        variables |= {"LD_PRELOAD": preload, "HEADRACE_CPU_ISA": isa}
        return run_with(extension, *arguments, **variables)

    return run_module


def run_tests(emulated, *selection):
    output = emulated("pytest", *selection, "-m", "not gpu", "-o", "timeout=3000", "-rP")
    print(output)
    assert " passed" in output and " skipped" not in output


def test_the_kernel_tests_pass(emulated):
    run_tests(emulated, *(HERE / f"test_cpu_{name}.py" for name in KERNELS), "-k", "amx")


def test_the_answer_is_the_same_under_load(emulated):
    chosen = "(test_under_any_load and not f32) or mixtral or gpt-oss"
    run_tests(emulated, ROOT / "tests/engine/test_same_answer.py", "-k", chosen)


def test_a_real_model_is_close_to_float32(emulated):
    # Its int8 linears have the bits of avx512bf16's.
    run_tests(emulated, HERE / "test_cpu_model.py", "-k", "amx and not int8")


def test_the_installed_instructions_give_the_bits_of_the_emulation(emulated):
    """A processor with AMX traps nothing, so there this compares the hardware with it."""
    called, trapped = (
        json.loads(emulated("tests.backends.tile_probe", traps=traps, isa="auto"))
        for traps in (False, True)
    )
    assert called["chosen"] == [["amx"], ["amx"]]
    assert trapped == called


def test_without_permission_the_next_set_is_taken(emulated):
    probe = json.loads(emulated("tests.backends.tile_probe", isa="auto", DENY_TILES="1"))
    assert probe["chosen"] in ([[name], [name]] for name in ("avx512bf16", "avx512vnni"))

"""The Arm kernels, cross-compiled and run under qemu against the portable ones.

On Debian: apt install g++-aarch64-linux-gnu qemu-user clang
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent / "arm"
ROOT = HERE.parents[2]
SOURCE = ROOT / "engine/backends/cpu/csrc"
GCC, CLANG = ["aarch64-linux-gnu-g++"], ["clang++", "--target=aarch64-linux-gnu"]
QEMU = "qemu-aarch64"
SHARED = """batch cache lora machine memory program replay slab_part slab_weights thread_pool
weights isa/portable
operations/attention operations/latent operations/linear operations/positions"""
CMAKE = (ROOT / "CMakeLists.txt").read_text()
OPTIONS = re.search(r"target_compile_options\(_native PRIVATE (.+)\)", CMAKE)[1].split()
ARCHITECTURES = dict(re.findall(r"set\((dotprod|i8mm)_flags (\S+)\)", CMAKE))
# Optimising takes minutes. HEADRACE_TEST_ARM_FLAGS=-O3 tests the code that is installed.
FLAGS = ["-std=c++20", *OPTIONS, *os.environ.get("HEADRACE_TEST_ARM_FLAGS", "-O0").split()]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not all(map(shutil.which, [*GCC, QEMU])), reason="needs qemu and Arm's g++"),
]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def compile_to(folder, compiler, source, *flags):
    target = folder / f"{source.stem}.o"
    run(*compiler, *FLAGS, *flags, f"-I{SOURCE}", "-c", source, "-o", target)
    return target


def link(folder, shared, compiler, *feature_flags):
    own = [compile_to(folder, compiler, SOURCE / "arm_features.cpp", *feature_flags)]
    for name, architecture in ARCHITECTURES.items():
        own.append(compile_to(folder, compiler, SOURCE / f"isa/{name}.cpp", architecture))
    run(*GCC, "-static", "-pthread", *shared, *own, "-o", folder / "driver")
    return folder / "driver"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    sources = [HERE / "driver.cpp", *(SOURCE / f"{name}.cpp" for name in SHARED.split())]
    return [compile_to(folder, GCC, source) for source in sources]


@pytest.fixture(scope="module")
def linux(tmp_path_factory, shared):
    return link(tmp_path_factory.mktemp("linux"), shared, GCC)


@pytest.fixture(scope="module")
def macos(tmp_path_factory, shared):
    """The kernels as clang builds them, chosen by asking a stand-in for sysctl."""
    if not shutil.which(CLANG[0]):
        pytest.skip("needs clang")
    return link(tmp_path_factory.mktemp("macos"), shared, CLANG, "-D__APPLE__", f"-I{HERE}/macos")


def tolerance(name, case):
    """As a share of the largest value. The sets do the same sums, with two exceptions."""
    if name == "i8mm" and "bfloat16" in case:  # it rounds activations to bfloat16
        return 0.015
    return 2e-5 if "of_8_bits" in case else 0  # 128 moves from the codes to their zero


def check(driver, processor, expected_sets, folder, features=""):
    names = run(
        QEMU, "-cpu", processor, driver, cwd=folder, env=os.environ | {"FEATURES": features}
    )
    assert names.split() == expected_sets
    cases = [file.suffix for file in folder.glob("portable.*")]
    assert len(cases) == 46
    for case in cases:
        expected = np.fromfile(folder / f"portable{case}", np.float32).reshape(3, -1)[0]
        assert np.isfinite(expected).all() and expected.std() > 0, case
        for name in expected_sets:
            together, *cut = np.fromfile(folder / f"{name}{case}", np.float32).reshape(3, -1)
            assert all(each.tobytes() == together.tobytes() for each in cut), name + case
            error = np.abs(together - expected).max()
            assert error <= tolerance(name, case) * np.abs(expected).max(), name + case


@pytest.mark.parametrize(
    ("processor", "sets"),
    [
        pytest.param("cortex-a72", ["portable"], id="graviton1"),
        pytest.param("neoverse-n1", ["dotprod", "portable"], id="graviton2"),
        pytest.param("max", ["i8mm", "dotprod", "portable"], id="graviton3"),
    ],
)
def test_on_linux(linux, processor, sets, tmp_path):
    check(linux, processor, sets, tmp_path)


@pytest.mark.parametrize(
    ("processor", "features", "sets"),
    [
        # Like an M1, this one has dot products, and traps on i8mm and bf16.
        pytest.param("cortex-a76", ["DotProd"], ["dotprod", "portable"], id="m1"),
        pytest.param("max", ["DotProd", "I8MM", "BF16"], ["dotprod", "i8mm", "portable"], id="m2"),
    ],
)
def test_as_on_a_mac(macos, processor, features, sets, tmp_path):
    names = " ".join(f"hw.optional.arm.FEAT_{name}" for name in features)
    check(macos, processor, sets, tmp_path, names)


@pytest.mark.parametrize("name", ["dotprod", "i8mm"])
def test_the_kernels_export_only_their_table(linux, name):
    """Any other symbol could be linked into code that runs on an older processor."""
    options = ("--defined-only", "--extern-only", "--demangle")
    symbols = run("aarch64-linux-gnu-nm", *options, linux.with_name(f"{name}.o")).splitlines()
    [symbol] = [each for each in symbols if "DW.ref." not in each]  # a pointer for exceptions
    assert symbol.lower().endswith(f"headrace::k{name}kernels")

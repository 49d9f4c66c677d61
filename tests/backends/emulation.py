"""Builds and runs the native kernels with instructions that this processor lacks."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
EMULATED_AVX512 = HERE / "emulated_avx512"

# Runs a module with another extension, by file: an editable install overrides any search path.
LAUNCHER = """
import importlib.util, runpy, sys, torch
spec = importlib.util.spec_from_file_location("headrace.engine.backends.cpu._native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
del sys.argv[:2]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


def run(*command, **variables):
    environment = os.environ | variables
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def run_with(extension, module, *arguments, **variables):
    return run(sys.executable, "-c", LAUNCHER, extension, module, *arguments, **variables)


def build_with_emulated_avx512(folder):
    """Returns the extension's path."""
    run(
        *("cmake", "-S", ROOT, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"),
        f"-DHEADRACE_AVX512_EMULATION={EMULATED_AVX512}",
    )
    run("cmake", "--build", folder, "--parallel", "2")
    [extension] = folder.glob("_native*.so")
    return extension

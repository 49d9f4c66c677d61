"""The pins can be installed wherever the README says. uv reads the registry's metadata alone."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
NEEDS = re.search(r"You need Python (.+?)\n\n", (ROOT / "README.md").read_text(), re.DOTALL)[1]
# The first release of each, as a pin may ask for a later patch: Debian 12 has 3.11.2.
PYTHONS = [f"{version}.0" for version in re.findall(r"\b3\.\d+", NEEDS)]
GLIBC, MACOS = (re.search(rf"{name}\s([\d.]+)", NEEDS)[1] for name in ("glibc", "macOS"))
LINUX = f"manylinux_{GLIBC.replace('.', '_')}"
PLATFORMS = [f"x86_64-{LINUX}", f"aarch64-{LINUX}", "aarch64-apple-darwin"]


@pytest.mark.slow
@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("python", PYTHONS)
def test_the_pins_resolve_to_wheels(python, platform):
    command = [find_uv_bin(), "pip", "compile", "pyproject.toml", "--extra", "dev"]
    command += ["--constraint", "constraints.txt", "--only-binary", ":all:"]
    command += ["--python-version", python, "--python-platform", platform]
    variables = os.environ | {"MACOSX_DEPLOYMENT_TARGET": f"{MACOS}.0"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # So it was the public torch, and no CPU build that this machine has at hand.
    assert ("\nnvidia-" in done.stdout) == (LINUX in platform)

"""The suite's random inputs depend on a test's name alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import random, secrets, sys
import numpy, pytest
from hypothesis import given, strategies

def draw():
    return random.random(), numpy.random.rand(), secrets.randbits(64)

@pytest.fixture(scope="module")
def shared():
    return draw()

def test_first(shared):
    print("first", draw())

def test_second(shared):
    print("second", shared, draw(), "torch" in sys.modules)

@given(strategies.integers())
def test_property(number):
    print("second", number)

def test_second_with_torch():
    import torch
    print("second", torch.default_generator.seeds)
"""
# Notes how it is seeded, and spares the real one's import.
TORCH = """
from types import SimpleNamespace
seeds = []
default_generator = SimpleNamespace(seeds=seeds, manual_seed=seeds.append)
cuda = SimpleNamespace(is_available=bool)
"""


@pytest.mark.slow
def test_a_test_draws_the_same_alone_and_among_others(tmp_path):
    (tmp_path / "conftest.py").write_text(Path(__file__).with_name("conftest.py").read_text())
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "torch.py").write_text(TORCH)

    def draws(*flags):
        command = [sys.executable, "-m", "pytest", "-qs", "-p", "hypothesispytest", *flags]
        variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        output = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
        return [line.lstrip(".") for line in output.splitlines() if "second " in line]

    first, *_, last = together = draws()
    assert first.endswith("False")
    assert last != "second []"
    assert draws("-k", "not first") == together
    assert draws("--reseed", "1", "-k", "second")[0] != first

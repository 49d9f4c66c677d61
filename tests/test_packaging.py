"""Headrace takes one top-level name, however it is installed."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import sys
import app.cli, engine
import headrace.app.process.service
from headrace import Engine, SamplingParams

assert (app.cli.OWNER, engine.OWNER) == ("me", "me")
print(headrace.app.process.service.__file__)
params = SamplingParams(max_tokens=3, ignore_eos=True)
(result,) = Engine(sys.argv[1], device="cpu").generate("Hi", params)
assert len(result.outputs[0].token_ids) == 3
"""


def run_own_project(folder, model, *flags, **variables):
    """Its `app` has no __init__.py, and so would lose to any regular package of that name."""
    (folder / "app").mkdir(parents=True)
    for module in ("app/cli.py", "engine.py"):
        (folder / module).write_text('OWNER = "me"')
    command = [sys.executable, *flags, "-c", PROGRAM, model]
    return subprocess.check_output(command, cwd=folder, env=os.environ | variables, text=True)


def test_a_project_with_its_own_app_and_engine_runs_the_installed_headrace(tiny_llama, tmp_path):
    assert "headrace" in run_own_project(tmp_path, tiny_llama)


@pytest.mark.slow
def test_the_wheel_holds_one_package_that_such_a_project_can_run(tiny_llama, tmp_path):
    build = ["-m", "pip", "wheel", "--no-deps", "-w", tmp_path, f"-Cbuild-dir={tmp_path}/build"]
    subprocess.run([sys.executable, *build, ROOT], check=True)
    (path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(tmp_path / "site")
        tops = {name.split("/")[0] for name in wheel.namelist() if ".dist-info/" not in name}
    assert tops == {"headrace"}
    assert list((tmp_path / "site/headrace/engine/backends/cpu").glob("_native.*.so"))
    # -S leaves out the .pth file of the editable install.
    paths = [tmp_path / "site", *(entry for entry in sys.path if "site-packages" in entry)]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    assert str(tmp_path / "site") in run_own_project(
        tmp_path / "own", tiny_llama, "-S", **variables
    )

import shlex
from contextlib import ExitStack

import pytest
import typer
from typer.testing import CliRunner

from headrace.app.loadtest import cli
from headrace.app.loadtest.results import load_results
from tests.loadtest.server import serving


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda **behaviour: stack.enter_context(serving(**behaviour))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command in a scratch folder, checks its exit status and returns its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HEADRACE_API_KEY", raising=False)
    app = typer.Typer()
    app.command()(cli.bench)

    def run(line, status=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


@pytest.fixture
def measure(bench, tmp_path):
    """As `bench`, with no warm-up. Returns the saved results."""

    def run(server, flags, status=0):
        bench(f"{server.url} --warmup 0 --output-tokens 5 --json results.json {flags}", status)
        return load_results(tmp_path / "results.json")

    return run

"""The real Codex CLI and Vercel AI SDK, against a model whose replies are scripted."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.clients

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CODEX_CONFIG = """\
model = "scripted"
model_provider = "headrace"
model_context_window = 65536
check_for_update_on_startup = false
chatgpt_base_url = "{url}"

[model_providers.headrace]
name = "Headrace"
base_url = "{url}/v1"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0

[analytics]
enabled = false

[feedback]
enabled = false

[features]
plugins = false
apps = false
"""


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextlib.contextmanager
def scripted(folder, *replies):
    """Gives the server's address, and a list that holds its prompts afterwards."""
    command = [ROOT / ".venv/bin/python", "-m", "tests.clients.scripted_server", folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, json.dumps(replies)], cwd=ROOT, **pipes) as server:
        prompts, url = [], server.stdout.readline().strip()
        assert url, "the server did not start"
        yield url, prompts
        prompts += json.loads(server.communicate()[0])


def run(command, home):
    """With nothing of the user's set-up, and a dead proxy for any host but loopback."""
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{dead.getsockname()[1]}"
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "NO_PROXY": "127.0.0.1"}
        environment |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), proxy)
        done = subprocess.run(
            command,
            cwd=home,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=100,
            check=False,
        )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_codex_calls_a_tool_and_answers_from_its_result(tmp_path):
    (home := tmp_path / "home" / ".codex").mkdir(parents=True)
    replies = call("exec_command", cmd="echo tide-$((6 * 7))"), "The tide is 42."
    with scripted(tmp_path / "model", *replies) as (url, prompts):
        (home / "config.toml").write_text(CODEX_CONFIG.format(url=url))
        codex = [HERE / "node_modules/.bin/codex", "exec", "--skip-git-repo-check"]
        answer = run([*codex, "--sandbox", "read-only", "How high is the tide?"], home.parent)
    assert answer.strip() == "The tide is 42."
    first, second = prompts
    assert "How high is the tide?" in first
    assert "tide-42" in second.rpartition("<tool_response>")[2], second[-1500:]


def test_the_ai_sdk_has_three_turns_with_a_tool_and_a_schema(tmp_path):
    place = {"city": "Paris", "days": 2}
    replies = call("weather", city="Paris"), "It is sunny.", "Quite sure.", json.dumps(place)
    with scripted(tmp_path / "model", *replies) as (url, prompts):
        printed = run(["node", HERE / "ai_sdk.mjs", url], tmp_path)
    assert json.loads(printed) == ["It is sunny.", "Quite sure.", place]
    assert len(prompts) == 4
    for said in (*replies[:3], "sunny in Paris"):  # the SDK sends its replies only as references
        assert said in prompts[-1]

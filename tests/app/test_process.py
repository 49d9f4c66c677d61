"""`headrace serve` as a process: its first words, its logs, and its ways of ending."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from tests.app.completing import Pending, bearer, complete, error_of, post
from tests.app.live import wait_until

ROOT = Path(__file__).parents[2]


def environment(**variables):
    inherited = {name: v for name, v in os.environ.items() if not name.startswith("HEADRACE_")}
    fixed = {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "HEADRACE_THREADS": "1"}
    return inherited | fixed | variables


def refusal_to_start(*arguments):
    command = [
        sys.executable,
        "-m",
        "headrace.app.cli",
        "serve",
        "--port",
        "0",
        *map(str, arguments),
    ]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=200)
    assert (run.returncode, run.stdout) == (1, "")
    (line,) = run.stderr.splitlines()
    assert line.startswith("error: ")
    return line


class Process:
    def __init__(self, folder, arguments, variables, module="tests.app.sabotaged"):
        self._out, self._err = folder / "out", folder / "err"
        command = [sys.executable, "-m", module, "serve", *map(str, arguments)]
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment(**variables),
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        self.http = httpx.Client(timeout=60, trust_env=False)

    def wait_until_ready(self):
        wait_until(lambda: "curl" in self._out.read_text() or self.process.poll() is not None, 200)
        assert self.process.poll() is None, self._err.read_text()
        self.message = self._out.read_text()
        self.port = int(re.search(r"ready at http://127.0.0.1:(\d+)", self.message)[1])
        self.http.base_url = f"http://127.0.0.1:{self.port}"

    def log(self):
        return [json.loads(line) for line in self._err.read_text().splitlines()]


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*arguments, **variables):
        started.append(server := Process(tmp_path, arguments, variables))
        server.wait_until_ready()
        return server

    yield start
    for server in started:
        server.http.close()
        server.process.kill()
        server.process.wait()


def test_a_wrong_model_gets_one_line():
    assert "nobody/no-such-model" in refusal_to_start("nobody/no-such-model")


def test_a_busy_port_gets_one_line_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal_to_start("nobody/no-such-model", "--port", port)
    assert line == f"error: cannot listen on 127.0.0.1:{port}: Address already in use"


def test_an_unknown_parser_gets_one_line_before_the_model_is_waited_for():
    line = refusal_to_start("nobody/no-such-model", "--tool-call-parser", "novel")
    assert "--tool-call-parser must be auto or one of" in line


@pytest.mark.slow
def test_too_little_memory_gets_one_line(tiny_llama):
    assert "not enough memory" in refusal_to_start(tiny_llama, "--kv-cache-tokens", 10**12)


def test_a_bad_setting_gets_one_line():
    assert "max_wait must be above 0" in refusal_to_start("--max-wait", 0)


def test_a_servers_life_from_its_variables_to_a_drain(start, tiny_llama, tmp_path):
    server = start(
        *("--max-model-len", 300, "--log-level", "debug"),
        HEADRACE_MODEL=tiny_llama,
        HEADRACE_PORT="0",
        HEADRACE_API_KEY="sk-never-logged",
        HEADRACE_SERVED_MODEL_NAME="tiné",
        HEADRACE_KV_CACHE_TOKENS="4096",
        HEADRACE_MAX_MODEL_LEN="200",
        HEADRACE_DRAIN_TIMEOUT="1000",
        PYTHONIOENCODING="ascii",
    )
    assert r"tin\xe9, with a context of 300 tokens" in server.message
    assert re.search(r"\n +backend +\w+ \(.+\) on .+\n", server.message)
    assert re.search(r"\n +KV cache +4096 tokens", server.message)
    _, url, _, header, _, body = shlex.split(server.message.strip().splitlines()[-1])
    assert header == "Authorization: Bearer $HEADRACE_API_KEY"
    error_of(server.http.post(url, content=body, headers=bearer("sk-never-valid")), 401)
    server.http.headers.update(bearer("sk-never-logged"))
    assert server.http.post(url, content=body).json()["model"] == "tiné"
    complete(server, {"x-request-id": "trace-me"}, prompt="never shown")
    error_of(post(server, model="never served"), 404)

    (tmp_path / "stuck-step").touch()
    running = Pending(server, bearer("sk-never-logged"), stream=True, max_tokens=200)
    wait_until(lambda: "headrace_running_sequences 1" in server.http.get("/metrics").text)
    server.process.terminate()
    wait_until(lambda: server.http.get("/ready").status_code == 503)
    assert server.http.get("/health").status_code == 200
    assert error_of(refused := post(server), 503)["code"] == "draining"
    assert refused.headers["retry-after"] in ("1", "2")
    (tmp_path / "stuck-step").unlink()
    assert running.finish()[1].endswith("data: [DONE]\n\n")
    assert server.process.wait(60) == 0

    log = server.log()
    assert "never" not in json.dumps(log) + server.message
    (line,) = (entry for entry in log if entry.get("request_id") == "trace-me")
    expected = {"key": "default", "status": 200, "prompt_tokens": 11, "generated_tokens": 4}
    assert expected.items() <= line.items()


@pytest.mark.parametrize(
    ("fault", "cause"), [("stuck-step", "a step has been running"), ("dead-loop", "loop died")]
)
def test_a_stuck_or_dead_engine_tells_its_clients_and_exits_1(
    start, tiny_llama, tmp_path, fault, cause
):
    server = start(tiny_llama, "--port", 0, "--kv-cache-tokens", 4096, "--step-timeout", 1)
    (tmp_path / fault).touch()
    error_of(post(server, stream=True), 500)
    health = server.http.get("/health")
    assert (health.status_code, health.json()["status"]) == (503, "failed")
    assert server.process.wait(60) == 1
    assert any(cause in entry["message"] for entry in server.log() if entry["level"] == "critical")


@pytest.mark.slow
def test_a_blocked_event_loop_exits_1(start, tiny_llama, tmp_path):
    server = start(tiny_llama, "--port", 0, "--kv-cache-tokens", 4096, "--step-timeout", 1)
    (tmp_path / "blocked-loop").touch()
    assert "blocked" in error_of(post(server), 500)["message"]
    assert server.process.wait(60) == 1
    assert "event loop has been blocked" in server.log()[-1]["message"]


def with_a_held_request(start, model, folder):
    server = start(model, "--port", 0, "--kv-cache-tokens", 4096)
    (folder / "stuck-step").touch()
    request = Pending(server, stream=True, max_tokens=200)
    wait_until(lambda: "headrace_running_sequences 1" in server.http.get("/metrics").text)
    (engine,) = psutil.Process(server.process.pid).children()
    return server, engine, request


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_a_killed_engine_fails_every_request_and_ends_the_server(start, tiny_llama, tmp_path):
    server, engine, request = with_a_held_request(start, tiny_llama, tmp_path)
    engine.kill()
    status, body = request.finish()
    assert (status, "signal 9" in body) == (500, True)
    assert "has stopped" in error_of(post(server), 500)["message"]
    assert server.process.wait(60) == 1


@pytest.mark.slow
def test_a_killed_gateway_leaves_no_engine_behind(start, tiny_llama, tmp_path):
    server, engine, request = with_a_held_request(start, tiny_llama, tmp_path)
    assert not engine.net_connections("inet")
    metrics = server.http.get("/metrics").text
    resident = float(re.search(r"^process_resident_memory_bytes (.+)", metrics, re.MULTILINE)[1])
    both = engine.memory_info().rss + engine.parent().memory_info().rss
    assert resident == pytest.approx(both, rel=0.05)
    server.process.kill()
    with pytest.raises(ConnectionError):
        request.finish()
    wait_until(lambda: has_ended(engine))


@pytest.mark.parametrize(
    ("number", "whom"),
    [(signal.SIGINT, "both"), (signal.SIGTERM, "both"), (signal.SIGTERM, "engine")],
)
@pytest.mark.slow
def test_a_signal_drains_whichever_process_it_reaches(start, tiny_llama, tmp_path, number, whom):
    server, engine, request = with_a_held_request(start, tiny_llama, tmp_path)
    if whom == "both":
        os.killpg(server.process.pid, number)
    else:
        engine.send_signal(number)
    wait_until(lambda: server.http.get("/ready").status_code == 503)
    (tmp_path / "stuck-step").unlink()
    assert request.finish()[1].endswith("data: [DONE]\n\n")
    assert server.process.wait(60) == 0
    assert has_ended(engine)


@pytest.mark.slow
def test_without_an_engine_process_there_is_one_process(start, tiny_llama):
    server = start(tiny_llama, "--port", 0, "--kv-cache-tokens", 4096, "--no-engine-process")
    assert complete(server)["usage"]["completion_tokens"] == 4
    assert not psutil.Process(server.process.pid).children()

"""Worker processes behind the real SMG router, all on loopback."""

import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import openai

from tests.app.live import wait_until

HEADRACE = [sys.executable, "-c", "from headrace.app.cli import main; main()"]


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


class Process:
    def __init__(self, command, port, log):
        self.url, self.log = f"http://127.0.0.1:{port}", log
        with log.open("w") as output:
            self._process = subprocess.Popen(map(str, command), stdout=output, stderr=output)

    def client(self, api_key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=60)

    def wait_for(self, path, condition=lambda reply: True):
        def answers():
            assert self._process.poll() is None, self.log.read_text()
            with suppress(httpx.TransportError):
                reply = http.get(path)
                return reply.is_success and condition(reply)

        with httpx.Client(base_url=self.url) as http:
            wait_until(answers, 240)

    def kill(self):
        self._process.kill()
        self._process.wait()


def start_worker(model, port, grpc_port, log, *flags):
    ports = ["--port", port, "--grpc-port", grpc_port]
    return Process([*HEADRACE, "serve", model, *ports, *flags], port, log)


def start_router(grpc_ports, log, *flags):
    port, metrics_port = free_ports(2)
    command = [
        *(sys.executable, "-m", "smg", "launch", "--policy", "cache_aware"),
        *("--worker-urls", *(f"grpc://127.0.0.1:{port}" for port in grpc_ports)),
        *("--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
        *("--worker-startup-check-interval", 1, "--health-check-interval-secs", 1),
    ]
    return Process([*command, *flags], port, log)

"""A server of the benchmark's own, and its metrics."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[1]
HEADRACE = [sys.executable, "-m", "headrace.app.cli"]


@contextmanager
def own_server(
    arguments: list[str], server: Sequence[str] = (*HEADRACE, "serve"), ready_path: str = "/ready"
) -> Iterator[str]:
    """Runs `headrace serve` on a free loopback port, and yields its URL once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*server, *arguments, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        tempfile.TemporaryDirectory() as data,  # in place of the user's own default folder
        subprocess.Popen(
            command, cwd=ROOT, stdout=log, stderr=log, env=os.environ | {"XDG_DATA_HOME": data}
        ) as process,
    ):
        try:
            while not _is_ready(url + ready_path):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"the server did not start:\n{log.read()}")
                time.sleep(0.5)
            yield url
        finally:
            process.terminate()


def _is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


async def read_metrics(url: str) -> dict[str, float]:
    """By name, followed by any label values: "headrace_refusals_total queue_full"."""
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        text = (await http.get(f"{url}/metrics")).raise_for_status().text
    return {
        " ".join([sample.name, *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }

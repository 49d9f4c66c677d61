"""`headrace serve --config` with several models, as a real process."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.app.live import wait_until

HEADRACE = [sys.executable, "-m", "headrace"]
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 1}
# A cache takes memory only as it fills. The budget has room for one such model, and not for two.
LARGE = {"load": "on-demand", "kv-cache-memory-bytes": "1G"}
ROOM_FOR_ONE = {"max-memory-gib": 2.6}


def write_config(folder, models, **common):
    path = folder / "models.yaml"
    path.write_text(yaml.safe_dump({**common, "models": models}, sort_keys=False))
    return str(path)


class Server:
    def __init__(self, process, log, key):
        self.process, self._log = process, log
        wait_until(lambda: "curl " in log.read_text() or process.poll() is not None, 120)
        assert process.poll() is None, log.read_text()
        self.url = re.search(r"ready at (\S+)", self.output)[1]
        headers = {"authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    @property
    def output(self):
        return self._log.read_text()

    def logged(self, message):
        lines = [json.loads(line) for line in self.output.splitlines() if line.startswith("{")]
        return [line for line in lines if line["message"] == message]

    def post(self, path, headers=None, **body):
        reply = self.http.post(path, json=body, headers=headers)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def complete(self, model, prompt="Hello", **body):
        return self.post("/v1/completions", model=model, prompt=prompt, **GREEDY | body)

    def loaded(self):
        return [card["id"] for card in self.http.get("/v1/models").json()["data"] if card["loaded"]]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def engines(self):
        """Their processes, the oldest first."""
        forked = [each for child in self.children() for each in child.children()]
        return sorted(forked, key=lambda each: (each.create_time(), each.pid))

    def children(self, **options):
        return psutil.Process(self.process.pid).children(**options)

    def retrying(self, **body):
        """Waits as long as each refusal says. Returns the reply, and the count of refusals."""
        for refusals in range(20):
            reply = self.http.post("/v1/completions", json=body, headers={"x-max-wait-ms": "50"})
            if reply.status_code != 503:
                return reply, refusals
            time.sleep(int(reply.headers["retry-after-ms"]) / 1000)
        raise AssertionError(reply.text)


@contextmanager
def serve(folder, models, key="none", **common):
    config = write_config(folder, models, **{"port": 0, "threads": 1, "drain-timeout": 1} | common)
    log = folder / "log"
    with (
        log.open("w") as file,
        subprocess.Popen([*HEADRACE, "serve", "--config", config], stdout=file, stderr=file) as own,
    ):
        try:
            server = Server(own, log, key)
            with server.http, server.client:
                yield server
        finally:
            own.terminate()

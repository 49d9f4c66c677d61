"""A whole server in a thread of this process, on a real loopback socket."""

import asyncio
import json
import threading
import time

import httpx
import openai
import uvloop
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from headrace.app.gateway.catalog import Catalog
from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.keys import Keyring
from headrace.app.http.listener import bind
from headrace.app.process.service import Service
from headrace.app.settings import Settings
from headrace.app.telemetry.tracing import Tracing


class LiveServer:
    """`model` is a folder, a hub id or a loaded Model; the rest are fields of `Settings`."""

    def __init__(self, model, **flags):
        from headrace.engine.frontend.engine import Engine

        name = model if isinstance(model, str) else str(model.info.folder)
        defaults = {"port": 0, "kv_cache_tokens": 8192, "drain_timeout": 0}
        self.settings = settings = Settings(model=name, **defaults | flags)
        self.engine = Engine(**settings.engine_options() | {"model": model})
        tracing = settings.otlp_traces_endpoint and Tracing(settings.otlp_traces_endpoint)
        keys = Keyring(settings.api_key, settings.keys)
        self.gateway = Gateway(Catalog.of(self.engine, settings), settings, keys, tracing)
        self.service = Service(self.gateway, bind(settings))
        self.port = self.service.port
        self.url = f"http://127.0.0.1:{self.port}"
        self.served = self.gateway.models.find(None)
        self.model = self.served.name

        self.loop, ready = uvloop.new_event_loop(), threading.Event()
        self._thread = threading.Thread(target=self._serve, args=[ready], daemon=True)
        self._thread.start()
        wait_until(lambda: ready.is_set() or not self._thread.is_alive())
        assert ready.is_set(), "the server did not start"
        key = settings.api_key or "none"
        headers = {"authorization": f"Bearer {key}"} if settings.api_key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.client = self.openai(key)

    def _serve(self, ready):
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self.service.run(ready.set))

    def openai(self, api_key="none", **options):
        options = {"max_retries": 0} | options
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, **options)

    def on_loop(self, function):
        """Call a function on the server's event loop, which owns the engine's state."""

        async def call():
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self.loop).result(60)

    def stats(self):
        return self.on_loop(self.engine.stats)

    def wait_idle(self):
        """Until no call is open, nothing runs or waits, and every block is back."""

        def idle():
            stats = self.stats()
            return not (
                self.gateway.requests or stats.running or stats.waiting or stats.used_blocks
            )

        wait_until(idle)

    def events(self, path, body, **options):
        """POST with `stream`, and return the data of every event: parsed JSON, or "[DONE]"."""
        reply = self.http.post(path, json=body | {"stream": True}, **options)
        assert reply.status_code == 200, reply.text
        assert reply.headers["content-type"].startswith("text/event-stream")
        lines = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        text = self.on_loop(lambda: generate_latest(self.gateway.metrics.registry)).decode()
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        matching = [s for s in samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(sample.value for sample in matching)

    def close(self):
        self.http.close()
        self.client.close()
        if self._thread.is_alive():
            self.loop.call_soon_threadsafe(self.service.stop)
            self._thread.join(60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)

"""Prefill and decode workers: over gRPC, and behind the real SMG router, all on loopback."""

import random
import string
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from tests.app.live import wait_until
from tests.rpc.fleet import Process, free_ports
from tests.rpc.live import GrpcServer, fails, request
from tests.rpc.test_router import save_speller
from tests.tiers.support import SECRET

# A prefill worker whose transfers stop after three blocks, for as long as a file is there.
STALLING = """
import sys, time
from pathlib import Path
from headrace.app.cli import main
from headrace.engine.tiers import sender

stall, send = Path(sys.argv.pop(1)), sender.Sender._send

def stalling(self, peer, offer, wanted):
    cut = 3 * sender.BLOCK.size
    send(self, peer, offer, wanted[:cut])
    if stall.exists():
        with stall.open("a") as reached:
            reached.write("x")
        time.sleep(60)
    send(self, peer, offer, wanted[cut:])

sender.Sender._send = stalling
main()
"""


def role(name):
    return {"kv_role": name, "kv_transfer_secret": SECRET, "served_model_name": "tiny"}


def letters(seed, count=200):
    return "".join(random.Random(seed).choices(string.ascii_letters, k=count))


def test_the_protocol(serve, server):
    prefill, decode = serve(**role("prefill")), serve(**role("decode"))
    ticket = prefill.complete(letters(0), max_tokens=1).kv_transfer_params_json
    passed_on = {"kv_transfer_params_json": ticket}
    moved = decode.complete(letters(0), extra=passed_on, logprobs=2, prompt_logprobs=1)
    alone = server.complete(letters(0), logprobs=2, prompt_logprobs=1)
    assert moved.cached_tokens == 192
    moved.cached_tokens = alone.cached_tokens
    assert moved == alone
    assert (
        'headrace_kv_tier_restored_blocks_total{tier="transfer"} 12'
        in decode.http.get("/metrics").text
    )

    assert not prefill.complete(letters(0)).kv_transfer_params_json  # no router's first leg
    with fails("UNIMPLEMENTED", "--kv-role decode"):
        prefill.complete(letters(0), extra=passed_on)
    without_pixels = {"mm_inputs": {"mm_placeholders": [{"offset": 0, "length": 4}]}}
    with fails("UNIMPLEMENTED", "images"):
        list(decode.worker.Generate(request([5] * 8, extra=without_pixels)))


def answers(client, seed):
    """Chat and completion, whole and streamed, each with a prompt that nobody has seen."""
    fields = {"model": "tiny", "temperature": 0, "max_tokens": 24}
    chat = {"logprobs": True, "top_logprobs": 2} | fields

    def messages(turn):
        return [{"role": "user", "content": letters(seed + turn)}]

    def scores(choice):
        content = choice.logprobs.content if choice.logprobs else []
        # The router writes a float32 with the fewest digits that identify it.
        return [
            float32([each.logprob, *(top.logprob for top in each.top_logprobs)]) for each in content
        ]

    whole = client.chat.completions.create(messages=messages(0), **chat).choices[0]
    stream = client.chat.completions.create(messages=messages(1), stream=True, **chat)
    deltas = [choice for chunk in stream for choice in chunk.choices]
    return [
        whole.message.content,
        scores(whole),
        "".join(choice.delta.content or "" for choice in deltas),
        [score for choice in deltas for score in scores(choice)],
        client.completions.create(prompt=letters(seed + 2), **fields).choices[0].text,
    ]


def float32(values):
    return np.array(values, np.float32).tolist()


@pytest.mark.slow
def test_behind_the_router_until_the_prefill_worker_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.engine.tiers.receiver._SILENCE", 60)  # only the kill ends it
    monkeypatch.setattr("headrace.engine.tiers.restorer._LEAST_TIMEOUT", 60)
    monkeypatch.setenv("HEADRACE_KV_TRANSFER_SECRET", SECRET)
    save_speller(model := tmp_path / "model")
    stall, (http_port, grpc_port, port, metrics_port) = tmp_path / "stall", free_ports(4)
    with ExitStack() as stack:
        command = [sys.executable, "-c", STALLING, stall, "serve", model, "--kv-role", "prefill"]
        command += ["--served-model-name", "tiny", "--no-engine-process", "--threads", 1]
        command += ["--port", http_port, "--grpc-port", grpc_port, "--kv-cache-tokens", 4096]
        prefill = Process(command, http_port, tmp_path / "prefill.log")
        stack.callback(prefill.kill)
        single = stack.enter_context(GrpcServer(str(model), served_model_name="tiny"))
        decode = stack.enter_context(GrpcServer(str(model), **role("decode")))
        prefill.wait_for("/ready")
        command = [
            *(sys.executable, "-m", "smg", "launch", "--pd-disaggregation"),
            *("--prefill", f"grpc://127.0.0.1:{grpc_port}"),
            *("--decode", f"grpc://127.0.0.1:{decode.service.grpc_port}"),
            *("--host", "127.0.0.1", "--port", port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
            *("--worker-startup-check-interval", 1, "--health-check-interval-secs", 1),
        ]
        router = Process(command, port, tmp_path / "router.log")
        stack.callback(router.kill)
        router.wait_for("/readiness", lambda reply: reply.json()["healthy_workers"] == 2)
        routed = router.client()
        direct = routed.with_options(base_url=f"{single.url}/v1")

        expected = answers(direct, 0)
        assert len(expected[1]) == len(expected[3]) == 24
        assert answers(routed, 0) == expected
        stats = decode.engine.stats()
        assert stats.prompt_tokens - stats.cached_tokens == 2 * (219 % 16) + 200 % 16
        metrics = f"{prefill.url}/metrics"
        wait_until(lambda: "kv_cache_used_blocks 0.0" in httpx.get(metrics, trust_env=False).text)

        def text(client, seed):
            fields = {"model": "tiny", "temperature": 0, "max_tokens": 24}
            return client.completions.create(prompt=letters(seed), **fields).choices[0].text

        stall.touch()
        with ThreadPoolExecutor(3) as clients:
            replies = [clients.submit(text, routed, seed) for seed in (10, 11, 12)]
            wait_until(lambda: stall.read_text() == "xxx")
            prefill.kill()
        assert [reply.result() for reply in replies] == [text(direct, s) for s in (10, 11, 12)]
        decode.wait_idle()
        after = decode.engine.stats()
        assert after.cached_tokens - stats.cached_tokens == 3 * 3 * 16
        assert (after.used_blocks, after.tiers[0].failures) == (0, 3)

"""The real SMG router in front of two worker processes."""

import random
import string
from contextlib import ExitStack
from typing import NamedTuple

import grpc
import pytest
import torch
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub
from transformers import AutoTokenizer

from tests.rpc.fleet import Process, free_ports, start_router, start_worker
from tests.rpc.live import request
from tests.tiny import VOCAB, save_llama

GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 24}
MESSAGES = [{"role": "user", "content": "Say something."}]
KEY = "for-http-only"


class Fleet(NamedTuple):
    router: Process
    workers: list[Process]
    stubs: list[VllmEngineStub]


def save_speller(folder):
    """A model that says only letters, since decoders differ on bytes that are not text."""
    model = save_llama(folder)
    letters = AutoTokenizer.from_pretrained(folder).encode(string.ascii_letters)
    with torch.no_grad():
        model.lm_head.weight[[token for token in range(VOCAB) if token not in letters]] = 0
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    model, logs = tmp_path_factory.mktemp("speller"), tmp_path_factory.mktemp("logs")
    save_speller(model)
    flags = ["--served-model-name", "tiny", "--threads", 1, "--kv-cache-tokens", 16384]
    flags += ["--api-key", KEY, "--grpc-trust-router"]
    ports, workers, stubs = free_ports(4), [], []
    with ExitStack() as stack:
        for port, grpc_port in zip(ports[:2], ports[2:], strict=True):
            workers.append(start_worker(model, port, grpc_port, logs / f"{port}.log", *flags))
            stack.callback(workers[-1].kill)
            channel = grpc.insecure_channel(f"127.0.0.1:{grpc_port}")
            stubs.append(VllmEngineStub(stack.enter_context(channel)))
        for worker in workers:
            worker.wait_for("/ready")
        router = start_router(ports[2:], logs / "router.log")
        stack.callback(router.kill)
        router.wait_for("/readiness", lambda reply: reply.json()["healthy_workers"] == 2)
        yield Fleet(router, workers, stubs)


def answers(client, **fields):
    """Chat and completion, each whole and streamed."""
    chat, completions = client.chat.completions, client.completions
    whole = chat.create(messages=MESSAGES, **GREEDY, **fields)
    chunks = chat.create(messages=MESSAGES, stream=True, **GREEDY, **fields)
    texts = [whole.choices[0].message.content]
    texts.append("".join(c.delta.content or "" for chunk in chunks for c in chunk.choices))
    texts.append(completions.create(prompt="Once", **GREEDY, **fields).choices[0].text)
    chunks = completions.create(prompt="Once", stream=True, **GREEDY, **fields)
    texts.append("".join(c.text for chunk in chunks for c in chunk.choices))
    return texts, whole.usage.total_tokens, whole.choices[0].finish_reason


@pytest.mark.slow
def test_the_router_gives_the_text_of_a_worker(fleet):
    routed, direct = fleet.router.client(), fleet.workers[0].client(KEY)
    texts, _, _ = expected = answers(direct)
    assert [len(text) for text in texts] == [24] * 4
    assert answers(routed) == expected

    stop = texts[0][10:13]
    stopped = answers(direct, stop=[stop])
    assert stopped[2] == "stop"
    assert answers(routed, stop=[stop]) == stopped


def test_a_prefix_goes_to_the_worker_that_holds_it(fleet):
    """They are cached behind the router's back, so that only KV events can have told it."""
    rng, routed = random.Random(0), fleet.router.client()

    def cached_tokens():
        prefixes = ["".join(rng.choices(string.ascii_letters, k=160)) for _ in range(16)]
        for prefix, holder in zip(prefixes, rng.sample(fleet.stubs * 8, 16), strict=True):
            list(holder.Generate(request(prefix + "?", max_tokens=1)))
        replies = [routed.completions.create(prompt=f"{p} and", **GREEDY) for p in prefixes]
        return {reply.usage.prompt_tokens_details.cached_tokens for reply in replies}

    # A round can begin before the router has subscribed. By luck, one in 65,536 would pass.
    assert any(cached_tokens() == {160} for _ in range(3))


def test_requests_succeed_when_a_worker_is_killed(fleet):
    routed = fleet.router.client()
    prompts = [letter * 64 for letter in "abcdef"]
    expected = [
        fleet.workers[1].client(KEY).completions.create(prompt=p, **GREEDY) for p in prompts
    ]
    for prompt in prompts:  # so that the router's first choice is the one that dies
        list(fleet.stubs[0].Generate(request(prompt, max_tokens=1)))

    fleet.workers[0].kill()
    for prompt, reply in zip(prompts, expected, strict=True):
        assert (
            routed.completions.create(prompt=prompt, **GREEDY).choices[0].text
            == reply.choices[0].text
        )

"""What the gateway does so that no request harms another. The engine's part has its own tests."""

import contextlib
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest

from headrace.app.gateway import media
from headrace.app.gateway.limits import bound_reply
from headrace.app.settings import Settings
from headrace.engine.decoding import grammar
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import SamplingParams
from tests.app.live import wait_until

A, B = ({"authorization": f"Bearer sk-{name}"} for name in "ab")
LARGE = {"prompt": [5] * 200, "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}


@pytest.fixture
def keys(tmp_path):
    entries = (f'[[key]]\nname = "{name}"\nkey = "sk-{name}"\n' for name in "ab")
    (file := tmp_path / "keys.toml").write_text("".join(entries))
    return file


def test_a_reply_that_would_be_too_large_is_refused_before_any_work(serve, ledger):
    server = serve(ledger, max_reply_bytes=1 << 20)
    computed = ledger.computed
    reply = server.http.post("/v1/completions", json=LARGE)
    assert reply.status_code == 400
    assert "--max-reply-bytes" in reply.json()["error"]["message"]
    assert ledger.computed == computed
    reply = server.http.post("/v1/completions", json=LARGE | {"n": 3})
    assert reply.status_code == 200
    assert len(reply.content) < 1 << 20


def test_a_reply_without_max_tokens_ends_at_the_limit(serve):
    body = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "ignore_eos": True}
    reply = serve(max_reply_bytes=10 * 68).http.post("/v1/chat/completions", json=body).json()
    assert reply["usage"]["completion_tokens"] == 10
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("prompts", "options", "echo", "fits"),
    [
        ([12_000], {"n": 128, "logprobs": 20, "prompt_logprobs": 20}, True, False),
        ([12_000], {"logprobs": 20, "prompt_logprobs": 20}, True, True),
        ([2000] * 256, {"logprobs": 1, "prompt_logprobs": 1}, True, True),
        ([100_000] * 16, {"n": 128}, True, False),
        ([100_000] * 16, {"n": 128}, False, True),
        ([100_000], {"n": 128, "prompt_logprobs": 5, "truncate_prompt_tokens": 99}, True, True),
        ([9], {"n": 128, "max_tokens": 100_000}, False, True),
        ([9], {"best_of": 128, "max_tokens": 100_000}, False, False),
    ],
)
def test_the_default_limit_on_a_reply(prompts, options, echo, fits):
    params = SamplingParams(**{"max_tokens": 16} | options)
    with contextlib.nullcontext() if fits else pytest.raises(InvalidRequestError):
        assert bound_reply(Settings(), params, prompts, 131_072, echo=echo) is params


def test_keys_take_turns_at_tokenizing_and_the_wait_counts_from_arrival(serve, ledger, keys):
    server = serve(ledger, keys=keys)
    gate, encode = threading.Event(), server.engine.tokenizer.encode

    def held_encode(text, **options):
        assert not text.startswith("hold") or gate.wait(30)
        return encode(text[:9], **options)

    server.engine.tokenizer.encode = held_encode
    body = {"prompt": "x" * 3000, "max_tokens": 1, "truncate_prompt_tokens": 9}
    with ThreadPoolExecutor(41) as clients:

        def post(path, body, headers):
            return clients.submit(server.http.post, path, json=body, headers=headers)

        flood = [post("/tokenize", {"prompt": "hold"}, A) for _ in range(38)]
        wait_until(lambda: len(server.gateway.requests) == len(flood))
        assert post("/v1/completions", body, B).result().status_code == 200

        own = post("/v1/completions", body, A | {"x-max-wait-ms": "200"})
        wait_until(lambda: len(server.gateway.requests) == len(flood) + 1)
        ledger.gate.clear()
        busy = post("/v1/completions", body, B)
        wait_until(lambda: server.stats().running)
        time.sleep(0.2)
        gate.set()
        refusal = own.result()
        ledger.gate.set()
        assert refusal.json()["error"]["code"] == "predicted_wait"
        assert {reply.result().status_code for reply in (*flood, busy)} == {200}


def test_keys_take_turns_at_decoding_images():
    gate, order = threading.Event(), []
    jobs = [media._DECODER.submit_for("a", partial(gate.wait, 30))]
    jobs += [media._DECODER.submit_for(key, partial(order.append, key)) for key in "aaab"]
    assert not order
    gate.set()
    wait(jobs)
    assert order == list("abaa")


def test_the_first_grammar_and_control_token_find_their_tables_ready(serve, monkeypatch):
    server = serve()
    monkeypatch.setattr(grammar, "LLTokenizer", None)
    monkeypatch.setattr("tokenizers.Tokenizer", None)
    typed = "".join(server.engine.tokenizer.special_tokens.values())
    body = {"messages": [{"role": "user", "content": typed}], "max_tokens": 4}
    body["structured_outputs"] = {"regex": "[a-z]{2}"}
    reply = server.http.post("/v1/chat/completions", json=body)
    assert len(reply.json()["choices"][0]["message"]["content"]) == 2


@pytest.mark.parametrize("drain_timeout", [30, 0])
def test_a_reply_that_is_still_being_read_gets_the_drain_time(serve, caplog, drain_timeout):
    server = serve(drain_timeout=drain_timeout)
    body = json.dumps(LARGE).encode()
    with socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        reader.connect(("127.0.0.1", server.port))
        head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n"
        reader.sendall(head % len(body) + body)
        first = reader.recv(1000)
        server.on_loop(server.service.stop)
        if not drain_timeout:
            wait_until(lambda: "cut off unread" in caplog.text)
            return
        time.sleep(1.5)  # longer than what connections get after the drain
        reply = first + reader.makefile("rb").read()
    assert len(reply) > 8_000_000
    assert len(json.loads(reply.partition(b"\r\n\r\n")[2])["choices"]) == 128
    assert "cut off" not in caplog.text

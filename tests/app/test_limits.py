"""Stated limits, foreign origins, and clients that hold a connection without using it."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.app.chatting import CHAT
from tests.app.completing import COMPLETIONS, SHORT, chunks, complete, error_of, post
from tests.app.live import LiveServer, wait_until

HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: here\r\n"
LIMITS = {
    "max_body_bytes": 4000,
    "max_json_depth": 4,
    "max_json_objects": 10,
    "max_json_values": 100,
    "max_prompt_chars": 50,
    "max_prompts": 4,
    "max_n": 3,
    "max_stops": 2,
    "max_stop_chars": 5,
    "max_logit_bias": 2,
}


@pytest.fixture(scope="module")
def strict_server(tiny_llama):
    with LiveServer(tiny_llama, allowed_origins=("https://app.example",), **LIMITS) as server:
        yield server


@pytest.mark.parametrize(
    ("flag", "param", "at_the_limit", "past_it"),
    [
        ("--max-json-depth", None, {"x": [[["[[["]]]}, {"x": [[[[]]]]}),
        ("--max-json-objects", None, {"x": [{}] * 8, "y": "{{{"}, {"x": [{}] * 9}),
        ("--max-json-values", None, {"x": [0] * 95}, {"x": [0] * 96}),
        ("--max-prompt-chars", "prompt", {"prompt": ["a" * 25] * 2}, {"prompt": ["a" * 17] * 3}),
        ("--max-prompts", "prompt", {"prompt": ["a"] * 4}, {"prompt": ["a"] * 5}),
        ("--max-prompts", "n", {"prompt": ["a"] * 2, "n": 2}, {"prompt": ["a"] * 2, "n": 3}),
        ("--max-n", "n", {"n": 3}, {"n": 10**12}),
        ("--max-n", "best_of", {"best_of": 3}, {"best_of": 4}),
        ("--max-stops", "stop", {"stop": list("ab")}, {"stop": list("abc")}),
        ("--max-stop-chars", "stop", {"stop": "a" * 5}, {"stop": "a" * 6}),
        (
            "--max-logit-bias",
            "logit_bias",
            {"logit_bias": {5: 1, 6: 1}},
            {"logit_bias": {5: 1, 6: 1, 7: 1}},
        ),
    ],
)
def test_a_limit_is_exact_and_its_error_names_the_flag(
    strict_server, flag, param, at_the_limit, past_it
):
    assert complete(strict_server, **at_the_limit)
    error = error_of(post(strict_server, stream=True, **past_it), 400)
    assert flag in error["message"]
    assert error["param"] == param


@pytest.mark.parametrize("chunked", [False, True])
def test_the_size_of_a_body(strict_server, chunked):
    def send(size):
        body = json.dumps(SHORT).encode().ljust(size)
        return strict_server.http.post(COMPLETIONS, content=iter([body]) if chunked else body)

    assert send(4000).status_code == 200
    for size in (4001, 3_000_000):
        assert "--max-body-bytes" in error_of(send(size), 413)["message"]


def test_the_default_limits_are_above_what_users_send(tiny_server):
    stops = [f"stop {i}" for i in range(16)]
    bias = dict.fromkeys(range(200), -1)
    assert complete(tiny_server, n=128, max_tokens=1, stop=stops, logit_bias=bias)
    assert len(complete(tiny_server, prompt=[[5]] * 512, max_tokens=1)["choices"]) == 512
    history = [{"role": "user", "content": [{"type": "text", "text": "{a, b}"}]}] * 5000
    assert tiny_server.http.post("/tokenize", json={"messages": history}).status_code == 200


@pytest.mark.parametrize(
    ("path", "part", "method"),
    [
        (COMPLETIONS, "tokenizer", "encode"),
        ("/tokenize", "tokenizer", "encode"),
        (CHAT, "template", "render"),
    ],
)
def test_a_large_request_is_prepared_while_others_stream(
    tiny_server, monkeypatch, path, part, method
):
    served, began, may_end = tiny_server.served, threading.Event(), threading.Event()
    owner = served.chat_template if part == "template" else served.engine.tokenizer
    original = getattr(owner, method)

    def slowly(*arguments, **options):
        if not began.is_set():
            began.set()
            assert may_end.wait(30), "the event loop was blocked"
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, slowly)
    text = "a" * 5000
    body = {"messages": [{"role": "user", "content": text}]} if path == CHAT else {"prompt": text}
    body |= {"truncate_prompt_tokens": 10, "max_tokens": 1}
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(tiny_server.http.post, path, json=body)
        assert began.wait(60)
        assert chunks(tiny_server)
        may_end.set()
    assert large.result().status_code == 200


@pytest.mark.parametrize(
    "origin", ["https://other.example", "http://app.example", "http://127.0.0.1:1", "null", "//["]
)
def test_a_foreign_origin_is_refused(strict_server, tiny_server, origin):
    for server in (strict_server, tiny_server):
        reply = post(server, {"origin": origin})
        assert error_of(reply, 403)["code"] == "origin_not_allowed"
        assert "access-control-allow-origin" not in reply.headers


def test_our_own_page_is_welcome_unless_its_name_was_pointed_at_loopback(tiny_server):
    assert complete(tiny_server, {"origin": tiny_server.url})
    error_of(post(tiny_server, {"origin": "http://other.example", "host": "other.example"}), 403)


@pytest.mark.parametrize("path", ["/v1/files", "/v1/batches"])
def test_a_name_that_was_pointed_at_loopback_lists_no_stored_data(strict_server, path):
    def status(host):
        return strict_server.http.get(path, headers={"host": host}).status_code

    assert {status(host) for host in ("other.example:8000", "127.0.0.1.other.example")} == {403}
    welcome = ("localhost:8000", "[::1]:8000", "127.0.0.1", "host.docker.internal", "app.example")
    assert set(map(status, welcome)) == {200}


def test_a_listed_origin_passes_its_preflight_without_a_key_and_can_read_errors(serve):
    origin = {"origin": "https://app.example"}
    server = serve(allowed_origins=("https://app.example",), api_key="sk-a")
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
        "authorization": "",
    }
    replies = [
        server.http.options(COMPLETIONS, headers=origin | asking),
        post(server, origin),
        post(server, origin | {"authorization": ""}),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 401]
    assert {r.headers["access-control-allow-origin"] for r in replies} == {origin["origin"]}


def connect(server):
    """With buffers so small that the kernel cannot hide a reader who has stopped."""
    server.service._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    return connection


def read_until_closed(connection):
    received = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(1 << 16):
            received += piece
    return bytes(received)


def large_stream():
    body = json.dumps(SHORT | {"stream": True, "n": 8, "logprobs": 20, "max_tokens": 200}).encode()
    return HEAD + b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)


def test_a_client_that_stops_reading_is_dropped(serve):
    server = serve(client_timeout=1)
    with connect(server) as connection:
        connection.sendall(large_stream())
        wait_until(lambda: server.metric("headrace_requests_total", status="499"))
        server.wait_idle()
        assert b"[DONE]" not in read_until_closed(connection)


def test_a_client_that_pauses_holds_no_blocks_and_loses_nothing(serve):
    server = serve()
    with connect(server) as connection:
        connection.sendall(large_stream())
        wait_until(lambda: server.stats().generated_tokens == 1600)
        wait_until(lambda: server.stats().used_blocks == 0)
        assert server.gateway.requests  # it is still waiting to write
        received = read_until_closed(connection)
    *events, done = [line[6:] for line in received.split(b"\n") if line.startswith(b"data: ")]
    counts = [len(json.loads(event)["choices"][0]["logprobs"]["tokens"]) for event in events]
    assert (sum(counts), done) == (1600, b"[DONE]")
    assert len(events) < 800  # what waited was merged


@pytest.mark.parametrize(
    ("sent", "status"),
    [(b"", b""), (HEAD, b""), (HEAD + b"content-length: 10\r\n\r\n{", b"408")],
    ids=["nothing", "half a head", "half a body"],
)
def test_a_client_that_stops_sending_is_dropped(serve, sent, status):
    with connect(serve(client_timeout=1)) as connection:
        connection.sendall(sent)
        assert read_until_closed(connection)[9:12] == status


def test_a_client_that_stops_in_a_refused_body_is_dropped(serve):
    with connect(serve(client_timeout=1, max_body_bytes=5)) as connection:
        connection.sendall(HEAD + b"content-length: 10\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"
        connection.sendall(b"{")
        assert b"--max-body-bytes" in read_until_closed(connection)


def test_endless_headers_are_cut_off(serve):
    with connect(serve(client_timeout=1000)) as connection, pytest.raises(ConnectionError):
        connection.sendall(HEAD + b"long: " + b"a" * (64 << 20))

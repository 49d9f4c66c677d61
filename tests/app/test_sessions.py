import pytest
from tokenizers.processors import TemplateProcessing

from tests.app.live import LiveServer, wait_until

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def server(tiny_llama):
    """Its own, because sessions are left open."""
    with LiveServer(tiny_llama) as server:
        yield server


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def open_session(server, text=None, **shape):
    path = "/v1/sessions/" + post(server, "/v1/sessions", **shape)["id"]
    if text:
        post(server, f"{path}/append", text=text)
    return path


def test_a_session_from_creation_to_deletion(server):
    created = server.http.post("/v1/sessions").json()  # every field is optional, so the body is
    assert (created["object"], created["history_tokens"]) == ("session", 0)
    path = f"/v1/sessions/{created['id']}"
    post(server, f"{path}/append", text="Once upon")
    token_ids = server.engine.tokenizer.encode(" a time")
    assert post(server, f"{path}/append", token_ids=token_ids)["history_tokens"] == 16

    reply = post(server, f"{path}/generate", **GREEDY)
    (expected,) = post(server, "/v1/completions", prompt="Once upon a time", **GREEDY)["choices"]
    (choice,) = reply["choices"]
    assert (choice["text"], choice["token_ids"]) == (expected["text"], expected["token_ids"])
    assert (reply["object"], reply["dropped_tokens"]) == ("text_completion", 0)
    assert (reply["usage"]["completion_tokens"], choice["finish_reason"]) == (8, "length")

    info = server.http.get(path).json()
    assert (info["history_tokens"], info["cached_tokens"]) == (24, 23)
    assert server.http.delete(path).json()["deleted"] is True
    for gone in (
        server.http.get(path),
        server.http.delete(path),
        server.http.post(f"{path}/generate"),
    ):
        assert (gone.status_code, gone.json()["error"]["code"]) == (404, "session_not_found")


def test_a_stream_equals_the_whole_reply_and_both_count_what_was_dropped(server):
    whole, streamed = (
        open_session(server, "abcdefghij" * 10, sink_tokens=4, window_tokens=32) for _ in range(2)
    )
    body = GREEDY | {"logprobs": 1}
    reply = post(server, f"{whole}/generate", **body)
    *chunks, last = server.events(f"{streamed}/generate", body)

    assert last == "[DONE]"
    assert {chunk["dropped_tokens"] for chunk in chunks} == {reply["dropped_tokens"]} == {64}
    pieces = [chunk["choices"][0] for chunk in chunks]
    assert "".join(piece["text"] for piece in pieces) == reply["choices"][0]["text"]
    assert sum(len(piece["logprobs"]["tokens"]) for piece in pieces) == 8
    assert server.http.get(streamed).json()["cached_tokens"] <= 36


def test_only_the_first_text_gets_a_bos(serve):
    server = serve()
    bos = TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    server.engine.tokenizer.backend.post_processor = bos
    path = open_session(server)
    counts = [post(server, f"{path}/append", text="ab")["history_tokens"] for _ in range(2)]
    assert counts == [3, 5]


@pytest.mark.parametrize(
    ("action", "body", "param"),
    [
        ("append", {}, "token_ids"),
        ("append", {"text": ""}, "token_ids"),
        ("append", {"text": "a", "token_ids": [5]}, "token_ids"),
        ("append", {"token_ids": [-1]}, "token_ids"),
        ("append", {"token_ids": ["5"]}, "token_ids[0]"),
        ("append", {"text": "a" * 100_000}, "text"),
        ("generate", {"max_tokens": 0}, "max_tokens"),
        ("generate", {"max_tokens": 2048, "stream": True}, "max_tokens"),
        ("generate", {"prompt": "more"}, "prompt"),
        ("generate", {"echo": True}, "echo"),
        ("generate", {"n": 2}, "n"),
        ("generate", {"use_beam_search": True}, "use_beam_search"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_is_a_400_and_changes_nothing(server, action, body, param):
    path = open_session(server, "Hello")
    reply = server.http.post(f"{path}/{action}", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert server.http.get(path).json()["history_tokens"] == 5


@pytest.mark.parametrize(
    "shape", [{"sink_tokens": 4}, {"window_tokens": -1}, {"eos_token_ids": [-1]}], ids=str
)
def test_a_bad_shape_is_a_400(server, shape):
    reply = server.http.post("/v1/sessions", json=shape)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *shape)


def test_a_reply_under_a_window_is_bounded_too(server):
    path = open_session(server, "a", window_tokens=16)
    reply = server.http.post(f"{path}/generate", json={"max_tokens": 10**9})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "max_tokens")
    assert post(server, f"{path}/generate", **GREEDY)["usage"]["completion_tokens"] == 8


def test_an_empty_session_cannot_generate(server):
    reply = server.http.post(f"{open_session(server)}/generate", json={})
    assert (reply.status_code, "append" in reply.json()["error"]["message"]) == (400, True)


def test_a_busy_session_is_a_409_until_its_client_leaves(server):
    path = open_session(server, "Hello", window_tokens=32)
    endless = GREEDY | {"max_tokens": 100_000, "stream": True}
    with server.http.stream("POST", f"{path}/generate", json=endless):
        busy = server.http.post(f"{path}/append", json={"text": "a"})
        assert (busy.status_code, busy.json()["error"]["code"]) == (409, "session_busy")
    wait_until(lambda: not server.gateway.requests)
    assert post(server, f"{path}/generate", **GREEDY)["usage"]["completion_tokens"] == 8


def test_sessions_are_private_to_a_key_and_count_against_it(serve, tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text(
        '[[key]]\nname = "a"\nkey = "a"\ntokens_per_minute = 10\n[[key]]\nname = "b"\nkey = "b"\n'
    )
    server = serve(keys=keys, max_sessions=1)
    assert server.http.post("/v1/sessions").status_code == 401

    server.http.headers["authorization"] = "Bearer a"
    path = open_session(server, "a" * 100)
    assert server.http.post(f"{path}/append", json={"text": "a"}).status_code == 429
    assert server.http.get(path).json()["history_tokens"] == 100

    server.http.headers["authorization"] = "Bearer b"
    assert server.http.get(path).status_code == server.http.delete(path).status_code == 404
    full = server.http.post("/v1/sessions")
    assert (full.status_code, full.json()["error"]["code"]) == (429, "session_limit")

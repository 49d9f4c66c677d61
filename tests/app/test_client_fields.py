"""Fields that clients of vLLM and llama.cpp send, and how their requests arrive."""

import gzip
import json
import logging
import re
import socket
import zlib

import pytest

from headrace.app.gateway import context
from headrace.app.http import streams
from tests.app.chatting import ASK, CHAT, CITY, chunks, complete, refusal, save_template, saying
from tests.schemas import record
from tests.tiny import CHAT_TEMPLATE

COMPLETIONS = "/v1/completions"
BODY = json.dumps({"prompt": "abc"}).encode()


def said(server, **body):
    return complete(server, **{"seed": 1} | body).choices[0].message.content


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("apart", [False, True])
def test_an_offer_to_upgrade_is_declined_and_the_request_served(tiny_server, chunked, apart):
    head = (
        b"POST /tokenize HTTP/1.1\r\nHost: a\r\nConnection: Upgrade, HTTP2-Settings\r\n"
        b"Upgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\n"
    )
    head += b"Transfer-Encoding: chunked" if chunked else b"Content-Length: %d" % len(BODY)
    body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY) if chunked else BODY
    with socket.create_connection(("127.0.0.1", tiny_server.port), timeout=30) as connection:
        for _ in range(2):  # the connection stays usable
            connection.sendall(head + b"\r\n\r\n" + (b"" if apart else body))
            if apart:
                tiny_server.http.get("/health")
                connection.sendall(body)
            reply = b""
            while not reply.endswith(b"}"):
                reply += connection.recv(4096) or pytest.fail(f"closed after {reply}")
            assert reply.startswith(b"HTTP/1.1 200")
            assert b'"count":3' in reply


def test_a_trailing_slash_is_served_in_place(tiny_server):
    assert tiny_server.http.post("/tokenize/", content=BODY).json()["count"] == 3
    for path in ("/", "/v1/models/", "/health//", "/v1/models/tiny/"):
        assert tiny_server.http.get(path).status_code == 200


def test_a_compressed_body_is_unpacked_within_the_limit(tiny_server):
    def post(content, encoding):
        headers = {"content-encoding": encoding}
        return tiny_server.http.post("/tokenize", content=content, headers=headers)

    assert post(gzip.compress(BODY), "gzip").json()["count"] == 3
    assert post(zlib.compress(BODY), "Deflate").json()["count"] == 3
    assert post(gzip.compress(bytes(33 << 20), 1), "gzip").status_code == 413
    for broken in (BODY, gzip.compress(BODY)[:-9]):
        assert "gzip" in post(broken, "gzip").json()["error"]["message"]
    unknown = post(BODY, "zstd")
    assert (unknown.status_code, "'zstd'" in unknown.text) == (415, True)


@pytest.mark.parametrize(
    ("path", "alive"),
    [(CHAT, ": ping"), ("/v1/messages", "event: ping"), ("/v1/responses", '"sequence_number":2')],
)
def test_a_stream_begins_during_a_long_prefill(serve, ledger, monkeypatch, path, alive):
    monkeypatch.setattr(context, "_LONGEST_SILENCE", 0)
    monkeypatch.setattr(streams, "_PING_SECONDS", 0.02)
    server = serve(ledger, max_num_seqs=1)
    body = {"messages": ASK, "input": "a", "max_tokens": 2, "stream": True}
    ledger.gate.clear()
    try:
        with server.http.stream("POST", path, json=body) as reply:
            assert reply.status_code == 200
            lines = reply.iter_lines()
            next(line for line in lines if alive in line)
            late = server.http.post(path, json=body, headers={"x-max-wait-ms": "600"})
            assert late.status_code == 503  # one that has not begun still gets its status
            ledger.gate.set()
            assert re.search(r"\[DONE\]|message_stop|response.incomplete", "".join(lines))
    finally:
        ledger.gate.set()


def test_a_suffix_is_filled_in_where_the_tokenizer_can(serve, tiny_server, tmp_path):
    tokens = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
    server = serve(save_template(tmp_path, CHAT_TEMPLATE, tokens, []))
    body = {"prompt": "def f(", "suffix": "):", "return_token_ids": True}
    with saying(server, "x<|fim_pad|>y"):
        (choice,) = server.http.post(COMPLETIONS, json=body).json()["choices"]
    prompt = server.engine.tokenizer.decode(choice["prompt_token_ids"])
    assert prompt == "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"
    assert (choice["text"], choice["finish_reason"]) == ("x", "stop")
    assert "fill-in-the-middle" in refusal(tiny_server, COMPLETIONS, **body)["message"]


def test_llama_cpps_fields_are_honoured_or_refused(tiny_server):
    assert complete(tiny_server, n_predict=3, ignore_eos=True).usage.completion_tokens == 3
    assert refusal(tiny_server, lora=[{"id": 0, "scale": 1}])["param"] == "lora"
    wanted = {"type": "json_object", "schema": record(zq_berth={"const": 4})}
    assert json.loads(said(tiny_server, response_format=wanted)) == {"zq_berth": 4}


def test_guided_fields_are_structured_outputs(tiny_server):
    for kind, source in (("json", CITY), ("regex", "[a-c]{5}"), ("choice", ["yes", "no"])):
        text = said(tiny_server, **{f"guided_{kind}": source})
        assert (
            text
            == said(tiny_server, structured_outputs={kind: source})
            != said(tiny_server, max_tokens=9)
        )
    assert refusal(tiny_server, guided_regex="a", guided_choice=["a"])["param"] == "guided_choice"


def test_allowed_tokens_and_bad_words_bind_every_choice(tiny_server):
    body = {"allowed_token_ids": tiny_server.engine.tokenizer.encode("abc"), "max_tokens": 60}
    body |= {"temperature": 2, "n": 3, "seed": 1}
    free = "|".join(c.message.content for c in complete(tiny_server, **body).choices)
    assert set(free) == set("abc|")
    words = [free[:3], free[10:12]]
    for extra in ({}, {"guided_regex": "[a-z]{40}"}):
        for choice in complete(tiny_server, **body, bad_words=words, **extra).choices:
            assert len(text := choice.message.content) == (40 if extra else 60)
            assert not any(word in text for word in words)
    assert "a" not in said(tiny_server, **body, bad_words=["a"])
    for wrong in ({"allowed_token_ids": []}, {"allowed_token_ids": [9999]}, {"bad_words": [""]}):
        assert refusal(tiny_server, **wrong)["param"] in wrong


def test_only_requests_with_the_same_salt_share_a_prefix(tiny_server):
    body = {"messages": [{"role": "user", "content": "Salted. " * 20}], "max_tokens": 1}
    usages = [complete(tiny_server, **body, cache_salt=s).usage for s in ("a", "b", None, "a")]
    assert [u.prompt_tokens_details.cached_tokens > 0 for u in usages] == [False] * 3 + [True]


def test_a_chunks_tokens_spell_its_text_while_a_stop_string_may_begin(tiny_server):
    with saying(tiny_server, "I am so sorry, sir"):
        streamed = [
            c.choices[0] for c in chunks(tiny_server, logprobs=True, stop=["sorted", "sirs"])
        ]
    pairs = [(c.delta.content or "", c.logprobs.content if c.logprobs else []) for c in streamed]
    assert [text for text, _ in pairs] == ["".join(s.token for s in scores) for _, scores in pairs]
    assert "".join(text for text, _ in pairs) == "I am so sorry, sir"


def test_an_embedding_input_that_is_too_long_is_named_or_truncated(tiny_server, serve):
    body = {"input": ["a", "b" * 3000]}
    message = refusal(tiny_server, "/v1/embeddings", **body)["message"]
    assert re.search(r"input\[1\] has 3000.*truncate", message)
    reply = tiny_server.http.post("/v1/embeddings", json=body | {"truncate": True})
    assert reply.json()["usage"]["prompt_tokens"] == 1 + 2048
    lenient = serve(truncate_embeddings=True)
    assert lenient.http.post("/v1/embeddings", json=body).json()["data"] == reply.json()["data"]
    assert refusal(lenient, "/v1/embeddings", **body, truncate=False)["param"] == "input"


def test_a_refusals_log_line_names_its_code_and_parameter(tiny_server, caplog):
    with caplog.at_level(logging.INFO, "headrace"):
        refusal(tiny_server, top_p=2)
        refusal(tiny_server, messages=[{"role": "user", "content": "a" * 3000}])
        tiny_server.wait_idle()
    logged = [r.fields for r in caplog.records if getattr(r, "fields", {}).get("status") == 400]
    assert [(fields["error"], fields["param"]) for fields in logged] == [
        ("bad_request", "top_p"),
        ("context_length_exceeded", "messages"),
    ]

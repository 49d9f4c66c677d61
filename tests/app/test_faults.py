"""Faults injected under a live server. Those that end the process are in test_process.py."""

import json

import openai
import pytest

from headrace.app.chat.parser import ReplyParser
from tests.app.chatting import ASK, CHAT
from tests.app.completing import Pending, accepted, complete, error_of, held, post
from tests.app.live import wait_until
from tests.engine.ledger import CRASH_TOKEN, NAN_TOKEN


def last_event(body):
    data = body.strip().rpartition("data: ")[2]
    return data if data == "[DONE]" else json.loads(data)


@pytest.mark.parametrize("stream", [False, True])
def test_nan_logits_end_one_request_with_a_500(serve, ledger, stream):
    server = serve(ledger, max_wait=1e6)
    alone = complete(server)["choices"]
    with held(ledger):
        requests = [accepted(server), accepted(server, prompt=[5, NAN_TOKEN], stream=stream)]
        requests.append(accepted(server))
    before, poisoned, beside = (request.finish() for request in requests)
    assert poisoned[0] == 500
    assert "not finite" in json.loads(poisoned[1])["error"]["message"]
    assert json.loads(before[1])["choices"] == json.loads(beside[1])["choices"] == alone
    server.wait_idle()


def test_nan_logits_in_mid_stream_make_the_sdk_raise(serve, ledger):
    ledger.by_token[5, NAN_TOKEN] = 1000
    server, pieces = serve(ledger), []
    with pytest.raises(openai.APIError, match="not finite"):
        pieces.extend(server.client.completions.create(model=server.model, prompt=[5], stream=True))
    assert [piece.choices[0].finish_reason for piece in pieces] == [None]
    wait_until(lambda: server.metric("headrace_requests_total", status="500"))


def test_a_failed_step_fails_its_requests_and_the_server_goes_on(serve, ledger):
    server = serve(ledger, max_wait=1e6)
    expected = complete(server)["choices"]
    with held(ledger):
        streaming = accepted(server, stream=True, max_tokens=400)
        crashing = accepted(server, prompt=[CRASH_TOKEN])
    (status, events), (failed, body) = streaming.finish(), crashing.finish()
    assert (status, failed) == (200, 500)
    assert last_event(events)["error"]["code"] == "generation_failed"
    assert '"finish_reason":"' not in events
    assert "secret" not in events + body
    assert complete(server)["choices"] == expected
    assert server.http.get("/health").status_code == 200
    server.wait_idle()


def test_a_template_error_ends_one_request(serve, ledger):
    server = serve(ledger, chat_template="{{ messages[0].content }}{{ 1 // (zero | default(1)) }}")
    body = {"messages": ASK, "stream": True, "chat_template_kwargs": {"zero": 0}}
    with held(ledger):
        neighbour = accepted(server)
        assert "by zero" in error_of(server.http.post(CHAT, json=body), 400)["message"]
    assert neighbour.finish()[0] == 200


def test_a_parser_error_ends_one_request_and_its_text_goes_nowhere(
    tiny_server, monkeypatch, caplog
):
    def push(self, text, finish_reason):
        raise ValueError(ASK[0]["content"])

    monkeypatch.setattr(ReplyParser, "push", push)
    body, neighbour = {"messages": ASK, "max_tokens": 50}, Pending(tiny_server, max_tokens=200)
    whole = error_of(tiny_server.http.post(CHAT, json=body), 500)
    assert tiny_server.events(CHAT, body)[-1]["error"] == whole
    assert whole["code"] == "internal_error"
    assert neighbour.finish()[0] == 200
    tiny_server.wait_idle()
    logged = [record.fields for record in caplog.records if record.levelname == "ERROR"]
    assert [fields["error"] for fields in logged] == ["ValueError"] * 2
    assert ASK[0]["content"] not in repr([whole, logged])


def test_a_stuck_step_turns_health_red(serve, ledger):
    server = serve(ledger, step_timeout=0.05)
    assert server.http.get("/health").json() == {"status": "ok"}
    with held(ledger):
        stuck = accepted(server)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert "a step has been running" in server.http.get("/ready").json()["reason"]
        assert "has stopped" in error_of(post(server), 500)["message"]
    stuck.finish()


def test_a_dead_loop_turns_health_red(serve, ledger):
    server = serve(ledger)
    server.engine.core.scheduler.plan = lambda: 1 / 0
    assert "has stopped" in error_of(post(server, stream=True), 500)["message"]
    assert server.http.get("/health").status_code == server.http.head("/ready").status_code == 503


@pytest.mark.parametrize("drain_timeout", [0.1, 1000])
def test_what_outlasts_a_drain_or_a_second_signal_ends_with_an_error(serve, ledger, drain_timeout):
    server, forward = serve(ledger, drain_timeout=drain_timeout, max_wait=1e6), ledger.forward

    def hold_the_first_decode(embeddings, batch):
        if len(embeddings) == 1:
            ledger.gate.clear()
        return forward(embeddings, batch)

    ledger.forward = hold_the_first_decode
    streaming = Pending(server, stream=True)
    wait_until(lambda: not ledger.gate.is_set())
    ledger.forward = forward
    with held(ledger):
        queued = accepted(server)
        for _ in range(1 if drain_timeout < 1 else 2):
            server.on_loop(server.service.stop)
        (status, events), (aborted, _) = streaming.finish(), queued.finish()
    assert (status, aborted) == (200, 500)
    assert "closed" in last_event(events)["error"]["message"]

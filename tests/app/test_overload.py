"""Admission as a client sees it, clients that leave, and the work that large jobs take."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.app.chatting import ASK, CHAT
from tests.app.completing import COMPLETIONS, accepted, complete, error_of, held, post
from tests.app.live import wait_until


def backlog(server, seconds):
    """Make the step that is being held one that should end in so many seconds."""
    admission = server.engine.core.admission
    server.on_loop(lambda: setattr(admission, "step_ends_at", time.monotonic() + seconds))


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/v1/responses", "/v1/embeddings"])
def test_a_full_queue_is_a_real_503_before_any_tokenizing(serve, ledger, monkeypatch, path):
    server = serve(ledger, max_num_seqs=1, max_queued_requests=1, max_wait=1e6)
    with held(ledger):
        requests = [accepted(server), accepted(server)]
        monkeypatch.setattr(server.engine.tokenizer, "encode", None)
        monkeypatch.setattr(server.served.chat_template, "render", None)
        body = {"prompt": "a", "messages": ASK, "input": "a", "stream": True}
        reply = server.http.post(path, json=body)
        assert server.http.get("/ready").status_code == 200
    assert error_of(reply, 503)["code"] == "queue_full"
    assert int(reply.headers["retry-after"]) >= int(reply.headers["retry-after-ms"]) / 1000 > 0
    assert [request.finish()[0] for request in requests] == [200, 200]
    assert server.metric("headrace_refusals_total", reason="queue_full") == 1


def test_a_request_counts_as_its_sequences(serve, ledger):
    server = serve(ledger, max_num_seqs=2, max_queued_requests=4, max_wait=1e6)
    with held(ledger):
        first = accepted(server, n=3)
        for body in ({"n": 4}, {"prompt": ["a", "b"], "best_of": 2}):
            assert error_of(post(server, **body), 503)["code"] == "queue_full"
        second = accepted(server, n=3)
    assert first.finish()[0] == second.finish()[0] == 200


@pytest.mark.parametrize(
    ("headers", "limit"),
    [
        ({}, 900),
        ({"x-max-wait-ms": "250000"}, 250),
        ({"x-max-wait-ms": "5000000"}, 900),
        ({"x-stainless-read-timeout": "100"}, 90),
        ({"x-stainless-read-timeout": "100", "x-max-wait-ms": "80000"}, 80),
        ({"x-stainless-read-timeout": "NOT_GIVEN"}, 900),
    ],
)
def test_the_tightest_of_flag_header_and_timeout_limits_the_wait(serve, ledger, headers, limit):
    server = serve(ledger, max_wait=900)
    with held(ledger):
        first = accepted(server, n=4)
        backlog(server, limit * 1.5)
        error = error_of(post(server, headers, stream=True), 503)
        backlog(server, limit / 2)
        second = accepted(server, headers)
    assert error["code"] == "predicted_wait"
    assert f"the limit is {limit} s" in error["message"]
    assert first.finish()[0] == second.finish()[0] == 200


def test_a_lone_user_of_a_slow_machine_queues_and_a_flood_does_not(serve, ledger):
    server = serve(ledger, max_wait=1e-3)
    with held(ledger):
        title = accepted(server)
        backlog(server, 100)
        impatient = post(server, {"x-max-wait-ms": "50000"})
        own = [accepted(server), accepted(server, {"x-stainless-read-timeout": "600"})]
        own.append(accepted(server, stream=True))
        flood = post(server)
    assert "the limit is 50 s" in error_of(impatient, 503)["message"]
    assert "the limit is 0.001 s" in error_of(flood, 503)["message"]
    assert [request.finish()[0] for request in (title, *own)] == [200] * 4


def test_the_sdks_timeout_must_cover_a_whole_reply_that_is_not_streamed(serve, ledger):
    server = serve(ledger, max_wait=1e6)
    server.served.decode_time._token_seconds = 1.0
    asked = {"model": server.model, "prompt": "a", "extra_body": {"ignore_eos": True}}
    with held(ledger):
        first = accepted(server)
        backlog(server, 1000)
        with pytest.raises(openai.InternalServerError, match="the limit is 180 s"):
            server.client.completions.create(**asked, stream=True, timeout=200)
        backlog(server, 150)
        with pytest.raises(openai.InternalServerError, match="the limit is 130 s"):
            server.client.completions.create(**asked, max_tokens=50, timeout=200)
        streamed = accepted(server, {"x-stainless-read-timeout": "200"}, max_tokens=50, stream=True)
    assert first.finish()[0] == streamed.finish()[0] == 200


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "inf", ""])
def test_a_wait_that_is_no_number_is_a_400(tiny_server, value):
    assert error_of(post(tiny_server, {"x-max-wait-ms": value}), 400)["param"] == "X-Max-Wait-Ms"


def test_an_idle_server_never_refuses_for_load(serve, ledger):
    server = serve(ledger, max_wait=1e-9, max_num_seqs=1, max_queued_requests=0)
    assert len(complete(server, {"x-max-wait-ms": "0"}, prompt=["a", "b"], n=3)["choices"]) == 6


def test_what_can_never_fit_the_cache_is_a_400(serve, ledger):
    error = error_of(post(serve(ledger, kv_cache_tokens=64), prompt="a" * 64), 400)
    assert error["code"] == "context_length_exceeded"


def test_a_wait_that_runs_out_is_a_real_503_unless_prefill_has_begun(serve, ledger):
    server = serve(ledger)
    server.engine.core.admission._predict = lambda *arguments: 0.0  # which will prove wrong
    with held(ledger):
        begun = accepted(server, {"x-max-wait-ms": "1"})
        late = post(server, {"x-max-wait-ms": "50"}, stream=True)
    assert error_of(late, 503)["code"] == "wait_expired"
    assert int(late.headers["retry-after-ms"]) > 0
    assert begun.finish()[0] == 200


def test_retry_after_follows_the_backlog_with_jitter(serve, ledger):
    server = serve(ledger, max_wait=1e6)

    def hint(seconds):
        backlog(server, seconds)
        return int(post(server, {"x-max-wait-ms": "0"}).headers["retry-after-ms"]) / 1000

    with held(ledger):
        first = accepted(server)
        short, long, *capped = map(hint, [0, 40, *[1000] * 5])
    assert short < 30 < long
    assert all(60 < seconds < 61 for seconds in capped)  # the SDK ignores hints above 120 s
    assert len(set(capped)) > 1
    assert first.finish()[0] == 200


def test_the_stock_sdk_is_served_on_its_retry(serve, ledger):
    server = serve(ledger, max_num_seqs=1, max_queued_requests=0)
    server.engine.core.admission._typical_service = 2.0  # so it is asked to wait about that long
    create = server.openai(max_retries=openai.DEFAULT_MAX_RETRIES).completions.with_raw_response
    with ThreadPoolExecutor(1) as pool, held(ledger):
        first = accepted(server, max_tokens=1)
        second = pool.submit(create.create, model=server.model, prompt="a")
        wait_until(lambda: server.metric("headrace_refusals_total"))
    assert first.finish()[0] == second.result().status_code == 200
    assert second.result().retries_taken >= 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("state", ["prefilling", "decoding", "queued"])
def test_work_stops_within_a_step_of_its_client_leaving(serve, ledger, stream, state):
    server = serve(ledger, max_num_seqs=1, max_wait=1e6)
    forward, before = ledger.forward, ledger.computed
    expected = 10 if state == "decoding" else 4  # a prompt is 4 tokens

    def hold_the_last_step(*arguments):
        if ledger.computed - before == expected - 1:
            ledger.gate.clear()
        return forward(*arguments)

    with held(ledger):
        ahead = accepted(server, max_tokens=1) if state == "queued" else None
        leaver = accepted(server, stream=stream, max_tokens=400)
        if state == "decoding":
            ledger.forward = hold_the_last_step
            ledger.gate.set()
            wait_until(lambda: not ledger.gate.is_set())
        leaver.leave()
        wait_until(lambda: server.metric("headrace_requests_total", status="499"))
    assert ahead is None or ahead.finish()[0] == 200
    server.wait_idle()
    assert ledger.computed - before == expected


@pytest.mark.parametrize(
    ("prompts", "length", "n"), [(1, 40, 4), (1, 400, 4), (1, 40, 40), (10, 40, 4)]
)
def test_ten_times_the_prompt_or_n_computes_each_token_once(serve, ledger, prompts, length, n):
    server = serve(ledger, max_num_seqs=64, max_num_batched_tokens=64)
    before = ledger.computed
    body = {"prompt": [[5 + p] * length for p in range(prompts)], "n": n, "max_tokens": 5}
    assert complete(server, **body)["usage"]["completion_tokens"] == prompts * n * 5
    assert ledger.computed - before == prompts * (length + n * 4)


def test_ten_times_the_queue_costs_ten_times_the_work(serve, ledger, monkeypatch):
    server = serve(ledger, max_num_seqs=4, max_wait=1e6)
    estimator, estimates = server.engine.core.queues.estimator, []
    estimate = estimator.estimate
    monkeypatch.setattr(estimator, "estimate", lambda s: estimates.append(s) or estimate(s))

    def work(queue):
        computed = ledger.computed
        estimates.clear()
        with held(ledger):
            requests = [accepted(server, max_tokens=8) for _ in range(queue)]
        assert {request.finish()[0] for request in requests} == {200}
        server.wait_idle()
        assert ledger.computed - computed == queue * (4 + 7)
        return len(estimates)

    assert work(120) <= 11 * work(12)


def test_a_text_that_cannot_fit_is_refused_without_being_tokenized(tiny_server, monkeypatch):
    monkeypatch.setattr(tiny_server.engine.tokenizer, "encode", None)
    monkeypatch.setattr(tiny_server.served.chat_template, "render", None)
    text = "a" * 1_000_000
    body = {"prompt": text, "messages": [{"role": "user", "content": text}]}
    for path in (COMPLETIONS, CHAT):
        error = error_of(tiny_server.http.post(path, json=body), 400)
        assert error["code"] == "context_length_exceeded"

"""The figures, against known delays.

A busy machine only adds time, so the bounds over a socket are tight below and loose above. The
arithmetic is checked exactly, on given clocks.
"""

import asyncio
import json
import random
import time
from email.utils import formatdate
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from headrace.app.loadtest.client import Client, Sample, retry_after_seconds
from headrace.app.loadtest.driver import Trial, arrivals, drive
from headrace.app.loadtest.replies import Reply, ReplyError
from headrace.app.loadtest.results import Load, Targets
from headrace.app.loadtest.summary import summarize


@pytest.mark.parametrize("flags", ["", "--endpoint chat --n 4"])
def test_streamed_figures_match_known_delays(serve, measure, flags):
    server, n = serve(first_token=0.5, per_token=0.2), 4 if flags else 1
    (stage,) = measure(server, f"--concurrency 6 --requests 6 --input-tokens 20 {flags}").stages
    assert (stage.sent, stage.succeeded, server.peak) == (6, 6, 6)
    assert (stage.input_tokens, stage.output_tokens) == (6 * 20, 6 * 5 * n)
    assert 0.5 <= stage.ttft.median < 1.25
    assert 0.1 < stage.tpot.median < 0.35
    assert 1.3 <= stage.latency.median <= stage.latency.p99 <= stage.seconds < 2.6
    assert stage.output_tokens_per_second == pytest.approx(30 * n / stage.seconds)


def test_unstreamed_replies_have_only_a_total_time(serve, measure):
    (stage,) = measure(serve(first_token=0.1), "--no-stream --n 2 --requests 3").stages
    assert (stage.ttft, stage.tpot, stage.output_tokens) == (None, None, 30)
    assert stage.latency.median >= 0.1


def test_tokens_come_from_usage_and_are_never_guessed(serve, measure):
    (short,) = measure(serve(most_tokens=2), "--requests 3").stages
    assert (short.output_tokens, short.cut_short) == (6, 3)
    (silent,) = measure(serve(usage=False), "--requests 3 --slo-tpot 9").stages
    assert (silent.succeeded, silent.output_tokens_per_second, silent.passed) == (3, None, False)


def test_a_closed_loop_keeps_its_clients_busy_for_the_duration(serve, measure):
    server = serve(first_token=0.1)
    (stage,) = measure(server, "--concurrency 3 --duration 1").stages
    assert server.peak == 3
    assert 3 < stage.sent <= 30
    assert stage.seconds > 0.99


def test_an_open_loop_shows_the_queue_of_a_slow_server(serve, measure):
    server = serve(first_token=0.1, slots=1, when_full="queue")
    (stage,) = measure(server, "--rate 100 --duration 0.1").stages
    assert stage.sent == 10
    assert stage.latency.p99 >= 0.9  # the last was due within 0.1 s, and served after 1 s


def test_an_open_loop_counts_from_the_schedule_when_the_tester_is_late(serve):
    def late_bodies():
        time.sleep(0.3)
        yield {"prompt": [1], "max_tokens": 1, "stream": True}

    async def run(url):
        async with Client(url) as client:
            await drive(trial, client, late_bodies(), random.Random(0))

    trial = Trial(Load(kind="rate", level=100), requests=1)
    asyncio.run(run(serve().url))
    assert trial.samples[0].ttft >= 0.29


def test_arrivals_are_poisson():
    times = list(arrivals(5000, 100.0, random.Random(1)))
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert 0 < times[0] < times[-1] < 100
    assert stats.kstest(gaps, stats.expon(scale=100 / 5000).cdf).pvalue > 0.01


def test_the_summary_of_given_samples_is_exact():
    served = [
        Sample("succeeded", latency=i, ttft=i / 10, tpot=i / 100, input_tokens=3, output_tokens=7)
        for i in range(100, 0, -1)
    ]
    failed = [Sample("refused", f"429: wait {i / 8} s", retries=2) for i in range(20)]
    failed += [Sample("error", "500: wait 1 s")] * 5
    trial = Trial(Load(kind="rate", level=1), samples=served + failed, seconds=50)
    stage = summarize(trial, "run", Targets(latency=90, ttft=7.5, percentile=60))
    assert dict(stage.latency) == {"median": 50.5, "p90": 90, "p99": 99}
    assert (stage.ttft.p90, stage.tpot.p99) == (9, 0.99)
    assert (stage.requests_per_second, stage.output_tokens_per_second) == (2, 14)
    assert (stage.refused, stage.errors, stage.retries) == (20, 5, 40)
    assert stage.failures == {"429: wait 0.0 s": 20, "500: wait 1 s": 5}
    assert (stage.goodput, stage.attainment, stage.passed) == (1.5, 0.6, True)
    assert not summarize(trial, "run", Targets(ttft=7.5, percentile=60.1)).passed


def test_retries_back_off_exponentially(serve, measure):
    server = serve(refuse_first=3)
    (stage,) = measure(server, "--requests 1 --retries 2", status=1).stages
    first, second = (later - earlier for earlier, later in pairwise(server.arrivals))
    assert first >= 0.249
    assert second >= 0.499
    assert (stage.refused, stage.retries, stage.failures) == (1, 2, {"429: full": 1})


def test_retries_honour_retry_after_and_their_wait_counts(serve, measure):
    (stage,) = measure(serve(refuse_first=1, retry_after="1"), "--requests 1 --retries 5").stages
    assert (stage.succeeded, stage.refused, stage.retries) == (1, 0, 1)
    assert stage.ttft.median >= 1


def test_a_wait_past_the_timeout_is_not_begun(serve, measure):
    server = serve(refuse_first=1, retry_after="3600")
    (stage,) = measure(server, "--requests 1 --retries 5", status=1).stages
    assert (stage.refused, stage.retries) == (1, 0)


def test_retry_after_may_be_a_date_or_nonsense():
    assert 50 < retry_after_seconds(formatdate(time.time() + 60, usegmt=True)) <= 60
    assert [retry_after_seconds(text) for text in ("", "soon", "-1", "nan", "1.5")] == [0] * 4 + [
        1.5
    ]


@pytest.mark.parametrize(
    ("behaviour", "flags", "cause"),
    [
        ({"fault": "status"}, "--retries 3", "400: [/b] <i> [2Jbad"),
        ({"fault": "event"}, "", "out of memory"),
        ({"fault": "stop"}, "", "the reply ended before it was finished"),
        ({"fault": "reset", "first_token": 0.2}, "", "the connection broke during the reply"),
        ({"first_token": 60}, "--timeout 0.1 --model known", "no end within 0.1 s"),
    ],
)
def test_a_broken_reply_is_an_error_with_its_cause(serve, measure, behaviour, flags, cause):
    (stage,) = measure(serve(**behaviour), f"--requests 2 {flags}", status=1).stages
    assert (stage.errors, stage.retries, stage.goodput, stage.failures) == (2, 0, 0, {cause: 2})


def events(*values):
    return [f"data: {json.dumps(value, ensure_ascii=False)}\r\n\r\n".encode() for value in values]


def test_only_chunks_with_tokens_are_timed():
    reply = Reply()
    choices = [
        {"delta": {"role": "assistant", "content": ""}},
        {"delta": {"role": "assistant", "reasoning_content": "hm"}},
        {"delta": {"content": "a"}},
        {"delta": {}, "finish_reason": "stop"},
    ]
    for now, piece in enumerate(events(*({"choices": [choice]} for choice in choices))):
        reply.feed(piece, now)
    assert (reply.token_times, reply.finished) == ([1, 2], True)


def ending(index, **more):
    return {"choices": [{"index": index, "finish_reason": "length"}], **more}


def used(tokens):
    return {"usage": {"prompt_tokens": 4, "completion_tokens": tokens}}


@pytest.mark.parametrize(
    "chunks",
    [
        [ending(0), ending(1), used(8)],
        [ending(0, **used(3)), ending(1, **used(5)), used(8)],
        [ending(0, **used(3)), ending(1, **used(5))],
        [ending(1), used(5), ending(0), used(3)],
    ],
    ids=["OpenAI", "vLLM continuous", "llama-server completions", "llama-server chat"],
)
def test_usage_of_several_hypotheses_is_counted_once(chunks):
    reply = Reply()
    reply.feed(b"".join(events(*chunks)), 0)
    assert (reply.input_tokens, reply.output_tokens) == (4, 8)


@given(st.lists(st.integers(0, 300)))
def test_a_stream_may_be_cut_anywhere(cuts):
    usage = {"prompt_tokens": 4, "completion_tokens": 3}
    pieces = events(*[{"choices": [{"text": "é\u2028"}]}] * 3, {"choices": [], "usage": usage})
    stream, reply = b": ping\n\n" + b"".join(pieces) + b"data:[DONE]\n\n", Reply()
    for start, end in pairwise([0, *sorted(cuts), None]):
        reply.feed(stream[start:end], 0)
    assert (len(reply.token_times), reply.output_tokens, reply.finished) == (3, 3, True)


@pytest.mark.parametrize("data", [b"[1]", b"{", b'{"choices": [3]}', b'{"usage": {"a": 1}}'])
def test_a_foreign_reply_is_named(data):
    with pytest.raises(ReplyError, match="not an OpenAI reply"):
        Reply().take(data, 0)

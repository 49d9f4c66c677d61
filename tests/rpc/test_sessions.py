import re

import pytest

from headrace.app.rpc.proto import sessions_pb2 as pb
from tests.app.live import wait_until
from tests.rpc.live import GrpcServer, fails, key
from tests.tiny import EOS, VOCAB

PROMPT = list(range(10, 50))


class Session:
    def __init__(self, server, token_ids=(), metadata=(), **shape):
        self._stub, self.metadata = server.sessions, metadata
        request = pb.CreateSessionRequest(**shape)
        self.id = self._stub.CreateSession(request, metadata=metadata).session_id
        if token_ids:
            self.append(token_ids)

    def append(self, token_ids=(), **fields):
        request = pb.AppendTokensRequest(session_id=self.id, token_ids=token_ids, **fields)
        return self._stub.AppendTokens(request, metadata=self.metadata)

    def start(self, **sampling):
        usual = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
        request = pb.GenerateRequest(session_id=self.id, sampling_params=usual | sampling)
        return self._stub.Generate(request, metadata=self.metadata)

    def generate(self, **sampling):
        return list(self.start(**sampling))

    def info(self):
        request = pb.GetSessionInfoRequest(session_id=self.id)
        return self._stub.GetSessionInfo(request, metadata=self.metadata)

    def close(self):
        self._stub.CloseSession(pb.CloseSessionRequest(session_id=self.id), metadata=self.metadata)

    def changes(self):
        return [lambda: self.append([5]), self.generate, self.close]


@pytest.fixture(scope="module")
def server(tiny_llama):
    """Its own, because sessions are left open."""
    with GrpcServer(tiny_llama) as server:
        yield server


def tokens(frames):
    return [token for frame in frames for token in frame.tokens.token_ids]


def order(frames):
    return " ".join(frame.WhichOneof("frame") for frame in frames)


def test_turns_equal_requests_with_the_whole_history(server):
    session, history = Session(server), []
    for turn in PROMPT, [7, 8, 9]:
        history += turn
        assert session.append(turn).history_tokens == len(history)
        frames = session.generate()
        assert re.fullmatch("(tokens )+done", order(frames))
        assert tokens(frames) == server.complete(history).output_ids
        history += tokens(frames)
        assert frames[-1].done == pb.Done(
            stop_reason=pb.STOP_REASON_MAX_TOKENS, generated_tokens=8, history_tokens=len(history)
        )

    info = session.info()
    assert (info.history_tokens, info.cached_tokens, info.dropped_tokens) == (59, 58, 0)
    assert info.cached_bytes > 0
    assert 0 <= info.idle_seconds < session.info().idle_seconds


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": 0.3},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.6},
        {"frequency_penalty": -1.9},
        {"presence_penalty": -1.9},
        {"repetition_penalty": 0.2},
        {"seed": -5},
        {"logit_bias": {70: 9.5}},
        {"logit_bias": {EOS: 100}, "ignore_eos": False, "min_tokens": 3},
    ],
    ids=str,
)
def test_each_sampling_field_is_honoured(server, field):
    base = {"temperature": 1, "seed": 1, "max_tokens": 24}
    answer = tokens(Session(server, PROMPT).generate(**base | field))
    assert answer == server.complete(PROMPT, **base | field).output_ids
    assert answer != server.complete(PROMPT, **base).output_ids


def test_frames_carry_text_and_logprobs(server):
    session = Session(server)
    assert session.append(text="Hello").history_tokens == 5
    frames = session.generate(regex="[a-z]{6}", logprobs=2, ignore_eos=False)
    scores = [score for frame in frames for score in frame.tokens.logprobs]
    expected = server.complete("Hello", regex="[a-z]{6}", logprobs=2, ignore_eos=False)

    text = "".join(frame.tokens.text for frame in frames)
    assert text == server.engine.tokenizer.decode(expected.output_ids)
    logprobs = list(expected.output_logprobs.token_logprobs)
    assert [score.logprob for score in scores] == pytest.approx(logprobs, abs=1e-4)
    assert {(len(score.top_token_ids), len(score.top_logprobs)) for score in scores} == {(2, 2)}
    assert frames[-1].done.stop_reason == pb.STOP_REASON_CONSTRAINT


def test_special_tokens_are_shown_on_request(server):
    session, special = Session(server, PROMPT), {"logit_bias": {1: 100}, "max_tokens": 1}
    assert session.generate(**special)[0].tokens.text == ""
    assert session.generate(**special, skip_special_tokens=False)[0].tokens.text == "<|im_start|>"


def test_each_stop_has_its_reason_and_joins_the_history(server):
    (a,) = server.engine.tokenizer.encode("a")
    session = Session(server, PROMPT)

    frames = session.generate(logit_bias={EOS: 100}, ignore_eos=False)
    assert (tokens(frames), frames[-1].done.stop_reason) == ([EOS], pb.STOP_REASON_EOS)
    frames = session.generate(logit_bias={a: 100}, stop_token_ids=[a])
    assert (tokens(frames), frames[-1].done.stop_reason) == ([a], pb.STOP_REASON_STOP_TOKEN)
    done = session.generate(logit_bias={a: 100}, stop=["aa"])[-1].done
    assert (done.stop_reason, done.stop_string) == (pb.STOP_REASON_STOP_STRING, "aa")

    assert session.info().history_tokens == len(PROMPT) + 4
    assert tokens(session.generate()) == server.complete([*PROMPT, EOS, a, a, a]).output_ids


def test_a_session_may_set_its_own_eos(server):
    session = Session(server, PROMPT, eos_token_ids=[77])
    assert session.info().eos_token_ids == [77]
    assert tokens(session.generate(logit_bias={EOS: 100}, ignore_eos=False)) == [EOS] * 8
    frames = session.generate(logit_bias={77: 100}, ignore_eos=False)
    assert (tokens(frames), frames[-1].done.stop_reason) == ([77], pb.STOP_REASON_EOS)


def test_truncated_comes_once_and_first_when_the_window_has_slid(server):
    session = Session(server, PROMPT, sink_tokens=4, window_tokens=36)
    assert re.fullmatch("(tokens )+done", order(session.generate()))

    frames = session.generate()
    assert re.fullmatch("truncated (tokens )+done", order(frames))
    assert frames[0].truncated.dropped_tokens == 8


def test_a_window_outruns_the_context_however_the_appends_are_split(server):
    history, answers = [3 + i * i % 251 for i in range(2500)], []
    for size in 2500, 333:
        session = Session(server, sink_tokens=4, window_tokens=64)
        for start in range(0, len(history), size):
            assert session.append(history[start : start + size]).cached_tokens <= 68
        frames = session.generate()
        assert frames[0].truncated.dropped_tokens == 2500 - 68
        answers.append(tokens(frames))
    assert answers[0] == answers[1]


def test_bad_input_is_an_invalid_argument_and_changes_nothing(server):
    session = Session(server)
    with fails("INVALID_ARGUMENT", "empty"):
        session.generate()
    session.append(PROMPT)
    for cause, attempt in [
        ("max_tokens", lambda: session.generate(max_tokens=0)),
        ("context length", lambda: session.generate(max_tokens=2048)),
        ("top_p", lambda: session.generate(top_p=0)),
        ("--max-stops", lambda: session.generate(stop=["a"] * 65)),
        ("", lambda: session.generate(regex="(")),
        ("either", session.append),
        ("either", lambda: session.append([5], text="a")),
        ("vocabulary", lambda: session.append([5, VOCAB])),
        ("context length", lambda: session.append([5] * 2048)),
        ("sink_tokens", lambda: Session(server, sink_tokens=4)),
        ("context", lambda: Session(server, window_tokens=2049)),
        ("vocabulary", lambda: Session(server, eos_token_ids=[VOCAB])),
    ]:
        with fails("INVALID_ARGUMENT", cause):
            attempt()
    assert tokens(session.generate()) == server.complete(PROMPT).output_ids


def test_a_closed_or_foreign_session_is_not_found(keyed):
    closed, foreign = (Session(keyed, PROMPT, key("alice")) for _ in range(2))
    closed.close()
    foreign.metadata = key("bob")
    for session in closed, foreign:
        for attempt in session.info, *session.changes():
            with fails("NOT_FOUND"):
                attempt()
    foreign.metadata = key("alice")
    foreign.close()


def test_a_busy_session_is_aborted_and_a_cancelled_call_leaves_it_usable(server):
    session = Session(server, PROMPT)
    with server.stepping() as step:
        call = session.start(max_tokens=500)
        step(2)
        next(call)
        for attempt in session.changes():
            with fails("ABORTED", "in use"):
                attempt()
        assert session.info().idle_seconds == 0
        call.cancel()
        wait_until(lambda: not server.gateway.requests)

    sampled = session.info().history_tokens - len(PROMPT)
    assert 1 <= sampled <= 2
    expected = server.complete(PROMPT, max_tokens=sampled + 8).output_ids
    assert tokens(session.generate()) == expected[sampled:]


def test_a_cancelled_append_keeps_its_tokens(server):
    session, prompt = Session(server), [9, 8] * 400
    with server.stepping():
        request = pb.AppendTokensRequest(session_id=session.id, token_ids=prompt)
        call = server.sessions.AppendTokens.future(request)
        wait_until(lambda: server.stats().running)
        call.cancel()
        wait_until(lambda: not server.gateway.requests)
    assert tokens(session.generate()) == server.complete(prompt).output_ids


def test_an_idle_session_expires_and_a_busy_one_does_not(serve):
    server = serve(session_ttl=1)
    with server.stepping():
        busy = Session(server)
        request = pb.AppendTokensRequest(session_id=busy.id, token_ids=PROMPT)
        call = server.sessions.AppendTokens.future(request)
        idle = Session(server)
        wait_until(lambda: server.stats().sessions == 1)
        with fails("NOT_FOUND", "expired"):
            idle.info()
    assert call.result().history_tokens == len(PROMPT)


def test_too_many_sessions_are_resource_exhausted(serve):
    server = serve(max_sessions=2, kv_cache_tokens=1024)
    windowed = Session(server, window_tokens=64)
    with fails("RESOURCE_EXHAUSTED", "half the cache"):
        Session(server, window_tokens=64)
    Session(server)
    with fails("RESOURCE_EXHAUSTED", "2 sessions"):
        Session(server)
    windowed.close()
    assert Session(server, window_tokens=64).info().window_tokens == 64


def test_an_idle_session_gives_way_and_is_rebuilt(serve):
    server = serve(kv_cache_tokens=128)
    expected = server.complete(PROMPT).output_ids
    session = Session(server, PROMPT)
    server.complete([9] * 120)
    assert session.info().cached_tokens == 0
    assert tokens(session.generate()) == expected

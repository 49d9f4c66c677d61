"""Ranks as real processes: where they listen, and how they end."""

import signal

import psutil
import pytest

from headrace import Engine, SamplingParams
from headrace.engine.errors import GenerationError
from headrace.engine.worker.step import Step
from tests.app.completing import Pending, complete
from tests.app.live import wait_until
from tests.app.test_process import Process, has_ended
from tests.engine.test_same_answer import answer, prompts
from tests.models.checks import GREEDY, start
from tests.tiny import SMOL


def ranks_of(parent):
    children = [child for child in parent.children() if not has_ended(child)]
    return [child for child in children if "headrace.engine.core.ranks.child" in child.cmdline()]


def scores(result):
    return [entry.logprob for entry in result.prompt.logprobs[1:] + result.outputs[0].logprobs]


def test_two_ranks_match_one_on_loopback_and_end_with_the_engine(tiny_llama):
    me = psutil.Process()
    with start(tiny_llama) as alone:
        expected = alone.generate(prompts(2), GREEDY)
    before = {each.laddr for each in me.net_connections()}
    with start(tiny_llama, tensor_parallel_size=2) as engine:
        for ours, theirs in zip(engine.generate(prompts(2), GREEDY), expected, strict=True):
            assert scores(ours) == pytest.approx(scores(theirs), abs=1e-4)
        (rank,) = ranks_of(me)
        assert engine.client.description.rank_pids == (rank.pid,)
        opened = [c for c in me.net_connections() + rank.net_connections() if c.laddr not in before]
        assert sum(each.status == psutil.CONN_LISTEN for each in opened) == 2
        assert {each.laddr.ip for each in opened} == {"127.0.0.1"}
    assert not rank.is_running()


@pytest.mark.slow
def test_a_hung_rank_fails_a_call_from_python(tiny_llama):
    engine = start(tiny_llama, tensor_parallel_size=2, step_timeout=1)
    (rank,) = ranks_of(psutil.Process())
    rank.suspend()
    with pytest.raises(GenerationError, match="a step has been running for more than 1 s"):
        engine.generate(prompts(3), GREEDY)
    wait_until(lambda: not rank.is_running())
    with pytest.raises(GenerationError, match="the engine has stopped"):
        engine.generate("Hello")


@pytest.mark.slow
def test_a_step_that_fails_on_another_rank_stops_the_engine(tiny_llama):
    with start(tiny_llama, tensor_parallel_size=2) as engine:
        (rank,) = ranks_of(psutil.Process())
        engine.core.runner._ranks.connections[0].send(Step(added=[None]))
        wait_until(engine.fault)
        with pytest.raises(GenerationError, match="stopped: rank 1 failed with AttributeError in"):
            engine.generate("Hello")
        wait_until(lambda: not rank.is_running())


@pytest.mark.slow
def test_a_real_model_on_three_ranks():
    # In bfloat16 the distance between one rank and three would depend on the processor.
    usual = {"device": "cpu", "kv_cache_tokens": 1024, "dtype": "float32"}
    text = "Rivers meander because water runs faster on the outside of a bend, and"
    greedy = SamplingParams(temperature=0, max_tokens=4, logprobs=0, prompt_logprobs=0)
    with Engine(SMOL, **usual) as alone:
        (expected,) = alone.generate(text, greedy)
    with Engine(SMOL, tensor_parallel_size=3, **usual) as engine:
        (result,) = engine.generate(text, greedy)
        assert result.outputs[0].token_ids == expected.outputs[0].token_ids
        assert scores(result) == pytest.approx(scores(expected), abs=1e-3)
        drawn = SamplingParams(n=2, seed=1, max_tokens=3, logprobs=3, prompt_logprobs=1)
        crowd = prompts(4, length=20)
        cold = answer(engine, crowd[-1:], drawn)
        assert answer(engine, crowd[-1:], drawn) == cold
        engine.flush_cache()
        assert answer(engine, crowd, drawn) == cold


@pytest.fixture
def served(tiny_llama, tmp_path):
    """A server in mid-stream, and its processes: the gateway, rank 0 and rank 1."""
    flags = ["-tp", 2, "--port", 0, "--kv-cache-tokens", 4096, "--step-timeout", 2]
    server = Process(tmp_path, [tiny_llama, *flags], {}, module="headrace.app.cli")
    processes = [psutil.Process(server.process.pid)]
    try:
        server.wait_until_ready()
        processes += processes[0].children(recursive=True)
        assert len(processes) == 3
        assert "on 2 ranks" in server.message
        complete(server)
        yield server, processes
        wait_until(lambda: all(map(has_ended, processes)), 10)
    finally:
        server.http.close()
        for process in processes:
            if not has_ended(process):
                process.kill()
        server.process.wait()


def streaming(server, max_tokens):
    request = Pending(server, stream=True, max_tokens=max_tokens)
    wait_until(lambda: "headrace_running_sequences 1" in server.http.get("/metrics").text)
    return request


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "sent", "cause"),
    [
        (1, signal.SIGKILL, "rank 1 was ended by signal 9"),
        (0, signal.SIGKILL, "was ended by signal 9"),
        (0, signal.SIGSTOP, "blocked for more than 2 s"),
    ],
)
def test_a_rank_that_dies_or_hangs_ends_the_server(served, rank, sent, cause):
    server, processes = served
    request = streaming(server, 2000)
    processes[1 + rank].send_signal(sent)
    assert cause in request.finish()[1]
    assert server.process.wait(30) == 1


@pytest.mark.slow
def test_a_killed_gateway_takes_even_a_stopped_rank_with_it(served):
    _, (gateway, _, rank) = served
    rank.suspend()
    gateway.kill()


@pytest.mark.slow
def test_sigterm_to_every_process_drains(served):
    server, processes = served
    request = streaming(server, 100)
    for process in processes:
        process.terminate()
    assert request.finish()[1].endswith("data: [DONE]\n\n")
    assert server.process.wait(30) == 0

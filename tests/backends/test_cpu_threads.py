"""The pool that stands in for OpenMP, as it must on a Mac."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch

from headrace.engine.backends.sampling import SampleRow, SamplingBatch
from headrace.engine.errors import StartupError
from tests.backends.cpu_cases import native, random

BEST = native.instruction_sets()[0]


def backend(threads):
    from headrace.engine.backends.cpu.backend import CpuBackend

    return CpuBackend(torch.bfloat16, BEST, threads, openmp=False)


def start(monkeypatch, threading):
    """A backend of three threads, and the ids of those that it has started."""
    from headrace.engine.backends.cpu.startup import create_backend

    create_backend(torch.bfloat16, 3, None)  # so that torch has started its own
    monkeypatch.setenv("HEADRACE_CPU_THREADING", threading)
    before = seconds_by_thread()
    return create_backend(torch.bfloat16, 3, None), seconds_by_thread().keys() - before.keys()


def seconds_by_thread():
    return {each.id: each.user_time + each.system_time for each in psutil.Process().threads()}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline


def step(ops, x, weight):
    """Packs, multiplies and samples, each large enough to be shared out."""
    logits = ops.linear(x, ops.pack(weight))
    rows = [SampleRow(uniform=0.3, temperature=1.0, top_logprobs=2)] * len(x)
    return torch.cat([logits, ops.sample(logits, SamplingBatch.of(rows))], dim=1)


@pytest.mark.parametrize("threads", [2, 7])
def test_callers_that_share_a_pool_get_the_bits_of_one_thread(threads):
    x, weight, ops = random(18, 40), random(4000, 40), backend(threads)
    expected = step(backend(1), x, weight)
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(lambda _: torch.equal(step(ops, x, weight), expected), range(60)))


def test_the_pools_threads_work_then_sleep_and_end_with_the_backend(monkeypatch):
    ops, threads = start(monkeypatch, "pool")
    assert len(threads) == 2

    def spent():
        return [seconds for id, seconds in seconds_by_thread().items() if id in threads]

    def all_have_worked(ops, x, linear):
        ops.linear(x, linear)
        return min(spent()) > 0.02

    def all_sleep():
        before = spent()
        time.sleep(0.1)
        return spent() == before

    eventually(partial(all_have_worked, ops, random(256, 1024), ops.pack(random(1024, 1024))))
    eventually(all_sleep)
    del ops
    eventually(lambda: not spent())


def test_an_unknown_kind_of_threads_is_refused(monkeypatch):
    with pytest.raises(StartupError, match=r"HEADRACE_CPU_THREADING must be one of auto, .*pool"):
        start(monkeypatch, "fibers")

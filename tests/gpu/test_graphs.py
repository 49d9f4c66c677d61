"""A whole model's steps: replayed from persistent buffers, eager, and batch-invariant."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from headrace.engine.backends.batch import pending_token
from headrace.engine.backends.cuda import graphs
from headrace.engine.backends.cuda.capture import CaptureError
from headrace.engine.backends.sampling import Penalties, SampleRow, SamplingBatch
from headrace.engine.models.loader import load_model
from headrace.engine.options import EngineOptions
from headrace.engine.worker.caches import Caches, plan_caches
from tests.gpu.support import (
    Span,
    assert_close,
    contents,
    hardware_only,
    make_batch,
    reference,
    tuned,
)

pytestmark = pytest.mark.gpu

SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 128}  # so that few graphs are recorded


class Bound:
    """The tiny model with a cache of zeros."""

    def __init__(self, folder, backend):
        self.model = load_model(EngineOptions(model=folder), backend)
        self.rebind()

    def rebind(self):
        self.cache = Caches(self.model, plan_caches(self.model), 16, 16, 0).paged
        self.cache.data.zero_()

    def logits(self, spans, token_ids=None, previous=None):
        batch = make_batch(spans, token_ids=token_ids)
        if token_ids is None:
            batch.token_ids[:] = 3 + 7 * batch.positions % 200
        staged = self.model.backend.stage(batch, previous)
        return self.model.logits(self.model.forward(self.model.embed(staged), staged))


STEPS = [
    [Span([1], 0, 3), Span([2], 0, 4, sinks=1, window=2), Span([3], 0), Span([4], 0)],
    [Span([1], 3), Span([2], 4, sinks=1, window=2), Span([3], 1), Span([4], 1)],
    # The same graph with a row fewer, in another order, and with wider block tables.
    [Span([3, 5, 6], 2), Span([1], 4), Span([2], 5, sinks=1, window=2)],
    [Span([1], 5)],
    # Two mixed steps of one graph.
    [Span([7, 8], 0, 20), Span([1], 6), Span([2], 6, 3, sinks=1, window=2)],
    [Span([4, 9], 2, 17)],
]


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_steps_match_the_reference_and_padding_stores_nothing(tiny_model, enforce_eager):
    actual = Bound(tiny_model, tuned(torch.float32, enforce_eager=enforce_eager, **SMALL))
    expected = Bound(tiny_model, reference(torch.float32))
    for spans in STEPS:
        assert_close(actual.logits(spans), expected.logits(spans), torch.float32)
        assert_close(contents(actual.cache), contents(expected.cache), torch.float32)


def rows_run(ops):
    """From spans to the number of rows, padding included, that a stack sees."""
    ops.scale = lambda x, factor: x + len(x)
    stack = ops.compile(lambda ops, x, batch: ops.scale(x, 1.0))

    def run(spans):
        staged = ops.stage(make_batch(spans))
        hidden = stack(torch.zeros(len(staged.token_ids), 1, device=ops.device), staged)
        assert len(hidden) == len(staged.token_ids)
        return hidden[0].item()

    return run


def test_steps_that_fit_run_from_the_persistent_buffers(monkeypatch):
    monkeypatch.setattr(graphs, "_TABLE_CAPACITY", 2000)
    run, decode = rows_run(tuned(max_num_seqs=24, max_num_batched_tokens=128)), Span([0], 0)
    assert [run([decode] * count) for count in (1, 3, 5, 17, 25)] == [1, 4, 8, 24, 25]
    assert [run([Span([0] * 9, 0, count)]) for count in (3, 17, 100, 129)] == [4, 32, 128, 129]
    assert run([*[decode] * 20, Span([0] * 3, 0, 40)]) == 64
    assert run([Span([0], 0, 5)] * 24) == 128  # every sequence has drafts
    assert run([Span([0] * 700, 0)] * 3) == 3


@pytest.mark.parametrize(("most", "expected"), [(16, [4, 20]), (0, [3, 20])])
def test_a_graph_that_cannot_be_recorded_is_named_and_done_without(monkeypatch, most, expected):
    recorder = graphs.recorder

    def fragile(device):
        def record(step):
            if step.args[0].rows > most:
                raise CaptureError("capture failed")
            return recorder(device)(step)

        return record

    monkeypatch.setattr(graphs, "recorder", fragile)
    ops = tuned(max_num_seqs=4, max_num_batched_tokens=32)
    run = rows_run(ops)
    assert [run([Span([0], 0)] * 3), run([Span([0, 0], 0, 20)])] == expected
    assert ("with a prompt run without" if most else "no step replays") in ops.warnings[-1]


def test_a_step_that_fails_before_its_capture_is_not_put_to_a_vote(monkeypatch):
    """The other ranks would be waiting in a collective, and never come to vote."""
    monkeypatch.setattr(graphs, "recorder", lambda device: lambda step: 1 / 0)
    ops, votes = tuned(), []
    ops.unanimous = votes.append
    with pytest.raises(ZeroDivisionError):
        rows_run(ops)([Span([0], 0)])
    assert not votes


def test_a_sampler_that_cannot_be_recorded_runs_eagerly(monkeypatch):
    def fail(step):
        raise CaptureError("capture failed")

    monkeypatch.setattr("headrace.engine.backends.cuda.sampler.recorder", lambda device: fail)
    ops = tuned()
    draw, hidden = ops.compile_draw(torch.neg), torch.tensor([[2.0, 1, 3]], device=ops.device)
    assert draw(hidden, SamplingBatch.of([SampleRow()]), None)[0, 0] == 1
    assert "the sampler run without graphs" in ops.warnings[0]


def test_after_a_second_bind_only_the_new_cache_is_written(tiny_model):
    bound = Bound(tiny_model, tuned())
    first, old = bound.logits([Span([1], 0)]), bound.cache
    old.data.zero_()
    bound.rebind()
    with ThreadPoolExecutor(1) as worker:  # as in the engine: not the thread that built it
        assert torch.equal(worker.submit(bound.logits, [Span([1], 0)]).result(), first)
    assert bound.cache.data.any()
    assert not old.data.any()


def test_batch_invariant_logits_are_the_same_however_tokens_are_batched(tiny_model):
    bound = Bound(tiny_model, tuned(**SMALL))

    def own(first, count):
        return Span([1, 2, 3, 4, 5], first, count, sinks=2, window=60)

    whole = bound.logits([own(0, 68)])
    pieces = [  # the first 57 tokens stay cached
        bound.logits([Span([6], 0, 3), own(57, 9)])[3:],
        bound.logits([own(66, 1)]),
        bound.logits([Span([6], 3), Span([7], 0), own(67, 1)])[2:],
    ]
    assert torch.equal(torch.cat(pieces), whole[57:])


@hardware_only
def test_many_steps_are_queued_without_waiting_for_the_device(tiny_model):
    bound = Bound(tiny_model, tuned())
    ops = bound.model.backend

    def generate(wait):
        draws, downloads, token = None, [], 5
        for position in range(12):
            spans = [Span([1], position), Span([2], 0, 1 + position % 2)]
            logits = bound.logits(spans, [token] * (2 + position % 2), draws)
            penalties = Penalties(0.5, 0.5, 1.2, np.array([token], np.int32), 0)
            row = SampleRow(0, position / 12, 1.0, 20, 0.9, penalties=penalties, top_logprobs=2)
            draws, token = ops.sample(logits, SamplingBatch.of([row]), draws), pending_token(0)
            downloads.append(ops.download([draws]))
            if wait:
                downloads[-1]()
        return downloads

    expected = [wait()[0] for wait in generate(wait=True)]
    with torch.cuda.device(ops.device):
        torch.cuda._sleep(2 * 10**9)  # cycles: the host queues every step before the first runs
    torch.cuda.set_sync_debug_mode("error")
    try:
        downloads = generate(wait=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    np.testing.assert_array_equal([wait()[0] for wait in downloads], expected)

"""The sampler on the device against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.engine.backends.batch import pending_token
from headrace.engine.backends.cuda.paths import Paths
from headrace.engine.backends.sampling import Penalties, SamplerOutput, SampleRow, SamplingBatch
from tests.gpu.support import DEVICE, randn, reference, tuned

pytestmark = pytest.mark.gpu

PREVIOUS = torch.tensor([[3.0, 0, 0], [-1, 0, 0], [17, 0, 0]])


def sample(logits, rows, sampler="shared"):
    on_device = logits.to(DEVICE, copy=True)
    table = (
        tuned(paths=Paths(sampler=sampler))
        .sample(on_device, SamplingBatch.of(rows), PREVIOUS.to(DEVICE))
        .cpu()
    )
    torch.testing.assert_close(on_device.cpu(), logits, rtol=0, atol=0, equal_nan=True)
    return table


def check(logits, rows, sampler="shared"):
    table = sample(logits, rows, sampler)
    torch.testing.assert_close(
        table, reference().sample(logits, SamplingBatch.of(rows), PREVIOUS), rtol=1e-5, atol=1e-4
    )
    return table[:, SamplerOutput.TOKEN].int().tolist()


def random_row(rng, logits):
    def maybe(value, otherwise):
        return value if rng.random() < 0.5 else otherwise

    source, vocab = int(rng.integers(len(logits))), logits.shape[1]
    likely = logits[source].topk(12).indices.numpy().astype(np.int32)
    history = np.append(rng.choice(likely, 20), pending_token(rng.integers(3))).astype(np.int32)
    return SampleRow(
        source=source,
        uniform=rng.random(),
        temperature=rng.choice([0, 0.3, 1, 2]),
        top_k=maybe(int(rng.integers(1, 60)), 0),
        top_p=maybe(rng.uniform(0.1, 1), 1),
        min_p=maybe(rng.uniform(0, 0.1), 0),
        bias=maybe((likely[:3], np.array([-np.inf, 1.5, -2], np.float32)), None),
        penalties=maybe(Penalties(0.4, -0.3, 1.3, history, int(rng.integers(22))), None),
        mask=maybe(rng.integers(2**32, size=(vocab + 31) // 32, dtype=np.uint32), None),
        top_logprobs=int(rng.integers(-1, 4)),
        processed=maybe(True, False),
        target=maybe(-1, maybe(-1, int(rng.choice(likely)))),
    )


@pytest.mark.parametrize(
    ("vocab", "count"), [(45, 16), (4200, 5), pytest.param(8300, 12, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("sampler", ["shared", "by row"])
def test_random_rows(vocab, count, sampler):
    rng, logits = np.random.default_rng(vocab), 3 * randn(3, vocab)
    check(logits, [random_row(rng, logits) for _ in range(count)], sampler)


def test_ties_are_kept_and_the_lowest_id_comes_first():
    logits = torch.tensor([[-1.0, 0.0, 2.0, -0.0, 2.0, -torch.inf]])
    row = SampleRow(temperature=1, uniform=0.999, top_logprobs=8, processed=True)
    rows = [replace(row, temperature=0), replace(row, top_k=1), replace(row, top_k=3)]
    rows += [replace(row, top_p=1e-50), replace(row, min_p=1), replace(row, top_k=2**40)]
    assert check(logits, rows) == [2, 4, 4, 4, 4, 4]


def test_ties_and_draws_across_chunks():
    logits = torch.full((1, 4200), -torch.inf)
    logits[0, [7, 8, 4100, 4199]] = torch.tensor([1.0, 2.0, 2.0, 1.0])  # the middle chunk is empty
    row = SampleRow(temperature=1, top_logprobs=5)
    rows = [replace(row, uniform=uniform) for uniform in (0.1, 0.49, 0.51, 0.9)]
    assert check(logits, [*rows, SampleRow(top_logprobs=1, target=4199)]) == [
        7,
        8,
        4100,
        4199,
        4199,
    ]


def test_penalty_counts_stay_on_the_device_and_follow_any_history(monkeypatch):
    from headrace.engine.backends.cuda import sampler_tables

    ops, logits, sent = tuned(), randn(1, 40), []
    upload = sampler_tables.upload
    monkeypatch.setattr(
        sampler_tables,
        "upload",
        lambda arrays, to: sent.append(len(arrays[-1])) or upload(arrays, to),
    )
    one, other = np.random.default_rng(0).integers(30, size=(2, 300), dtype=np.int32)

    def step(*histories, output_start=100):
        penalties = [Penalties(0.1, 0.2, 1.3, history, output_start, 3) for history in histories]
        rows = SamplingBatch.of(
            [SampleRow(penalties=p, top_logprobs=6, processed=True) for p in penalties]
        )
        actual = ops.sample(logits.to(DEVICE), rows).cpu()
        torch.testing.assert_close(actual, reference().sample(logits, rows), rtol=0, atol=1e-4)
        return sent[-1]

    assert [step(one[:120]), step(one[:121]), step(one[:200])] == [120, 33, 111]
    assert step(one[:201], one[:202], other) == 33 + 33 + 300  # drafts, and a stranger
    assert step(one[:202], output_start=50) == 202
    assert [step(other), step(other[:9]), step(other[:80])] == [300, 9, 80]  # the row is reused


@pytest.mark.parametrize("capacity", [1 << 12, 104], ids=["graph", "too large for it"])
def test_the_head_and_the_sampler_replay_from_persistent_buffers(monkeypatch, capacity):
    monkeypatch.setattr("headrace.engine.backends.cuda.sampler._TABLE_CAPACITY", capacity)
    ops, rng, heads = tuned(max_num_seqs=4), np.random.default_rng(2), []
    draw = ops.compile_draw(lambda hidden: heads.append(len(hidden)) or 3 * hidden)
    steps = []
    for count in (4, 3, 1):
        hidden = randn(count, 45, seed=count)
        rows = SamplingBatch.of([random_row(rng, hidden) for _ in range(count)])
        actual = draw(hidden.to(DEVICE), rows, PREVIOUS.to(DEVICE))
        steps.append((actual, reference().sample(3 * hidden, rows, PREVIOUS)))
    for actual, expected in steps:  # only now: a later step must not overwrite an earlier table
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-5, atol=1e-4)
    assert (3 in heads) == (capacity == 104)  # a graph pads three rows to four


def test_extreme_values_draw_a_possible_token():
    logits = torch.tensor([[-torch.inf, 1.0, 5.0, 3.0, -torch.inf]])
    row = SampleRow(temperature=1)
    rows = [row, replace(row, uniform=1 - 1e-12), replace(row, temperature=1e-300, uniform=0.9)]
    rows += [replace(row, top_p=1 - 1e-7), replace(row, top_k=4)]
    assert check(logits, rows) == [1, 3, 2, 1, 1]


def test_a_bad_row_fails_alone():
    logits = randn(4, 40)
    logits[1, 39], logits[2, 39], logits[3] = torch.nan, torch.inf, -torch.inf
    first_32 = np.array([2**32 - 1], np.uint32)  # shorter than the vocabulary: the rest is banned
    rows = [SampleRow(source, 0.5, 1.0, mask=first_32, top_logprobs=2) for source in range(4)]
    tokens = check(logits, [*rows, SampleRow(mask=np.zeros(2, np.uint32))])
    assert 0 <= tokens[0] < 32
    assert tokens[1:] == [-1] * 4


def test_a_row_is_the_same_alone_and_in_any_group(monkeypatch):
    monkeypatch.setattr("headrace.engine.backends.cuda.sampler_tables._GROUP_ROWS", 2)
    rng, logits = np.random.default_rng(1), 3 * randn(3, 300)
    rows = [SampleRow(1, 0.3, 0.8, top_logprobs=1)]
    rows += [replace(random_row(rng, logits), top_logprobs=1) for _ in range(4)]
    assert torch.equal(sample(logits, rows), torch.cat([sample(logits, [row]) for row in rows]))


@pytest.mark.parametrize("row", [SampleRow(source=1), SampleRow(target=8)])
def test_an_index_out_of_range_never_reaches_the_device(row):
    with pytest.raises(IndexError):
        sample(randn(1, 8), [row])

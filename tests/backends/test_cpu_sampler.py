"""The native sampler against the float64 reference."""

import numpy as np
import pytest
import torch

from headrace.engine.backends.sampling import Penalties, SamplerOutput, SampleRow, SamplingBatch
from tests.backends.cpu_cases import backends, every_isa, random

pytestmark = every_isa


def random_row(rng, sources, size):
    def pick(*options):
        return options[rng.integers(len(options))]

    ids = rng.permutation(size)[:5].astype(np.int32)
    values = np.array([3, -np.inf, 0.5, -2, 9], np.float32)[: len(ids)]
    history = rng.integers(0, min(size, 20), 30, dtype=np.int32)
    mask = rng.integers(0, 2**32, -(-size // 32), dtype=np.uint32)
    mask[1::2] = 0
    return SampleRow(
        source=int(rng.integers(sources)),
        uniform=rng.random(),
        temperature=pick(0.0, 0.3, 1.0, 1.7),
        top_k=pick(0, 0, 1, 5, 300, 10**12),
        top_p=pick(1.0, 1.0, 0.9513, 0.5171, 1e-9),
        min_p=pick(0.0, 0.0, 0.05, 1.0),
        bias=pick(None, (ids, values)),
        penalties=pick(None, Penalties(0.5, 0.25, 1.3, history, 12)),
        mask=pick(None, None, mask),
        top_logprobs=pick(-1, 0, 3, 20),
        processed=pick(False, True),
        target=pick(-1, -1, -1, int(rng.integers(size))),
    )


@pytest.mark.parametrize("size", [1, 7, 257, 3001])
def test_mixed_rows_match_the_reference(isa, size):
    torch.manual_seed(size)
    logits = random(5, size) * torch.tensor([[0.1], [1], [5], [3], [2]])
    logits[3] = logits[3].round()  # ties at every cut
    logits[4, 1::3] = -torch.inf
    rng, before = np.random.default_rng(size), logits.clone()
    rows = [random_row(rng, len(logits), size) for _ in range(200)]
    native, reference = backends(isa, "float32")
    table = native.sample(logits, SamplingBatch.of(rows))
    torch.testing.assert_close(
        table, reference.sample(logits, SamplingBatch.of(rows)), rtol=1e-6, atol=1e-5
    )
    assert torch.equal(logits, before)
    for row, drawn in zip(rows[:40], table, strict=False):
        assert torch.equal(
            native.sample(logits, SamplingBatch.of([row]))[0, : SamplerOutput.TOP],
            drawn[: SamplerOutput.TOP],
        )


@pytest.mark.parametrize("spread", [1e-4, 0.5, 3.0])
def test_the_nucleus_is_exact_on_a_whole_vocabulary(isa, spread):
    torch.manual_seed(0)
    logits = random(1, 49152) * spread
    rows = [
        SampleRow(temperature=0.8, top_p=top_p, top_logprobs=0, processed=True, target=last)
        for top_p in (0.3, 0.95)
        for last in [int(logits.argmin())]
    ]
    native, reference = backends(isa, "float32")
    # The least likely token is outside, so its rank is one more than the size of the nucleus.
    assert torch.equal(
        native.sample(logits, SamplingBatch.of(rows)),
        reference.sample(logits, SamplingBatch.of(rows)),
    )


def test_a_flat_row_is_drawn_evenly(isa):
    tokens = [0, 1, 255, 256, 30000, 49151]
    rows = [SampleRow(uniform=(t + 0.5) / 49152, temperature=1, top_p=0.9) for t in tokens]
    table = backends(isa, "float32")[0].sample(torch.zeros(1, 49152), SamplingBatch.of(rows))
    assert table[:, SamplerOutput.TOKEN].tolist() == tokens


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
@pytest.mark.parametrize("temperature", [1e-300, 1e-6, 1.0, 1e300])
def test_extremes_draw_only_possible_tokens(isa, uniform, temperature):
    logits = torch.full((1, 600), -torch.inf)
    logits[0, 300], logits[0, 310] = 2, 1
    rows = [SampleRow(uniform=uniform, temperature=temperature, top_p=p) for p in (1.0, 0.999)]
    expected = 310 if uniform and temperature >= 1 else 300
    table = backends(isa, "float32")[0].sample(logits, SamplingBatch.of(rows))
    assert table[:, SamplerOutput.TOKEN].tolist() == [expected, expected]


def test_a_broken_row_fails_alone(isa):
    logits = torch.zeros(4, 300)
    logits[0, 299], logits[1, 5], logits[2], logits[3, 7] = torch.nan, torch.inf, -torch.inf, 1
    rows = [SampleRow(source, top_logprobs=1) for source in range(4)]
    rows.append(SampleRow(3, mask=np.zeros(10, np.uint32)))
    table = backends(isa, "float32")[0].sample(logits, SamplingBatch.of(rows))
    assert table[:, SamplerOutput.TOKEN].tolist() == [-1, -1, -1, 7, -1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (SampleRow(source=1), "source"),
        (SampleRow(target=40), "to score"),
        (SampleRow(temperature=float("nan")), "temperature"),
        (SampleRow(bias=(np.array([40], np.int32), np.ones(1, np.float32))), "biased"),
        (SampleRow(penalties=Penalties(0, 0, 1, np.array([-1], np.int32), 0)), "penalised"),
        (SampleRow(penalties=Penalties(0, 0, 1, np.array([1], np.int32), 2)), "history"),
        (SampleRow(mask=np.ones(1, np.uint32)), "mask"),
    ],
)
def test_wrong_rows_are_refused(isa, row, message):
    with pytest.raises(ValueError, match=message):
        backends(isa, "float32")[0].sample(torch.zeros(1, 40), SamplingBatch.of([row]))

"""Each CPU sampler, fed by the engine's own random numbers, draws from the right distribution."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from headrace.engine.backends.sampling import SamplerOutput
from headrace.engine.backends.select import select_backend
from headrace.engine.options import EngineOptions
from headrace.engine.worker.sampling_rows import SamplingRows
from headrace.engine.worker.step import Draw, NewRow, SamplingState


def draw(backend, logits, count, **shaping):
    rows = SamplingRows(1)
    rows.add(NewRow(0, SamplingState(seed=7, **shaping)))
    draws = {i: Draw(choice=i % 4) for i in range(count)}
    batch = rows.batch([0] * count, [i // 4 for i in range(count)], [0] * count, draws)
    sampler = select_backend(EngineOptions(backend=backend, device="cpu"))
    return np.array(SamplerOutput(sampler.sample(logits[None], batch).numpy()).tokens)


def test_a_seed_keeps_its_random_numbers_from_release_to_release():
    rows = SamplingRows(1)
    rows.add(NewRow(0, SamplingState(seed=-7, temperature=1.0), choice=2))
    assert rows.batch([0], [1000], [0], {}).params["uniform"].tolist() == [0.8682952019535077]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("shaping", "weights"),
    [
        ({}, [40, 25, 15, 10, 6, 4]),
        ({"temperature": 0.5}, [1600, 625, 225, 100, 36, 16]),
        ({"top_k": 4}, [40, 25, 15, 10]),
        ({"top_p": 0.7}, [40, 25, 15]),
        ({"top_k": 4, "top_p": 0.7}, [40, 25]),  # top_p is taken of what top_k left
        ({"min_p": 0.2}, [40, 25, 15, 10]),
    ],
)
def test_frequencies(backend, shaping, weights):
    logits = torch.tensor([4.0, 6, 10, 15, 25, 40]).log()
    tokens = 5 - draw(backend, logits, 2000, **{"temperature": 1.0} | shaping)
    assert tokens.max() == len(weights) - 1
    assert chisquare(np.bincount(tokens), 2000 * np.array(weights) / sum(weights)).pvalue > 0.001


@pytest.mark.parametrize(("backend", "count"), [("reference", 400), ("cpu", 4000)])
def test_a_flat_row_of_a_whole_vocabulary(backend, count):
    tokens = draw(backend, torch.zeros(49152), count, temperature=1.0, top_p=0.95)
    assert chisquare(np.bincount(tokens // 3072, minlength=16)).pvalue > 0.001
    assert chisquare(np.bincount(tokens % 16, minlength=16)).pvalue > 0.001

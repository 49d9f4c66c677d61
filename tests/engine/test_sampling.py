"""Each CPU sampler, fed by the engine's own random numbers, draws from the right distribution."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from headrace.engine.backends.batch import SamplerOutput, SampleRow
from headrace.engine.backends.select import select_backend
from headrace.engine.decoding.sampling import _uniform
from headrace.engine.options import EngineOptions


def draw(backend, logits, count, **shaping):
    rows = [SampleRow(uniform=_uniform(7, i % 4, i // 4), **shaping) for i in range(count)]
    sampler = select_backend(EngineOptions(backend=backend, device="cpu"))
    return sampler.sample(logits[None], rows)[:, SamplerOutput.TOKEN].long().numpy()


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

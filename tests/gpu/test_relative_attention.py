import pytest
import torch

from tests.gpu.support import HALF, assert_close, randn, reference, tuned
from tests.relative import RelativeLayer

pytestmark = pytest.mark.gpu


def assert_right(dtype, start, chunks, **sizes):
    """Against the reference, and with the same bits in these chunks."""
    tokens = sum(chunks)

    def run(make, chunks):
        layer = RelativeLayer(make(dtype), **sizes, blocks=(start + tokens) // 16 + 1)
        for seed, pages in enumerate(layer.cache.pages[0] if start else ()):
            pages.copy_(randn(*pages.shape, seed=seed))
        x = randn(tokens, layer.width).to(dtype)
        return layer.run(x.float() if make is reference else x, chunks, start)

    results = run(tuned, [tokens])
    for result, expected in zip(results, run(reference, [tokens]), strict=True):
        assert_close(result, expected, dtype)
    assert all(map(torch.equal, run(tuned, chunks), results))


def test_inklings_operations():
    assert_right(torch.float32, 0, [6, 1], heads=4, size=12, profiles=3, extent=5)


@pytest.mark.slow
@pytest.mark.parametrize("window", [0, 270])
def test_a_bias_that_reaches_into_an_earlier_segment(window):
    assert_right(HALF, 600, [17, 1], heads=6, size=128, profiles=16, extent=270, window=window)

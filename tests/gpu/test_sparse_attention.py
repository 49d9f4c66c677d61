import pytest
import torch

from tests.gpu.support import INTERPRETED, assert_close, randn, reference, tuned
from tests.sparse import SparseLayer

pytestmark = pytest.mark.gpu

# With one head, half the scores tie at zero.
SMALL = {"heads": 6, "size": 24, "index_heads": 1, "dim": 12, "chosen": 5, "ratio": 2}


def test_ties_go_to_the_earlier_group_and_chunks_change_no_bit():
    layer = SparseLayer(tuned(torch.float32), **SMALL)
    x = randn(21, layer.width)
    groups, attended = layer.run(x, [21])
    expected = SparseLayer(reference(torch.float32), **SMALL).run(x, [21])
    assert torch.equal(groups, expected[0])
    assert_close(attended, expected[1], torch.float32)
    chunked = SparseLayer(layer.ops, **SMALL).run(x, [17, 1, 3])
    assert torch.equal(chunked[0], groups) and torch.equal(chunked[1], attended)


@pytest.mark.slow
def test_scores_choices_and_keys_that_take_several_tiles(monkeypatch):
    from headrace.engine.backends.cuda.kernels import indexer

    tokens, chosen = (84, 18) if INTERPRETED else (5000, 512)
    if INTERPRETED:
        monkeypatch.setattr(indexer, "_RUN", 16)
        monkeypatch.setattr(indexer, "_KEY_BYTES", 0)
    sizes = {"heads": 16, "size": 256, "index_heads": 4, "dim": 128, "chosen": chosen}
    ours, theirs = (
        SparseLayer(make(torch.float32), **sizes, blocks=tokens // 16 + 1)
        for make in (tuned, reference)
    )
    x = randn(tokens, ours.width)
    (groups, attended), expected = ours.run(x, [tokens - 1, 1]), theirs.run(x, [tokens])
    same = (groups == expected[0]).all(dim=1)  # two scores may differ by less than their rounding
    assert same.float().mean() > 0.99
    assert_close(attended[same], expected[1][same], torch.float32)

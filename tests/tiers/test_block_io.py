import numpy as np
import pytest
import torch

from headrace.engine.worker.block_io import DeviceBlocks, block_io
from tests.models.checks import start
from tests.tiers.moving import assert_blocks_can_move


@pytest.mark.parametrize(
    ("backend", "options"),
    [("reference", {}), ("reference", {"kv_cache_dtype": "fp8"}), ("cpu", {"dtype": "bfloat16"})],
    ids=str,
)
def test_a_block_comes_back_with_the_same_bits(tiny_llama, backend, options):
    with start(tiny_llama, backend, **options) as engine:
        assert_blocks_can_move(engine)


def test_a_block_has_the_layers_of_the_draft_model(tiny_llama):
    with start(tiny_llama, draft_model=tiny_llama) as engine:
        io = engine.core.runner.block_io()
        assert io.block_bytes == 16 * 4 * (64 + 2 * (2 * 2 * 2 * 16))


@pytest.mark.parametrize("kind", [block_io, DeviceBlocks])
def test_a_copy_touches_its_own_block_or_state_only(kind):
    cache, hidden, states = torch.randn(3, 2, 5, 4), torch.randn(5, 6), torch.randn(3, 70)
    before = cache.clone(), hidden.clone(), states.clone()
    views = [cache.view(torch.uint8).movedim(2, 0), hidden.view(torch.uint8)]
    io = kind(views, [states.view(torch.uint8)])
    row = np.empty(io.block_bytes, np.uint8)
    io.export_block(1, row)
    io.import_block(3, row)
    assert row.tobytes() == cache[:, :, 1].numpy().tobytes() + hidden[1].numpy().tobytes()
    assert io.state_pieces == 3
    for piece in range(3):
        io.export_block(5 + 2 * 3 + piece, row)
        io.import_block(5 + piece, row)
    assert not row[10 * 4 :].any()
    assert cache.equal(before[0][:, :, [0, 1, 2, 1, 4]])
    assert hidden.equal(before[1][[0, 1, 2, 1, 4]])
    assert states.equal(before[2][[2, 1, 2]])

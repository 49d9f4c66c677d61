import numpy as np
import pytest
import torch

from headrace.engine.worker.block_io import DeviceBlocks, HostBlocks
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


@pytest.mark.parametrize("kind", [HostBlocks, DeviceBlocks])
def test_a_copy_touches_its_own_block_only(kind):
    cache, hidden = torch.randn(3, 2, 5, 4), torch.randn(5, 6)
    before = cache.clone(), hidden.clone()
    io = kind([cache.view(torch.uint8).movedim(2, 0), hidden.view(torch.uint8)])
    row = np.empty(io.block_bytes, np.uint8)
    io.export_block(1, row)
    io.import_block(3, row)
    assert row.tobytes() == cache[:, :, 1].numpy().tobytes() + hidden[1].numpy().tobytes()
    assert cache.equal(before[0][:, :, [0, 1, 2, 1, 4]])
    assert hidden.equal(before[1][[0, 1, 2, 1, 4]])

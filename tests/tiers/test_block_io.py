import numpy as np
import pytest
import torch

from headrace.engine.worker.block_io import DeviceBlocks, block_io
from tests.models.checks import GEMMA, GREEDY, random_ids, save_model, start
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


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_nothing_of_a_blocks_last_holder_is_exported(tmp_path, backend):
    kinds = ["full_attention"] + ["sliding_attention"] * 12  # too many for groups of one layer
    save_model(tmp_path, "gemma3_text", layer_types=kinds, **GEMMA | {"num_hidden_layers": 13})
    with start(tmp_path, backend, kv_offload_gib=0.001) as engine:
        pool, device = engine.core.cache.pool, engine.core.tiers._device

        def exported_after(leftover):
            engine.flush_cache()
            for block in range(pool.total):
                device.io.import_block(block, np.full(device.io.block_bytes, leftover, np.uint8))
            engine.generate([random_ids(17)], GREEDY)
            keys = filter(None, map(pool.key_of, range(pool.total)))
            row = device.new_row()
            return {key: row.tobytes() for key in keys if device.export(key, row)}

        rows = exported_after(1)
        assert len(rows) == device.groups == 7
        assert [key.group for key, row in exported_after(2).items() if row != rows[key]] == []
        layers = (
            np.frombuffer(row, np.uint8)[16 * 64 * 4 :].reshape(2, -1) for row in rows.values()
        )
        assert sum(each.any(axis=1).sum() for each in layers) == len(kinds)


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

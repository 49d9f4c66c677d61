"""Shared with the GPU's tests."""

import numpy as np

from headrace.engine.params import SamplingParams
from tests.models.checks import random_ids

GREEDY = SamplingParams(temperature=0, max_tokens=1, logprobs=0, prompt_logprobs=0)


def assert_blocks_can_move(engine):
    """Each cached block is exported, spoiled, and imported again: the answer keeps its bits."""
    prompt, io, pool = random_ids(40), engine.core.runner.block_io(), engine.core.cache.pool
    engine.generate([prompt], GREEDY)
    (expected,) = engine.generate([prompt], GREEDY)

    blocks = [block for block in range(pool.total) if pool.key_of(block)]
    rows = np.empty((len(blocks), io.block_bytes), np.uint8)
    for block, row in zip(blocks, rows, strict=True):
        io.export_block(block, row)
        io.import_block(block, np.zeros_like(row))
    (spoiled,) = engine.generate([prompt], GREEDY)
    for block, row in zip(blocks, rows, strict=True):
        io.import_block(block, row)
    (result,) = engine.generate([prompt], GREEDY)

    assert io.block_bytes * pool.total == engine.limits.cache_bytes
    assert result.prompt.cached_tokens == 32
    assert result == expected
    assert spoiled.outputs != expected.outputs
    assert spoiled.prompt.logprobs[:32] != expected.prompt.logprobs[:32]

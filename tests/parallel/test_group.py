"""The collectives, and the shares that they join."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from headrace.engine.backends.parallel import group as module
from headrace.engine.backends.parallel.group import RankGroup
from headrace.engine.backends.reference.backend import ReferenceBackend
from headrace.engine.backends.shard import Shard


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sum_has_one_order_at_every_length(tmp_path, dtype):
    rows = module.SCATTER_BYTES // 100 + 1
    terms = torch.randn(3, rows, 50, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = (terms[0].float() + terms[1] + terms[2]).to(dtype)
    parts = [slice(None), slice(1), slice(7, 20), slice(5, None)]

    def sums(rank):
        group = RankGroup(
            Shard(rank, 3), ReferenceBackend(torch.device("cpu"), torch.float32), tmp_path
        )
        found = [group.sum(terms[rank, part]) for part in parts]
        return found, group.least(rank + 5, -rank), group.unanimous(rank != 1)

    with ThreadPoolExecutor(3) as pool:
        for found, least, unanimous in pool.map(sums, range(3)):
            assert all(map(torch.equal, found, (expected[part] for part in parts)))
            assert (least, unanimous) == ([5, -2], False)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("count", [77, 112, 259, 2880, 14336])
def test_shares_cover_all_once_and_are_nearly_even(size, count):
    for share in (Shard.neurons, Shard.tokens):
        runs = [range(count)[share(Shard(rank, size), count)] for rank in range(size)]
        assert [each for run in runs for each in run] == list(range(count))
        assert 0 < min(map(len, runs)) >= max(map(len, runs)) - 32


def test_a_repeated_kv_head_is_that_of_the_ranks_queries():
    for rank in range(8):
        shard = Shard(rank, 8)
        assert {head // 8 for head in range(16)[shard.heads(16)]} == set(range(2)[shard.heads(2)])

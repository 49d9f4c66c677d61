"""The arithmetic that sizes the cache on a GPU, and the choice of graph sizes."""

import pytest

from headrace.engine.backends.cuda.graphs import decode_buckets
from headrace.engine.backends.cuda.memory import MemoryProfile
from headrace.engine.backends.cuda.staging import FEW_TOKENS
from headrace.engine.errors import StartupError

GIB = 1 << 30


def test_the_cache_takes_what_the_share_leaves():
    profile = MemoryProfile(total=80 * GIB, free=63 * GIB, held=16 * GIB, step=2 * GIB)
    assert profile.cache_budget(0.5) == (20.5 * GIB, 60 * GIB)


def test_memory_that_another_process_holds_is_not_counted_on():
    profile = MemoryProfile(total=80 * GIB, free=10 * GIB, held=16 * GIB, step=2 * GIB)
    assert profile.cache_budget(0.9) == (7 * GIB, 7 * GIB)


def test_no_room_names_the_options_that_help():
    profile = MemoryProfile(total=24 * GIB, free=7 * GIB, held=16 * GIB, step=2 * GIB)
    with pytest.raises(StartupError, match=r"holds 16\.0.*gpu_memory_utilization \(now 0\.7\)"):
        profile.cache_budget(0.7)


@pytest.mark.parametrize(
    ("sequences", "largest"), [(1, FEW_TOKENS), (33, 40), (256, 256), (9999, 512)]
)
def test_the_largest_graph_holds_a_full_batch(sequences, largest):
    assert decode_buckets(sequences)[-1].tokens == largest

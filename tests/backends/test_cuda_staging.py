"""What the host sends to a GPU in a step, and how evenly it shares attention's work out."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace.engine.backends.block_tables import BlockTables
from headrace.engine.backends.cuda import block_tables, splits, staging, transfer
from headrace.engine.backends.cuda.block_tables import DeviceTables
from headrace.engine.backends.cuda.splits import SEGMENT, count_programs, share_out
from headrace.engine.worker.persistent_batch import PersistentBatch
from headrace.engine.worker.step import Decodes, Step, TableEdit

CPU, BLOCK = torch.device("cpu"), 16


def keys_of_each_program(keys):
    programs = share_out(np.array(keys, np.int32)).tolist()
    return [
        sum(min(SEGMENT, keys[own] - at) for at in range(first * SEGMENT, keys[own], n * SEGMENT))
        for own, first, n in programs
    ]


def unevenness(keys):
    work = keys_of_each_program(keys)
    return max(work) / np.mean(work)


@pytest.mark.parametrize("short", [1, 100, 500])
def test_one_long_context_among_short_ones_takes_at_most_twice_an_even_share(short):
    assert unevenness([100_000] + [short] * 63) <= 2


def test_that_check_notices_a_context_that_is_not_split(monkeypatch):
    monkeypatch.setattr(splits, "_MOST_EXTRA", 1)
    assert unevenness([100_000] + [100] * 63) > 30


def test_a_large_even_batch_is_not_split():
    assert len(keys_of_each_program([2000] * 256)) == 256


@given(st.lists(st.integers(1, 200_000) | st.integers(1, 600), min_size=1, max_size=300))
def test_every_key_has_one_program_and_a_graph_has_room_for_all(keys):
    keys.sort(reverse=True)
    work = keys_of_each_program(keys)
    assert sum(work) == sum(keys)
    assert len(work) <= count_programs(len(keys))


def decode(batch, lengths, edits=()):
    batch.update(Step(table_edits=list(edits)))
    rows = list(range(len(lengths)))
    host = batch.pack(Decodes(rows, [n - 1 for n in lengths], [0] * len(rows)), [])
    return staging.stage_batch(host, None, CPU)


def integers_sent(tables, longest, monkeypatch):
    """In a step in which one sequence takes a new block."""
    batch, lengths, sent = PersistentBatch(tables, BLOCK), [longest] + [17] * 63, []
    last = (longest - 1) // BLOCK
    decode(batch, [longest - 1, *lengths[1:]], [TableEdit(0, 0, [list(range(last))] * 2)])

    def counted(arrays, device):
        sent.append(sum(each.size for each in arrays))
        return transfer.upload(arrays, device)

    for module in (staging, block_tables):
        monkeypatch.setattr(module, "upload", counted)
    staged = decode(batch, lengths, [TableEdit(0, last, [[77], [88]])])
    starts = [group.tiles[0].records[0, 3] for group in staged.groups]
    assert [staged.block_tables[start + last] for start in starts] == [77, 88]
    assert staged.block_tables[starts[1] + last - 1] == last - 1
    return sum(sent)


def test_a_step_sends_no_more_for_a_longer_context(monkeypatch):
    def sent(longest):
        return integers_sent(DeviceTables(2, 64, 8192, CPU), longest, monkeypatch)

    assert sent(100_001) <= sent(1601) + 3 * count_programs(64) < 3000
    assert integers_sent(BlockTables(2, 64), 100_001, monkeypatch) > 800_000


def test_tables_that_outgrow_their_width_stay_right(monkeypatch):
    assert integers_sent(DeviceTables(2, 64, 100, CPU), 1601, monkeypatch) > 2 * 64 * 100

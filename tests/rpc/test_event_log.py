import asyncio

import pytest

from headrace.app.rpc.interceptor import OutOfRangeError
from headrace.app.rpc.kv_events import EventLog
from headrace.engine.cache.block_pool import BlockKey
from headrace.engine.cache.events import BlockRemoved, BlockStored


def digest(number):
    return number.to_bytes(8) * 2


def stored(number, parent=None):
    return BlockStored(BlockKey("", digest(number)), parent and digest(parent), [number] * 16)


def removed(number):
    return BlockRemoved(BlockKey("", digest(number)))


async def test_one_turn_makes_one_batch_that_keeps_order_and_chains():
    log = EventLog()
    batches = log.follow(0)
    for event in stored(1), stored(2, 1), stored(3, 1), removed(2), removed(3), stored(4, 3):
        log.record(event)
    chain, branch, gone, later = (await anext(batches)).events

    assert [block.block_hash for block in chain.stored.blocks] == [1, 2]
    assert not chain.stored.HasField("parent_block_hash")
    assert (branch.stored.parent_block_hash, len(branch.stored.blocks)) == (1, 1)
    assert gone.removed.block_hashes == [2, 3]
    assert (later.event_id, later.stored.parent_block_hash) == (4, 3)


async def test_a_burst_is_cut_into_messages_that_any_client_accepts():
    log = EventLog()
    batches = log.follow(0)
    for number in range(1, 5001):
        log.record(stored(number, number - 1 or None))

    hashes, sizes = [], []
    while len(hashes) < 5000:
        batch = await anext(batches)
        (event,) = batch.events
        assert event.stored.parent_block_hash == len(hashes)
        hashes += [block.block_hash for block in event.stored.blocks]
        sizes.append(batch.ByteSize())
    assert hashes == list(range(1, 5001))
    assert len(sizes) > 1
    assert max(sizes) < 1 << 20


async def test_a_stalled_subscriber_holds_nothing_back():
    log = EventLog(history_size=2000)
    stalled = log.follow(0)
    for number in range(1, 101):
        log.record(stored(number))
        await asyncio.sleep(0)

    with pytest.raises(OutOfRangeError):
        await anext(stalled)
    with pytest.raises(OutOfRangeError):
        log.follow(1)
    assert (await anext(log.follow(99))).events[0].stored.blocks[0].block_hash == 99

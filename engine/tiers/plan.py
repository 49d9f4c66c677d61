"""Finds the longest prefix that the device and some sources have between them."""

from collections.abc import Sequence as Listed
from typing import NamedTuple

from headrace.engine.cache.events import BlockKey
from headrace.engine.cache.manager import KVCacheManager
from headrace.engine.cache.states import STATE_GROUP
from headrace.engine.scheduling.sequence import Sequence
from headrace.engine.tiers.blocks import BlockSource
from headrace.engine.tiers.device import DeviceCache

_ELSEWHERE = -1  # in a block table, a block that the device lacks


class RestorePlan(NamedTuple):
    cached: int  # tokens of the prefix as it is
    tokens: int  # that the restore adds
    present: list[int]  # the blocks of the longer prefix that the device has
    positions: dict[BlockKey, int]  # in their tables, of those that it lacks; rising
    state: list[BlockKey]  # the pieces of the recurrent state at its end, if it lacks that
    sources: dict[BlockKey, BlockSource]  # of both


def plan_restore(
    cache: KVCacheManager,
    device: DeviceCache,
    sources: Listed[BlockSource],
    sequence: Sequence,
    cached: int,
) -> RestorePlan | None:
    """Plans to fetch what follows the `cached` blocks, each from the first source that has it.

    It returns None if the sources add nothing.
    """
    context, size = sequence.context, sequence.context.block_size
    if context.has_blocks or cached >= len(digests := context.prefix_digests()):
        return None
    found: dict[BlockKey, BlockSource] = {}

    def is_elsewhere(key: BlockKey) -> bool:
        if source := next((source for source in sources if source.has(key)), None):
            found[key] = source
        return source is not None

    def locate(tenant: str, digest: bytes, group: int) -> int | None:
        if group != STATE_GROUP:
            if (block := cache.pool.find(tenant, digest, group)) is not None:
                return block
            return _ELSEWHERE if is_elsewhere(BlockKey(tenant, digest, group)) else None
        first = BlockKey(tenant, digest, device.groups)
        is_whole = device.has(first) or (
            is_elsewhere(first) and all(map(is_elsewhere, device.state_keys(tenant, digest)))
        )
        return _ELSEWHERE if is_whole else None

    scores = sequence.request.unscored > 0
    longer = cache.prefixes.find(context, with_hidden_states=scores, locate=locate)
    if longer.blocks <= cached:
        return None
    entries = sorted(
        (position, BlockKey(context.tenant, digests[position], group), block)
        for group, table in enumerate(longer.tables)
        for position, block in enumerate(table.held, table.released)
    )
    present = [block for _, _, block in entries if block != _ELSEWHERE]
    positions = {key: position for position, key, block in entries if block == _ELSEWHERE}
    state = [k for k in device.state_keys(context.tenant, digests[longer.blocks - 1]) if k in found]
    if not (needed := {key: found[key] for key in (*positions, *state)}):
        return None
    tokens = (longer.blocks - cached) * size
    return RestorePlan(cached * size, tokens, present, positions, state, needed)

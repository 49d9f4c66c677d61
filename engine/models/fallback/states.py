"""Stands in for the paged cache when a model keeps a cache of its own for each sequence."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from headrace.engine.backends.batch import Ints
from headrace.engine.backends.kv_cache import KVCache
from headrace.engine.cache.layout import CacheLayout


@dataclass
class _State:
    length: int  # the tokens that it has seen
    cache: Any


class StateCache(KVCache):
    """Blocks hold token ids, and pay for the model's own cache of the sequence that has them.

    Such a state lasts until one of its blocks goes to another sequence. So a session never loses
    its state, and all states together never take more bytes than the blocks stand for.
    """

    def __init__(
        self, layout: CacheLayout, blocks: int, block_size: int, least_tokens: int
    ) -> None:
        """Every sequence has blocks for `least_tokens`, however short it is."""
        super().__init__(layout, block_size)
        self._least_tokens = least_tokens
        self._token_ids = np.zeros((blocks, block_size), np.int32)
        self._owners = np.full(blocks, -1)  # the first block of the sequence that each was last in
        self._states: dict[int, _State] = {}  # by the first block

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._drop_states([target])
            self._token_ids[target] = self._token_ids[source]
            if source in self._states:
                self._owners[target] = target
                self._states[target] = copy.deepcopy(self._states[source])

    def copy_layers(
        self, slots: Sequence[int], sources: Sequence[int], targets: Sequence[int]
    ) -> None:
        raise NotImplementedError("a model's own cache has no layers to copy")

    def token_ids(self, table: Ints, length: int) -> Ints:
        return self._token_ids[table].ravel()[:length]

    def take(self, table: Ints, start: int, end: int) -> Any:
        """The cache after a sequence's first `start` tokens, or None, with room to reach `end`."""
        state = self._states.pop(int(table[0]), None)
        blocks = table[: -(-max(end, self._least_tokens) // self.block_size)]
        self._owners[self._owners == table[0]] = -1
        self._drop_states(blocks.tolist())
        self._owners[blocks] = table[0]
        return state.cache if state and state.length == start else None

    def write(self, slots: Ints, token_ids: Sequence[int]) -> None:
        self._token_ids.ravel()[slots] = token_ids

    def put(self, table: Ints, length: int, cache: Any) -> None:
        self._states[int(table[0])] = _State(length, cache)

    def _drop_states(self, blocks: list[int]) -> None:
        """Forget the sequences that had these blocks before."""
        for owner in set(self._owners[blocks].tolist()) - {-1}:
            self._states.pop(owner, None)
            self._owners[self._owners == owner] = -1


def size_of(cache: Any) -> int:
    """The bytes of every tensor that it holds, whatever its class."""
    seen: set[int] = set()
    size, pending = 0, [cache]
    while pending:
        if id(value := pending.pop()) in seen or isinstance(value, (type, nn.Module)):
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            size += value.nbytes
        elif isinstance(value, (list, tuple, dict)):
            pending += value.values() if isinstance(value, dict) else value
        elif hasattr(value, "__dict__"):
            pending += vars(value).values()
    return size

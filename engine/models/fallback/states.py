"""Stands in for the paged cache when a model keeps a cache of its own for each sequence."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from headrace.engine.backends.batch import Ints
from headrace.engine.backends.kv_cache import KVCache


@dataclass
class _State:
    length: int  # the tokens that it has seen
    cache: Any
    size: int  # bytes


class StateCache(KVCache):
    """A block holds token ids, and perhaps the model's cache as it was after the last of them.

    So a state follows its block through forks, preemption and sessions. Any state may be missing,
    and is then computed again from the ids.
    """

    layers = 1

    def __init__(self, blocks: int, block_size: int, budget: int) -> None:
        self.block_size = block_size
        self._budget = budget  # bytes
        self._token_ids = np.zeros((blocks, block_size), np.int32)
        self._states: dict[int, _State] = {}  # by block, the least recently used first

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._token_ids[target] = self._token_ids[source]
            self._states.pop(target, None)
            if source in self._states:
                self._states[target] = copy.deepcopy(self._states[source])

    def copy_layers(self, slots: Sequence[int], sources: range, targets: range) -> None:
        raise NotImplementedError("a model's own cache has no layers to copy")

    def token_ids(self, table: Ints, length: int) -> Ints:
        return self._token_ids[table].ravel()[:length]

    def take(self, table: Ints, length: int) -> Any:
        """The cache after a sequence's first `length` tokens, for it to change; or None."""
        index = (length - 1) // self.block_size
        state = self._states.get(int(table[index])) if length else None
        if state is None or state.length != length:
            return None
        if length % self.block_size:
            return self._states.pop(int(table[index])).cache
        # A full block is shared by forks without being copied, so its state stays for a while.
        if index:
            self._states.pop(int(table[index - 1]), None)
        return copy.deepcopy(state.cache)

    def write(self, slots: Ints, token_ids: Sequence[int]) -> None:
        self._token_ids.ravel()[slots] = token_ids
        for block in np.unique(slots // self.block_size).tolist():
            self._states.pop(block, None)

    def put(self, table: Ints, length: int, cache: Any) -> None:
        block = int(table[(length - 1) // self.block_size])
        self._states[block] = _State(length, cache, size_of(cache))

    def evict(self, spared: int) -> None:
        """Down to the budget, but not the latest `spared` states, whose sequences are running."""
        excess = sum(state.size for state in self._states.values()) - self._budget
        for block in list(self._states)[:-spared]:
            if excess <= 0:
                break
            excess -= self._states.pop(block).size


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

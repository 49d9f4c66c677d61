"""A run of tokens, and the cache blocks that hold their keys and values."""

import copy
from array import array
from collections.abc import Sequence
from typing import Protocol

from headrace.engine.cache.hashes import BlockHashes
from headrace.engine.cache.policies import UNLIMITED, BlockTable, CachePolicy, SinkWindow
from headrace.engine.info import ModelInfo


class ContextOwner(Protocol):
    """Keeps a context from one request to the next."""

    def take_back(self) -> None:
        """No request and no step uses the context any more."""


class Context:
    """Positions count from the first token. Only the `KVCacheManager` changes its blocks."""

    def __init__(
        self, tenant: str, policies: Sequence[CachePolicy], hashes: BlockHashes, info: ModelInfo
    ) -> None:
        self.tenant = tenant
        self.policies = policies  # of each cache group
        self.tables = [BlockTable() for _ in policies]
        self.hashes = hashes
        self.owner: ContextOwner | None = None
        self.sink_window = policies[0] if isinstance(policies[0], SinkWindow) else None
        self.block_size = policies[0].block_size
        self.lookahead = min(policy.lookahead for policy in policies)
        self.recomputable = all(policy.recomputable for policy in policies)

        self.tokens = array("i")  # without the dropped ones
        self.length = 0  # with them
        self.dropped = 0  # tokens that a `SinkWindow` has cut out
        self.computed = 0
        self.writable = 0  # positions from `computed` up to here have blocks of their own
        self.published = 0  # blocks
        self.edited_from: int | None = None  # where the runner's copy of the tables goes stale
        self.promised: list[bytes] = []  # the digests that later requests may count on
        self._prompts: list[range] = []  # the positions that were given, and not sampled
        self._info = info

    @property
    def has_blocks(self) -> bool:
        return bool(self.tables[0].blocks)

    @property
    def shareable(self) -> int:
        """Up to here, keys and values are what any prompt with these tokens would give."""
        if not (self._info.prefix_cacheable and self._prompts):
            return 0
        end = UNLIMITED if self._info.output_cacheable else self._prompts[0].stop
        window = self.sink_window
        return min(end, window.sinks + window.window - 1) if window else end

    def append_prompt(self, token_ids: Sequence[int]) -> None:
        continues = self._prompts and self._prompts[-1].stop == self.length
        start = self._prompts.pop().start if continues else self.length
        self.tokens.extend(token_ids)
        self.length += len(token_ids)
        self._prompts.append(range(start, self.length))

    def truncate(self, length: int) -> None:
        """Take back the latest `append_prompt`, of which nothing was computed."""
        del self.tokens[length - self.dropped :], self.hashes.digests[length // self.block_size :]
        self.length = length
        if kept := range(self._prompts.pop().start, length):
            self._prompts.append(kept)

    def token_ids(self, start: int, end: int) -> list[int]:
        return self.tokens[start - self.dropped : end - self.dropped].tolist()

    def prompt_parts(self, start: int, end: int) -> list[range]:
        parts = (range(max(start, part.start), min(end, part.stop)) for part in self._prompts)
        return [part for part in parts if part]

    def keys_before(self, position: int) -> int:
        return position - self.dropped

    def slot(self, position: int) -> int:
        """In the first cache group."""
        block, offset = divmod(position - self.dropped, self.block_size)
        return self.tables[0].blocks[block] * self.block_size + offset

    def prefix_digests(self) -> list[bytes]:
        """Of the blocks that could come from the cache. The last token is always computed."""
        count = min(self.length - 1, self.shareable) // self.block_size
        self.hashes.extend(self.tokens, count)
        return self.hashes.digests[:count]

    def will_publish(self, index: int, digest: bytes) -> bool:
        """Whether block `index` is still to be computed here, and has this content."""
        digests = self.hashes.digests
        return self.published <= index < len(digests) and digests[index] == digest

    def note_edit(self, index: int) -> None:
        self.edited_from = index if self.edited_from is None else min(index, self.edited_from)

    def forget_dropped(self) -> None:
        """Let the tokens follow the blocks that were cut out of the tables."""
        gone = self.tables[0].dropped * self.block_size - self.dropped
        if gone and self.sink_window:
            first = self.sink_window.sink_blocks
            del self.tokens[first * self.block_size : first * self.block_size + gone]
            self.dropped += gone
            self._prompts[1:] = [part for part in self._prompts[1:] if part.stop > self.computed]
            self.note_edit(first)

    def copy(self) -> "Context":
        child = copy.copy(self)
        child.tokens, child._prompts, child.promised = self.tokens[:], self._prompts[:], []
        child.tables = [BlockTable(t.blocks[:], t.released, t.dropped) for t in self.tables]
        child.hashes = copy.copy(self.hashes)
        child.hashes.digests = self.hashes.digests[:]
        return child

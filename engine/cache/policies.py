"""What each kind of layer needs of a sequence's past, and so which blocks it may give back."""

from dataclasses import dataclass, field

UNLIMITED = 1 << 62
SESSION_CHUNK = 256  # tokens that a windowed session may compute at once, which bounds its blocks


@dataclass(slots=True)
class BlockTable:
    """One cache group's blocks for one context."""

    blocks: list[int] = field(default_factory=list)
    released: int = 0  # leading entries whose blocks were given back; they keep their places
    dropped: int = 0  # entries that were cut out after the sinks

    @property
    def held(self) -> list[int]:
        return self.blocks[self.released :]


class CachePolicy:
    """Full attention, which needs every token. The other policies are its subclasses."""

    lookahead = UNLIMITED  # tokens past the computed ones that may have blocks
    recomputable = True  # if not, its blocks are never taken from it

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def first_block(self, computed: int) -> int:
        """The first that a cached prefix of so many tokens must still have."""
        return 0

    def peak_blocks(self, length: int) -> int:
        """The most that a context holds on its way to this length."""
        return self.blocks_for(length)

    def admitted_tokens(self, length: int, computed: int) -> int:
        """How many tokens must have blocks before a sequence starts to run."""
        return min(length, computed + self.lookahead)

    def trim(self, table: BlockTable, computed: int) -> list[int]:
        """Take from the table, and return, the blocks that no later token can see."""
        return []


class OwnCache(CachePolicy):
    """A model's own cache. Blocks for `least` tokens pay for the part of it that never grows."""

    def __init__(self, block_size: int, least: int) -> None:
        super().__init__(block_size)
        self.least = least

    def peak_blocks(self, length: int) -> int:
        return self.blocks_for(max(length, self.least))

    def admitted_tokens(self, length: int, computed: int) -> int:
        return max(length, self.least)


class SlidingWindow(CachePolicy):
    """A layer whose queries see only the latest `window` tokens."""

    def __init__(self, block_size: int, window: int, lookahead: int) -> None:
        super().__init__(block_size)
        self.window = window
        self.lookahead = lookahead

    def first_block(self, computed: int) -> int:
        return max(0, computed - self.window + 1) // self.block_size

    def peak_blocks(self, length: int) -> int:
        # One more at each end: the window is not aligned, and is trimmed once a block.
        return min(self.blocks_for(length), self.blocks_for(self.window + self.lookahead) + 2)

    def trim(self, table: BlockTable, computed: int) -> list[int]:
        gone = table.blocks[table.released : self.first_block(computed)]
        table.released += len(gone)
        return gone


class SinkWindow(CachePolicy):
    """A session that sees its first `sinks` and latest `window` tokens, and may never end.

    So that its table stays short, the blocks between the two are cut out of it.
    """

    lookahead = SESSION_CHUNK
    recomputable = False  # the tokens that left the window are gone

    def __init__(self, block_size: int, sinks: int, window: int) -> None:
        super().__init__(block_size)
        self.sinks = sinks
        self.window = window
        self.sink_blocks = self.blocks_for(sinks)

    def peak_blocks(self, length: int) -> int:
        most = self.sink_blocks + self.blocks_for(self.window + self.lookahead) + 1
        return min(self.blocks_for(length), most)

    def admitted_tokens(self, length: int, computed: int) -> int:
        return computed  # its blocks are reserved, and it takes them chunk by chunk

    def trim(self, table: BlockTable, computed: int) -> list[int]:
        end = (computed - self.window + 1) // self.block_size - table.dropped
        middle = slice(self.sink_blocks, max(end, 0))
        gone = table.blocks[middle]
        del table.blocks[middle]
        table.dropped += len(gone)
        return gone

"""The tokens of one step as a backend receives them: host arrays, no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


def pending_token(draw: int) -> int:
    """Stands for the token that the previous step's draw number `draw` will yield.

    The function is its own inverse. It appears only on a backend that overlaps steps.
    """
    return -1 - draw


@dataclass(slots=True)
class Batch:
    """T new tokens of S sequences, each sequence's at consecutive positions.

    The model's layers form G cache groups, and a sequence has a block table for each. Position
    p of sequence s is cached at offset `p % block_size` of block
    `block_tables[g, s, q // block_size]`, where q is p for a sink and `p - dropped[s]` otherwise.
    An entry that no query can see names an arbitrary block. Two sequences may share blocks, and
    one may read what another stores in the same step.
    """

    token_ids: Ints  # [T]; negative: see `pending_token`
    positions: Ints  # [T]; may lie past the model's context under a window
    slots: Ints  # [G, T] block * block_size + offset, where each token's K and V go
    starts: Ints  # [S + 1] sequence s owns tokens starts[s] to starts[s + 1]
    block_tables: Ints  # [G, S, most blocks]
    sinks: Ints  # [S] leading tokens that stay visible outside the window
    windows: Ints  # [S] latest tokens that are visible, the query's own included; 0: all
    dropped: Ints  # [S] tokens, in whole blocks, gone from between sinks and window
    sampled: NDArray[np.bool_] | None = None  # [T] the model's own tokens; None: all are prompt
    # For a model with recurrent layers. No slot is named twice.
    states: Ints | None = None  # [S] the slot of each state; from position 0, it starts afresh
    saves: Ints | None = None  # [T] a slot for a copy of the state after this token, or -1
    # [T] what the tokens are rotated by, if not `positions`, which address the cache and the masks
    rotary_positions: Ints | None = None
    # [T, 3] for a token of an image, and otherwise zeros: its row and its column, by which a
    # `Rope` with axes turns it further, and how many later positions a two-way layer lets it see.
    # Those are stored in this step, or were before it.
    image_places: Ints | None = None
    # Only on a backend that keeps the tables itself. `block_tables` is then all of `kept_tables`,
    # and sequence s has the row `table_rows[s]` of it.
    table_rows: Ints | None = None
    kept_tables: object = None  # its own kind of `BlockTables`

    def rows_of(self, sequences: NDArray[Any]) -> NDArray[Any]:
        """Returns where these sequences stand in `block_tables`."""
        return sequences if self.table_rows is None else self.table_rows[sequences]

    @property
    def rotary(self) -> Ints:
        return self.positions if self.rotary_positions is None else self.rotary_positions


def build_batch(
    token_ids: Sequence[int],  # [T]
    firsts: Ints,  # [S] each sequence's first position
    counts: Ints,  # [S]
    block_tables: Ints,  # [G, S, blocks]
    windows: Ints,  # [3, S] sinks, windows and dropped
    block_size: int,
    table_rows: Ints | None = None,
) -> Batch:
    sequences = len(firsts)
    if len(token_ids) == sequences:
        starts = np.arange(sequences + 1, dtype=np.int32)
        owners, positions = starts[:-1], firsts
    else:
        starts = np.zeros(sequences + 1, np.int32)
        np.cumsum(counts, out=starts[1:])
        owners = np.repeat(np.arange(sequences), counts)
        positions = np.arange(len(token_ids), dtype=np.int32) + (firsts - starts[:-1])[owners]
    index, offset = np.divmod(positions - windows[2][owners], block_size)
    rows = owners if table_rows is None else table_rows[owners]
    slots = np.ascontiguousarray(block_tables[:, rows, index] * block_size + offset)
    batch = Batch(np.array(token_ids, np.int32), positions, slots, starts, block_tables, *windows)
    batch.table_rows = table_rows
    return batch


def simple_batch(sequences: Sequence[tuple[list[int], int, list[int]]], block_size: int) -> Batch:
    """One cache group and no windows, from each sequence's tokens, first position and blocks."""
    width = max(len(blocks) for _, _, blocks in sequences)
    return build_batch(
        [token for tokens, _, _ in sequences for token in tokens],
        np.array([first for _, first, _ in sequences], np.int32),
        np.array([len(tokens) for tokens, _, _ in sequences], np.int32),
        np.array([[blocks + [0] * (width - len(blocks)) for _, _, blocks in sequences]], np.int32),
        np.zeros((3, len(sequences)), np.int32),
        block_size,
    )

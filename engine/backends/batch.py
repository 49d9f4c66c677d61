"""The work of one step as a backend receives it: host arrays, no tensors."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


def pending_token(row: int) -> int:
    """Stands for the token that `row` of the previous step's draws will hold.

    The function is its own inverse. It appears only on a backend that overlaps steps.
    """
    return -1 - row


@dataclass(slots=True)
class Batch:
    """T new tokens of S sequences, each sequence's at consecutive positions.

    Position p of sequence s is cached at offset `p % block_size` of block
    `block_tables[s, q // block_size]`, where q is p for a sink and `p - dropped[s]` otherwise.
    Two sequences may share blocks, and one may read what another stores in the same step.
    """

    token_ids: Ints  # [T]; negative: see `pending_token`
    positions: Ints  # [T]; may lie past the model's context under a window
    slots: Ints  # [T] block * block_size + offset, where each token's K and V go
    starts: Ints  # [S + 1] sequence s owns tokens starts[s] to starts[s + 1]
    block_tables: Ints  # [S, most blocks], padded with 0
    sinks: Ints  # [S] leading tokens that stay visible outside the window
    windows: Ints  # [S] latest tokens that are visible, the query's own included; 0: all
    dropped: Ints  # [S] tokens, in whole blocks, gone from between sinks and window
    exit_depths: Ints | None = None  # [T] passes to run in a looped model; 0: the gate decides


@dataclass(slots=True)
class Penalties:
    """Repetition counts all of `history`; presence and frequency count its output part."""

    presence: float
    frequency: float
    repetition: float
    history: Ints  # the last may be a `pending_token`
    output_start: int


@dataclass(slots=True)
class SampleRow:
    """How to draw one token from one row of logits. Rows may share a `source`.

    After bias, penalties and mask, temperature 0 takes the largest logit, the lowest id on a
    tie. Otherwise top_k, top_p and min_p each cut at a value, keeping all that tie with it, and
    the token is the first, in vocabulary order, whose cumulative probability exceeds `uniform`.
    """

    source: int = 0
    uniform: float = 0.0
    temperature: float = 0.0
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    bias: tuple[Ints, Floats] | None = None  # distinct ids; -inf bans a token
    penalties: Penalties | None = None
    mask: NDArray[np.uint32] | None = None  # bit t % 32 of word t // 32 allows token t
    top_logprobs: int = -1  # alternatives to report; -1: no logprobs at all
    processed: bool = False  # report the shaped distribution, not the model's own
    target: int = -1  # score this token instead of drawing one


class SamplerOutput:
    """Reads a backend's result for R rows: float32 [R, 3 + 3K], K being the most alternatives.

    Each row is token, logprob, rank, K ids, their logprobs, and their raw logprobs. Alternatives
    are sorted by value, then id; one that is impossible or not asked for has the id -1. The
    token is -1 if the logits held NaN or +inf, or nothing was allowed. One array keeps it to
    one copy from a device, and float32 holds every id below 2**24 exactly.
    """

    TOKEN, LOGPROB, RANK, TOP = range(4)

    def __init__(self, table: Floats) -> None:
        self._rows: list[list[float]] = table.tolist()
        self._k = (table.shape[1] - self.TOP) // 3

    @classmethod
    def columns(cls, rows: list[SampleRow]) -> int:
        return cls.TOP + 3 * max(0, *(row.top_logprobs for row in rows))

    def token(self, row: int) -> int:
        return int(self._rows[row][self.TOKEN])

    def logprob(self, row: int) -> float:
        return self._rows[row][self.LOGPROB]

    def rank(self, row: int) -> int:
        return int(self._rows[row][self.RANK])

    def top(self, row: int, *, raw: bool = False) -> list[tuple[int, float]]:
        values, first = self._rows[row], self.TOP + self._k * (2 if raw else 1)
        ids = values[self.TOP : self.TOP + self._k]
        return [(int(token), values[first + i]) for i, token in enumerate(ids) if token >= 0]

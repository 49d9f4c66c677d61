"""What a backend's sampler takes and returns: host arrays, no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.engine.backends.batch import Floats, Ints

Bias = tuple[Ints, Floats]  # distinct ids, and what to add; -inf bans a token
Mask = NDArray[np.uint32]  # bit t % 32 of word t // 32 allows token t

# The numbers of a `SampleRow`. `RowParams` in cpu/csrc/sampler.h has the same layout.
ROW_PARAMS = np.dtype(
    [(name, np.float64) for name in ("uniform", "temperature", "top_p", "min_p")]
    + [("top_k", np.int64)]
    + [(name, np.int32) for name in ("source", "top_logprobs", "target", "processed")]
)


@dataclass(slots=True)
class Penalties:
    """Repetition counts all of `history`; presence and frequency count its output part."""

    presence: float
    frequency: float
    repetition: float
    history: Ints  # the last may be a `pending_token`
    output_start: int
    owner: int = -1  # a hint: the batch's row, if its next history is likely to extend this one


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
    bias: Bias | None = None
    penalties: Penalties | None = None
    mask: Mask | None = None
    top_logprobs: int = -1  # alternatives to report; -1: no logprobs at all
    processed: bool = False  # report the shaped distribution, not the model's own
    target: int = -1  # score this token instead of drawing one

    def params(self) -> tuple[float, ...]:
        """As an element of a `ROW_PARAMS` array."""
        return tuple(getattr(self, name) for name in ROW_PARAMS.names or ())


class Adjustment(NamedTuple):
    """What changes a row's logits before it is drawn from."""

    bias: Bias | None = None
    penalties: Penalties | None = None
    mask: Mask | None = None


@dataclass(slots=True)
class SamplingBatch:
    """R `SampleRow`s as one array, so that a plain row costs no object."""

    params: NDArray[np.void]  # [R] of ROW_PARAMS
    adjustments: dict[int, Adjustment] = field(default_factory=dict)  # by row

    @classmethod
    def of(cls, rows: Sequence[SampleRow]) -> "SamplingBatch":
        adjustments = {
            index: Adjustment(row.bias, row.penalties, row.mask)
            for index, row in enumerate(rows)
            if row.bias or row.penalties or row.mask is not None
        }
        return cls(np.array([row.params() for row in rows], ROW_PARAMS), adjustments)

    def __len__(self) -> int:
        return len(self.params)

    @property
    def columns(self) -> int:
        """Of the table that `SamplerOutput` reads."""
        return SamplerOutput.TOP + 3 * max([0, *self.params["top_logprobs"].tolist()])

    def row(self, index: int) -> SampleRow:
        numbers = dict(zip(ROW_PARAMS.names or (), self.params[index].item(), strict=True))
        return SampleRow(**numbers, **self.adjustments.get(index, Adjustment())._asdict())


class SamplerOutput:
    """Reads a backend's result for R rows: float32 [R, 3 + 3K], K being the most alternatives.

    Each row is token, logprob, rank, K ids, their logprobs, and their raw logprobs. Alternatives
    are sorted by value, then id; one that is impossible or not asked for has the id -1. The
    token is -1 if the logits held NaN or +inf, or nothing was allowed. One array keeps it to
    one copy from a device, and float32 holds every id below 2**24 exactly.
    """

    TOKEN, LOGPROB, RANK, TOP = range(4)

    def __init__(self, table: Floats) -> None:
        self.tokens: list[int] = table[:, self.TOKEN].astype(np.int32).tolist()
        self._table = table
        self._k = (table.shape[1] - self.TOP) // 3

    def logprob(self, row: int) -> float:
        return self._values[row][self.LOGPROB]

    def rank(self, row: int) -> int:
        return int(self._values[row][self.RANK])

    def top(self, row: int, *, raw: bool = False) -> list[tuple[int, float]]:
        ids, first = self._ids[row], self.TOP + self._k * (2 if raw else 1)
        count = ids.index(-1) if -1 in ids else self._k
        return list(zip(ids, self._values[row][first : first + count], strict=False))

    @cached_property
    def _values(self) -> list[list[float]]:
        values: list[list[float]] = self._table.tolist()
        return values

    @cached_property
    def _ids(self) -> list[list[int]]:
        ids = self._table[:, self.TOP : self.TOP + self._k].astype(np.int32)
        listed: list[list[int]] = ids.tolist()
        return listed

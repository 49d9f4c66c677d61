"""One step as the runner receives it: a snapshot that the event loop no longer touches."""

from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from headrace.engine.backends.batch import Batch, Floats, SamplerOutput, SampleRow
from headrace.engine.scheduling.sequence import TileJob


@dataclass(slots=True)
class Span:
    """One sequence's new tokens, the first of which has index `start` in its `blocks`."""

    token_ids: list[int]
    start: int
    blocks: list[int]
    sinks: int = 0
    window: int = 0
    dropped: int = 0
    exit_depths: list[int] | None = None
    tiles: list[TileJob] = field(default_factory=list)  # whose embeddings replace some tokens
    rows: list[SampleRow] = field(default_factory=list)
    drafts: int = 0  # how many of the tokens, at the end, are guesses
    preceding: int | None = None  # the token before, which a draft model may not have seen
    pooled: bool = False


@dataclass(slots=True)
class Scoring:
    """Prompt tokens to score from the hidden states kept in these slots."""

    slots: list[int]
    targets: list[int]
    top_logprobs: int


@dataclass(slots=True)
class Step:
    spans: list[Span] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    scorings: list[Scoring] = field(default_factory=list)
    tile: TileJob | None = None
    finishes_tile: bool = False


@dataclass(slots=True)
class Outcome:
    """Each list follows the order of the step's spans or scorings."""

    draws: SamplerOutput | None = None
    scores: list[SamplerOutput] = field(default_factory=list)
    embeddings: list[Floats] = field(default_factory=list)
    exit_depths: list[int] | None = None  # for every token of the step


def pack(spans: list[Span], block_size: int) -> Batch:
    counts = [len(span.token_ids) for span in spans]
    tables = np.zeros((len(spans), max(len(span.blocks) for span in spans)), np.int32)
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    depths: list[int] = []
    for table, span, count in zip(tables, spans, counts, strict=True):
        blocks, indices = span.blocks, range(span.start, span.start + count)
        table[: len(blocks)] = blocks
        token_ids += span.token_ids
        positions += range(indices.start + span.dropped, indices.stop + span.dropped)
        slots += [blocks[i // block_size] * block_size + i % block_size for i in indices]
        depths += span.exit_depths or ()
    ids, at, stored = np.array([token_ids, positions, slots], np.int32)
    per_span = np.array([(span.sinks, span.window, span.dropped) for span in spans], np.int32)
    sinks, windows, dropped = np.ascontiguousarray(per_span.T)
    starts = np.array([0, *accumulate(counts)], np.int32)
    exit_depths = np.array(depths, np.int32) if depths else None
    return Batch(ids, at, stored, starts, tables, sinks, windows, dropped, exit_depths)

"""One step as the runner receives it, and what comes back: plain data that can be pickled.

The runner keeps each running sequence in a row of its persistent batch. A step says what has
changed in the rows, and which of them to run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.engine.backends.batch import Floats, Ints
from headrace.engine.backends.sampling import Bias, Mask, SamplerOutput
from headrace.engine.checkpoints.adapters.adapter import Adapter
from headrace.engine.inputs import PromptImage


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingState:
    """A request's sampling parameters, resolved against the model. See `SampleRow`."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    top_logprobs: int = -1
    processed: bool = False
    bias: Bias | None = None
    min_tokens: int = 0
    early_bias: Bias | None = None  # in place of `bias` for the first `min_tokens` tokens
    penalties: tuple[float, float, float] | None = None  # presence, frequency, repetition


@dataclass(slots=True)
class NewRow:
    """A sequence takes a row. Its blocks follow in a `TableEdit`."""

    row: int
    sampling: SamplingState
    choice: int = 0
    output_start: int = 0  # the position of the first generated token
    history: Ints | None = None  # for penalties: the tokens from `history_start` on
    history_start: int = 0
    sinks: int = 0
    window: int = 0
    adapter_slot: int | None = None
    adapter: Adapter | None = None  # to load into that slot, if it is not there yet
    state: int = 0  # the slot of its recurrent state, if the model has any
    images: Sequence[PromptImage] = ()


class TableEdit(NamedTuple):
    row: int
    first: int  # the index in the block tables at which `blocks` go
    blocks: list[list[int]]  # for each cache group
    dropped: int = 0  # see `Batch.dropped`


@dataclass(slots=True)
class Decodes:
    """Rows that take one token and draw the next as their `SamplingState` says."""

    rows: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # each may be a `pending_token`


class Draw(NamedTuple):
    """A token to draw after a span."""

    choice: int  # whose random numbers to use
    after_drafts: int = 0  # how many of the span's drafts come before it
    mask: Mask | None = None
    raw: bool = False  # only report the model's own likeliest tokens


@dataclass(slots=True)
class Span:
    """Any other work of one row: its tokens from position `start` on."""

    row: int
    start: int
    token_ids: list[int]
    prompt: list[range] = field(default_factory=list)  # the positions that were not sampled
    draws: list[Draw] = field(default_factory=list)
    drafts: int = 0  # how many of the tokens, at the end, are guesses
    pooled: bool = False  # return its embedding


@dataclass(slots=True)
class Scoring:
    """Prompt tokens to score from the hidden states kept in these slots."""

    row: int
    slots: list[int]
    targets: list[int]
    top_logprobs: int


class EncodeSlices(NamedTuple):
    """Takes an image further through the encoder: one of its row's, or one that is under way."""

    digest: bytes
    slices: int
    flops: int


@dataclass(slots=True)
class Step:
    """In the order in which the runner acts on them."""

    forgotten_images: list[bytes] = field(default_factory=list)  # digests
    removed: list[int] = field(default_factory=list)  # rows
    added: list[NewRow] = field(default_factory=list)
    table_edits: list[TableEdit] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # blocks: source, target
    state_copies: list[tuple[int, int]] = field(default_factory=list)  # slots: source, target
    tasks: list[tuple[int, EncodeSlices]] = field(default_factory=list)  # each with its row
    decodes: Decodes = field(default_factory=Decodes)
    spans: list[Span] = field(default_factory=list)
    # By row, and then by a number of tokens: the slot for a copy of its state after so many.
    state_saves: dict[int, dict[int, int]] = field(default_factory=dict)
    scorings: list[Scoring] = field(default_factory=list)

    @property
    def draw_count(self) -> int:
        return len(self.decodes.rows) + sum(len(span.draws) for span in self.spans)


@dataclass(slots=True)
class StepOutput:
    drawn: SamplerOutput | None = None  # for the decodes, then for each span's draws
    scores: list[SamplerOutput] = field(default_factory=list)  # for each scoring
    embeddings: list[Floats] = field(default_factory=list)  # for each pooled span
    drafts: dict[int, list[int]] = field(default_factory=dict)  # a drafter's guesses, by row

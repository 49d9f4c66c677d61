"""What the scheduler schedules: requests, their sequences, and one step's chunks of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headrace.engine.cache.context import WINDOWED_CHUNK, Context
from headrace.engine.inputs import Caller, ImageTile
from headrace.engine.scheduling.cost import Work


@dataclass(eq=False, slots=True)
class TileJob:
    """An image tile on its way through the vision tower, one slice a step."""

    tile: ImageTile
    slices_left: int
    progress: Any = None  # the runner's own


class Demand(NamedTuple):
    """What admission expects a sequence still to take."""

    prefill_seconds: float
    steps: int  # that it will then hold its slots for
    slots: int
    blocks: int


@dataclass(eq=False, slots=True)
class Request:
    """One prompt, and the sequences that grow from it."""

    caller: Caller
    order: int  # of arrival
    prompt_length: int
    max_tokens: int
    scored: int  # position of the next prompt token to score; `prompt_length` if there is none
    width: int = 1
    embeds: bool = False
    may_stop_early: bool = True
    lockstep: bool = False  # its sequences advance together, as beams do
    may_run_ahead: bool = False  # a step can be planned before the last one's token is known
    may_speculate: bool = False
    tiles: list[TileJob] = field(default_factory=list)
    # A session's context outlives the request: it is handed back here instead of released.
    hand_back: Callable[[], None] | None = None
    cached_tokens: int | None = None  # known once it has been seated
    sequences: dict["Sequence", None] = field(default_factory=dict)  # those not yet retired


@dataclass(eq=False, slots=True)
class Sequence:
    """Has known tokens and scheduled ones. Every step closes some of that gap."""

    request: Request
    context: Context
    choice: int = 0
    slots: int = 1  # a prompt keeps room for the sequences that it will fork into
    scheduled: int = 0  # tokens computed, or in a step in flight
    generated: int = 0
    in_flight: int = 0  # steps
    retired: bool = False
    expected_hits: int = 0  # tokens that admission expects from the cache
    queued_demand: Demand | None = None  # kept while it waits, so that a long queue is cheap
    drafts: list[int] = field(default_factory=list)  # guesses to check in the next step
    last_row: int = 0  # of its latest draw

    @property
    def rank(self) -> tuple[int, int, int]:
        """Among one tenant's sequences, lower goes first."""
        return self.request.caller.priority, self.request.order, self.choice

    @property
    def gap(self) -> int:
        """Tokens left to schedule. The last is needed only to sample from it or to embed it."""
        needs_last = self.request.max_tokens > 0 or self.request.embeds
        return len(self.context.tokens) - self.scheduled - (not needs_last)

    @property
    def longest_chunk(self) -> int:
        return min(self.gap, WINDOWED_CHUNK) if self.context.window else self.gap

    @property
    def decoding(self) -> bool:
        return self.request.max_tokens > 0 and self.gap <= min(self.generated, 1)

    def append(self, token_id: int) -> None:
        self.context.append_sampled(token_id)
        self.generated += 1

    def confirm_draft(self) -> None:
        """The token just appended was a draft, so its keys and values are there already."""
        self.context.computed += 1
        self.scheduled += 1


@dataclass(eq=False, slots=True)
class Chunk:
    """Tokens `start` to `end` of a sequence, then its drafts."""

    sequence: Sequence
    start: int
    end: int
    final: bool  # the gap closes: the sequence samples, embeds or is done
    drafts: list[int] = field(default_factory=list)
    scores: range = range(0)  # prompt tokens to score
    first_row: int = 0  # of its draws


@dataclass(eq=False, slots=True)
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # blocks, before anything else
    tile: TileJob | None = None  # to advance by one slice; its sequence has a chunk
    work: Work = field(default_factory=Work)

"""What the scheduler schedules: requests, their sequences, and one step's share of them."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from headrace.engine.cache.context import Context
from headrace.engine.cache.recurrent import StateSave
from headrace.engine.checkpoints.adapters.adapter import Adapter
from headrace.engine.inputs import Caller
from headrace.engine.scheduling.cost import Work
from headrace.engine.scheduling.images import RequestImages
from headrace.engine.worker.step import EncodeSlices


class Demand(NamedTuple):
    """Holds admission's estimate of what a sequence will still take."""

    prefill_seconds: float
    steps: int  # that it will then hold its slots for
    batch_slots: int
    blocks: int
    sequences: int = 1  # a prompt that has not forked yet counts as all that it will become


class Phase(Enum):
    """Says what a running sequence can do in the next step."""

    PREFILL = auto()  # compute or score known tokens, other than only the one just drawn
    DECODE = auto()  # take the token just drawn
    RUN_AHEAD = auto()  # take the token that the step in flight is drawing
    WAIT = auto()  # nothing, until a step in flight or another beam has delivered


PREFILL, DECODE, RUN_AHEAD, WAIT = Phase


@dataclass(eq=False, slots=True, weakref_slot=True)
class Request:
    """Holds one prompt's settings, and the sequences that grow from it."""

    caller: Caller
    order: int  # of arrival
    prompt_length: int
    max_tokens: int
    scored: int  # position of the next prompt token to score; `prompt_length` if there is none
    width: int = 1
    embeds: bool = False
    adapter: Adapter | None = None
    images: RequestImages | None = None
    may_stop_early: bool = True
    lockstep: bool = False  # its sequences advance together, as beams do
    plain: bool = False  # how it draws depends on nothing that the host works out between tokens
    may_speculate: bool = False
    mask_seconds: float = 0.0  # that its grammar's latest mask took
    cached_tokens: int | None = None  # known once it has started to run
    sequences: dict["Sequence", None] = field(default_factory=dict)  # those not yet retired

    @property
    def unscored(self) -> int:
        return self.prompt_length - self.scored


@dataclass(eq=False, slots=True)
class Sequence:
    """Holds the tokens of one choice or beam, and how far the steps have got through them."""

    request: Request
    context: Context
    choice: int = 0
    batch_slots: int = 1  # a prompt holds more, for the sequences that it will fork into
    scheduled: int = 0  # tokens computed, or in a step in flight
    generated: int = 0
    in_flight: int = 0  # steps
    retired: bool = False
    expected_hits: int = 0  # tokens that admission expects from the cache
    drafts: list[int] = field(default_factory=list)  # guesses to check in the next step
    checking_drafts: bool = False  # in a step in flight, so its next position is not known
    awaits_mask: bool = False  # it sits out steps until its grammar says what may come next
    last_token_at: float = 0.0
    row: int | None = None  # in the runner's persistent batch
    draw_index: int = 0  # of its latest draw, among its step's

    @property
    def rank(self) -> tuple[int, int, int]:
        """Orders one tenant's sequences: the lower goes first."""
        return self.request.caller.priority, self.request.order, self.choice

    @property
    def min_batch_slots(self) -> int:
        """Counts the slots that it needs to start. Choices can take turns, but beams cannot."""
        return self.batch_slots if self.request.lockstep else 1

    @property
    def gap(self) -> int:
        """Counts the tokens left to schedule. The last counts only if it is sampled or embedded."""
        needs_last = self.request.max_tokens > 0 or self.request.embeds
        return self.context.length - self.scheduled - (not needs_last)

    @property
    def longest_chunk(self) -> int:
        return min(self.gap, self.context.computed + self.context.lookahead - self.scheduled)

    def phase(self) -> Phase:
        request, generated = self.request, self.generated
        gap = self.context.length - self.scheduled
        if gap == 1 and generated:
            return DECODE
        if gap > 0 or not request.max_tokens:
            return PREFILL
        if not (self.in_flight and request.plain) or self.checking_drafts:
            return WAIT
        if request.width > 1 and not generated:  # each of its forks needs a token of its own
            return WAIT
        return RUN_AHEAD if generated + 1 < request.max_tokens else WAIT

    def append(self, token_id: int) -> None:
        context = self.context
        context.tokens.append(token_id)
        context.length += 1
        self.generated += 1

    def mark_computed(self, start: int, end: int) -> None:
        """Records that a step has computed positions `start` to `end`.

        A retired sequence's last token is left out, since a session may yet sample from it.
        """
        context = self.context
        if context.computed == start:  # otherwise the step before it failed
            context.computed = min(end, context.length - 1) if self.retired else end

    def confirm_draft(self) -> None:
        """Counts the token just appended as computed: it was a draft, which the step has run."""
        self.context.computed += 1
        self.scheduled += 1


@dataclass(eq=False, slots=True)
class Chunk:
    """Describes a sequence's part of a step: positions `start` to `end`, and then its drafts."""

    sequence: Sequence
    start: int
    end: int
    final: bool  # the gap closes: the sequence samples, embeds or is done
    drafts: list[int] = field(default_factory=list)
    scores: range = range(0)  # prompt tokens to score
    task: EncodeSlices | None = None  # on an image that its next tokens wait for
    task_tokens: float = 0.0  # the prompt tokens that would take as long


@dataclass(eq=False, slots=True)
class Plan:
    """Lists what one step will compute."""

    decodes: list[Sequence] = field(default_factory=list)  # plain ones, which need no `Chunk`
    positions: list[int] = field(default_factory=list)  # of each decode's token
    chunks: list[Chunk] = field(default_factory=list)
    work: Work = field(default_factory=Work)
    state_saves: dict[Sequence, list[StateSave]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.decodes or self.chunks)

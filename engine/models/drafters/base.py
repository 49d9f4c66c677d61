"""What the engine asks of a drafter, and what a drafter is given. No answer depends on one."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

from torch import Tensor

from headrace.engine.backends.batch import Batch
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.cache.specs import CacheSpec
from headrace.engine.models.base import LayerCache

Guesser: TypeAlias = "Callable[[array[int], int], list[int]]"
"""From one sequence's tokens so far to its next ones, up to a given number of them."""


class Drafter:
    """Is all that scheduling knows of a drafter. One that guesses on the host needs no more."""

    name: str  # for the ready message
    most_drafts: int | None = None  # if it has a limit of its own
    reach = 0  # it writes the cache at so many positions after the newest token, at any depth
    warnings: tuple[str, ...] = ()  # about its checkpoint

    def relative_cost(self, depth: int) -> float:
        """Estimates the time to draft so deep, in the target's steps. Measurements correct it."""
        return 0.0

    def new_guesser(self) -> Guesser:
        """Returns one for a new sequence. A `DeviceDrafter` fills these placeholders in."""
        return lambda tokens, count: [0] * count


class Run(NamedTuple):
    """Consecutive tokens of the sequence in one row of the batch."""

    row: int
    start: int  # the first one's position
    token_ids: list[int]  # each may be a `pending_token`
    drafts: int = 0  # how many tokens are to be guessed after these

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


def deeper(runs: Sequence[Run], drafts: Sequence[int]) -> list[Run]:
    """Takes each run's latest draft, and returns those that a further one is to follow."""
    pairs = zip(runs, drafts, strict=True)
    return [
        Run(run.row, run.end, [draft], run.drafts - 1) for run, draft in pairs if run.drafts > 1
    ]


class BeforeTarget(Protocol):
    """A step that the target has yet to run."""

    # Each drafting sequence's newest token, which the target has not seen. The deepest are first.
    drafting: Sequence[Run]

    def known(self) -> list[Run]:
        """Returns all the step's tokens other than drafts, prompts included."""

    def pack(self, runs: Sequence[Run]) -> Batch:
        """Returns a new batch, which the drafter may edit."""

    def stage(self, batch: Batch) -> StagedBatch:
        """Moves a batch to the device. The result is good until the next call."""

    def previous_states(self, batch: Batch) -> Tensor:
        """Returns float32 [T, width]: the target's state one position before each token."""

    def draw(self, hidden: Tensor, places: Sequence[tuple[int, int]]) -> list[int]:
        """Draws a draft from each of `hidden` [R, H], for a row and a position.

        A row's drafts must come in order. The tokens returned may be pending ones.
        """


class AfterTarget(Protocol):
    """A step that the target has just run, prompts and drafts included."""

    batch: StagedBatch
    states: Tensor  # [T, width] the target's, at each token

    def previous_states(self) -> Tensor:
        """Returns float32 [T, width], each from one position earlier. Position 0 gets zeros."""

    def with_images(self, embeddings: Tensor) -> Tensor:
        """Overwrites those of the tokens' `embeddings` [T, H] that images stand in."""


class DeviceDrafter(Drafter, ABC):
    """Has weights, and runs within the target's steps.

    Its cache lies in the target's blocks, so hits, forks, tiers and preemption need not know of it.
    For that, what it stores at a position may depend on no later token.
    """

    cache_specs: Sequence[CacheSpec] = ()
    # The target's state at a token is these layers' outputs side by side, or else its final one.
    taps: Sequence[int] = ()
    state_width = 0  # of `previous_states`; 0 if it never asks for them, so that none are kept
    folder: Path | None = None  # or file, if its weights are not among the target's

    @abstractmethod
    def bind(self, caches: Sequence[LayerCache]) -> None:
        """Uses these from now on, one for each of `cache_specs`. The target is bound already."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """[R, H] to float32 [R, V], for `BeforeTarget.draw`."""

    @abstractmethod
    def draft(self, step: BeforeTarget) -> None:
        """Draws every draft of `step.drafting`. It is called for each step, even with none."""

    def absorb(self, step: AfterTarget) -> None:
        """Brings its cache up to date from the target's states."""

    def forget(self, row: int) -> None:
        """Hears that a sequence has left this row."""

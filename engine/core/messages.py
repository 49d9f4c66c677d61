"""All that passes between the frontend and the core: plain data that can be pickled."""

from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from headrace.engine.backends.batch import Floats
from headrace.engine.cache.events import CacheEvent
from headrace.engine.errors import HeadraceError
from headrace.engine.info import AdapterInfo
from headrace.engine.inputs import Caller, Prompt
from headrace.engine.outputs import FinishReason, SessionInfo, TokenLogprobs
from headrace.engine.params import SamplingParams

Reply = TypeVar("Reply")


class Command(Generic[Reply]):
    """A command is a message to the core that gets a reply, or an error."""


@dataclass(frozen=True)
class Submit(Command[None]):
    """Start a generation, whose `id` the frontend chose. All of it has been validated."""

    id: int
    prompts: list[Prompt]
    max_tokens: list[int]  # for each prompt
    params: SamplingParams
    caller: Caller
    embeds: bool = False


@dataclass(frozen=True)
class CheckCapacity(Command[None]):
    caller: Caller


@dataclass(frozen=True)
class WaitIdle(Command[None]):
    pass


@dataclass(frozen=True)
class PrepareGrammars(Command[None]):
    pass


@dataclass(frozen=True)
class WaitFlushed(Command[None]):
    """Waits until the tiers have done their part of the tenant's latest `FlushCache`."""

    tenant: str


@dataclass(frozen=True)
class OfferBlocks(Command[str]):
    """Replies with a ticket for the prompt's cached blocks; empty if there are none to offer."""

    tenant: str
    prompt: Prompt


@dataclass(frozen=True)
class LoadAdapter(Command[AdapterInfo]):
    name: str
    path: str
    replace: bool


@dataclass(frozen=True)
class UnloadAdapter(Command[None]):
    name: str


@dataclass(frozen=True)
class CreateSession(Command[SessionInfo]):
    tenant: str
    sink_tokens: int
    window_tokens: int
    eos_token_ids: frozenset[int] | None
    adapter: str | None = None
    shared: bool = False  # other tenants may want sessions too


@dataclass(frozen=True)
class GetSession(Command[SessionInfo]):
    session_id: str
    tenant: str


@dataclass(frozen=True)
class CloseSession(Command[None]):
    session_id: str
    tenant: str


@dataclass(frozen=True)
class ContinueSession(Command[SessionInfo]):
    """Append `token_ids`, or generate if there are none. Replies with the session as it was."""

    id: int  # of the generation
    session_id: str
    token_ids: list[int]
    params: SamplingParams
    caller: Caller


@dataclass(frozen=True)
class Abort:
    id: int


@dataclass(frozen=True)
class FlushCache:
    tenant: str


@dataclass(frozen=True)
class WatchCache:
    wanted: bool


@dataclass(frozen=True)
class Close:
    pass


Notice = Abort | FlushCache | WatchCache | Close
"""Acted on at once, and gets no reply."""


# Times are from `time.monotonic`, which all of a machine's processes share.
class Accepted(NamedTuple):
    id: int
    at: float
    predicted_wait: float
    passed_over: tuple[str, ...] = ()


class Begun(NamedTuple):
    id: int
    at: float


class Prefilled(NamedTuple):
    id: int
    at: float
    prompt_index: int
    cached_tokens: int
    logprobs: list[TokenLogprobs | None] | None
    embedding: Floats | None


# A generation's id, then the fields of an `Output`. A bare tuple pickles several times faster.
Piece = tuple[
    int,
    int,
    str,
    list[int],
    list[TokenLogprobs] | None,
    FinishReason | None,
    int | str | None,
    bool,
]


@dataclass(slots=True)
class Update:
    """Reports what happened since the last update. Its fields are to be read in this order."""

    events: list[Accepted | Begun | Prefilled] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    # Ordinary tokens, each a piece with nothing but text: generation, index, token id and text.
    tokens: list[tuple[int, int, int, str]] = field(default_factory=list)
    generated: list[tuple[int, int]] = field(default_factory=list)  # by generation, beside those
    token_gaps: dict[float, int] = field(default_factory=dict)  # how many waited so many seconds
    endings: list[tuple[int, HeadraceError | None]] = field(default_factory=list)
    cache_events: list[CacheEvent] = field(default_factory=list)
    fatal: HeadraceError | None = None  # ends every generation

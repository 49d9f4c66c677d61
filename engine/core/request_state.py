"""What the core keeps of an accepted generation, and of each of its prompts."""

import asyncio
from dataclasses import dataclass, field

from headrace.engine.decoding.search import Search
from headrace.engine.inputs import Caller
from headrace.engine.outputs import TokenLogprobs
from headrace.engine.scheduling.sequence import Request


@dataclass(eq=False, slots=True)
class GenerationState:
    id: int
    caller: Caller
    n: int
    unfinished: set[Request] = field(default_factory=set)
    begun: bool = False
    expiry: asyncio.TimerHandle | None = None  # refuses it if it has not begun by then


@dataclass(eq=False, slots=True)
class RequestState:
    request: Request
    generation: GenerationState
    prompt_index: int
    new_tokens: int  # those at the end of the prompt that are not a session's history
    top_prompt_logprobs: int = 0
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # so far, if they are wanted
    search: Search | None = None  # None: it generates nothing

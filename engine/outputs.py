"""What comes out of the engine, as plain values."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length"]


class TokenLogprobs(NamedTuple):
    token_id: int
    logprob: float
    rank: int  # 1 for the likeliest token
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first


@dataclass(slots=True)
class Output:
    """A piece of one choice, or all of it. Choice c of prompt p has the index p * n + c.

    `token_ids` holds every sampled token, a final EOS included. `text` may lag behind them
    while a character is incomplete or a stop string may be starting.
    """

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop token or string; None for EOS
    lags: bool = False  # it has logprobs, and a possible stop string holds back some of its text

    def extend(self, later: "Output") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        if later.logprobs is not None:
            if self.logprobs is None:
                self.logprobs = []
            self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason
        self.stop_reason = later.stop_reason
        self.lags = later.lags


@dataclass(slots=True)
class PromptReport:
    """What the engine learned about a prompt; whole before that prompt's first output."""

    token_ids: list[int]
    cached_tokens: int = 0
    logprobs: list[TokenLogprobs | None] | None = None  # None for a token with no context
    embedding: NDArray[np.float32] | None = None


@dataclass(slots=True)
class Result:
    """A prompt and its finished choices."""

    prompt: PromptReport
    outputs: list[Output]

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.outputs[0].text


@dataclass(frozen=True)
class SessionInfo:
    id: str
    history_tokens: int
    cached_tokens: int  # those that the next token can see and that need no computing
    cached_bytes: int
    dropped_tokens: int  # those that have left the window
    idle_seconds: float
    sink_tokens: int
    window_tokens: int  # 0: it attends to everything
    eos_token_ids: frozenset[int]
    adapter: str | None = None  # the name that its LoRA adapter had when it was created

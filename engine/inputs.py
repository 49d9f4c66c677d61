"""What goes into the engine, as plain values."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image, or one tile of it, whose embeddings replace `length` tokens from `start` on."""

    start: int
    length: int
    digest: bytes  # of the pixels: part of the prefix-cache key
    pixels: NDArray[Any]  # as the model's `TileLayout` or `GridLayout` says
    columns: int = 1  # in a grid, the tokens of each row

    @classmethod
    def of(cls, start: int, length: int, pixels: NDArray[Any], columns: int = 1) -> "PromptImage":
        pixels = np.ascontiguousarray(pixels)
        hasher = blake2b(repr(pixels.shape).encode(), digest_size=16)
        hasher.update(pixels.data)
        return cls(start, length, hasher.digest(), pixels, columns)

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    images: Sequence[PromptImage] = ()  # in order of position


@dataclass(frozen=True)
class Caller:
    """Who is asking, and how long they will wait. Tenants share no cached or stored state."""

    tenant: str = ""
    weight: float = 1.0
    priority: int = 0  # lower first, among one tenant's requests
    max_wait: float | None = None  # seconds to the first token; see `Admission.wait_limit`
    background: bool = False  # runs in spare capacity only, and is never refused for load
    arrived_at: float | None = None  # by `time.monotonic`; the wait counts from then, or from now
    kv_ticket: str = ""  # with which a decode worker fetches the prompt's blocks

"""What goes into the engine, as plain values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class ImageTile:
    """Pixels whose embeddings replace the prompt's tokens `start` to `start + length`."""

    start: int
    length: int
    digest: bytes  # of the pixels: part of the prefix-cache key
    pixels: NDArray[np.float32]  # [channels, height, width]


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    images: Sequence[ImageTile] = ()  # in order of position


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

"""What a block of a model keeps from one step to the next.

The cache manager, the tiers and sizing read these, and know no architecture. Sizes are one rank's.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PagedKV:
    """Each token has a key and a value for each of `kv_heads`."""

    kv_heads: int
    head_dim: int
    window: int = 0  # only so many of the latest tokens are needed; 0: all


@dataclass(frozen=True)
class PagedLatent:
    """Each token has one latent vector and one rotated key, which all heads share."""

    latent_dim: int
    rope_dim: int
    window: int = 0


@dataclass(frozen=True)
class Unpaged:
    """The model holds its cache itself, and blocks only account for that memory."""

    token_bytes: int
    window: int = 0


@dataclass(frozen=True)
class RecurrentState:
    """Each sequence has a state whose size does not grow."""

    floats: int


TokenSpec = PagedKV | PagedLatent | Unpaged
"""The specs that take room for each token."""

CacheSpec = TokenSpec | RecurrentState

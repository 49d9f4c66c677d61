"""What a router hears of the prefix cache."""

from dataclasses import dataclass
from typing import NamedTuple


class BlockKey(NamedTuple):
    tenant: str
    digest: bytes  # of the tenant and of everything up to the block's end
    group: int = 0


@dataclass(frozen=True, slots=True)
class BlockStored:
    key: BlockKey
    parent: bytes | None
    token_ids: list[int]


@dataclass(frozen=True, slots=True)
class BlockRemoved:
    key: BlockKey


CacheEvent = BlockStored | BlockRemoved

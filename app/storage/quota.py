"""How much of the data folder each key may fill."""

from collections.abc import Awaitable, Callable

from headrace.app.errors import ApiError


class StorageQuota:
    """Adds up what a key holds in all stores. Each store appends its own count to `meters`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.meters: list[Callable[[str], Awaitable[int]]] = []

    async def room(self, tenant: str) -> int:
        """Returns the bytes that the key may still store, which can be less than none."""
        return self._limit - sum([await meter(tenant) for meter in self.meters])

    async def check(self, tenant: str, size: int = 0) -> None:
        if await self.room(tenant) < size:
            raise self.exceeded()

    def exceeded(self) -> ApiError:
        message = (
            f"This key may store {self._limit} bytes (--max-stored-bytes). "
            "Delete some files, conversations or background responses."
        )
        return ApiError(413, message, code="storage_quota_exceeded")

"""A prompt's image tiles as a prerequisite: each is encoded, a slice a step, before its tokens."""

from collections.abc import Sequence

from headrace.engine.cache.policies import UNLIMITED
from headrace.engine.inputs import ImageTile
from headrace.engine.scheduling.cost import Work
from headrace.engine.worker.step import EncodeSlice


class PendingImages:
    def __init__(self, tiles: Sequence[ImageTile], slices_per_tile: int) -> None:
        self._tiles = tiles
        self._slices = slices_per_tile
        self._left = dict.fromkeys(tiles, slices_per_tile)

    def ready_until(self, start: int) -> int:
        return next((max(start, tile.start) for tile in self._needed(start)), UNLIMITED)

    def next_task(self, start: int, work: Work) -> tuple[EncodeSlice, Work] | None:
        if work.tile_slices:
            return None
        tile = self._needed(start)[0]
        first = self._left[tile] == self._slices
        self._left[tile] -= 1
        task = EncodeSlice(tile if first else None, last=not self._left[tile])
        return task, work._replace(tile_slices=1)

    def remaining(self, start: int) -> Work:
        return Work(tile_slices=sum(self._left[tile] for tile in self._needed(start)))

    def restarted(self) -> "PendingImages":
        return PendingImages(self._tiles, self._slices)

    def _needed(self, start: int) -> list[ImageTile]:
        return [t for t, left in self._left.items() if left and t.start + t.length > start]

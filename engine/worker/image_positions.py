"""Tells a batch where its images' tokens stand: how they turn, and what they may see."""

from collections.abc import Sequence

import numpy as np

from headrace.engine.backends.batch import Batch, Ints
from headrace.engine.info import VisionInfo
from headrace.engine.inputs import PromptImage


class ImagePositions:
    """With grid positions, an image takes as many rotary positions as its longer side has tokens.

    So all that follows it is rotated by less than its place in the cache.
    """

    def __init__(self, rows: int, vision: VisionInfo) -> None:
        self._vision = vision
        self._images: list[Sequence[PromptImage]] = [()] * rows
        self._ends = np.zeros(rows, np.int32)  # of each row's last image
        self._lags = np.zeros(rows, np.int32)  # of the rotary positions from there on

    def set_row(self, row: int, images: Sequence[PromptImage]) -> None:
        self._images[row] = images
        self._ends[row] = images[-1].end if images else 0
        self._lags[row] = sum(map(_lag, images)) if self._vision.grid_positions else 0

    def apply(self, batch: Batch, rows: Ints) -> None:
        """`rows` are those of the batch's sequences."""
        if not (ends := self._ends[rows]).any():
            return
        rotary = batch.positions - np.repeat(self._lags[rows], np.diff(batch.starts))
        batch.rotary_positions = rotary
        if not (unfinished := np.flatnonzero(batch.positions[batch.starts[:-1]] < ends)).size:
            return
        batch.image_places = places = np.zeros((len(rotary), 3), np.int32)
        for index in unfinished:
            own = slice(batch.starts[index], batch.starts[index + 1])
            rotary[own] = batch.positions[own]
            for image in self._images[rows[index]]:
                offsets = batch.positions[own] - image.start
                self._mark(image, offsets, rotary[own], places[own], batch.token_ids[own])

    def _mark(
        self, image: PromptImage, offsets: Ints, rotary: Ints, places: Ints, token_ids: Ints
    ) -> None:
        """Edits one sequence's part of the batch. `offsets` count from the image's first token."""
        vision, inside = self._vision, (offsets >= 0) & (offsets < image.length)
        if vision.grid_positions:
            rotary[inside] -= offsets[inside]
            rotary[offsets >= image.length] -= _lag(image)
            places[inside, 0], places[inside, 1] = np.divmod(offsets[inside], image.columns)
        if vision.two_way:
            places[inside, 2] = image.length - 1 - offsets[inside]
        if vision.looked_up_id is not None:
            token_ids[inside] = vision.looked_up_id


def _lag(image: PromptImage) -> int:
    return image.length - max(image.columns, image.length // image.columns)

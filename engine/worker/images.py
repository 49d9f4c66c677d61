"""Encodes each row's image tiles a slice at a time, and puts them in place of their tokens."""

from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass

from torch import Tensor

from headrace.engine.models.base import Model
from headrace.engine.worker.step import EncodeSlice, Span


@dataclass
class _Encoding:
    start: int  # the position of the tile's first token
    encoder: Generator[None, None, Tensor]
    embeddings: Tensor | None = None  # [tokens of a tile, width]


class ImageEncoder:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._rows: dict[int, list[_Encoding]] = defaultdict(list)

    def advance(self, row: int, task: EncodeSlice) -> None:
        if tile := task.tile:
            self._rows[row].append(_Encoding(tile.start, self._model.encode_tile(tile.pixels)))
        encoding = self._rows[row][-1]
        while encoding.embeddings is None:
            try:
                next(encoding.encoder)
            except StopIteration as done:
                encoding.embeddings = done.value
            if not task.last:
                return

    def place(self, span: Span, inputs: Tensor) -> None:
        """`inputs` [tokens of the span, width] are the span's token embeddings."""
        for encoding in self._rows.get(span.row, ()):
            if encoding.embeddings is not None:
                start = max(encoding.start, span.start)
                end = min(encoding.start + len(encoding.embeddings), span.start + len(inputs))
                if start < end:
                    rows = encoding.embeddings[start - encoding.start : end - encoding.start]
                    inputs[start - span.start : end - span.start] = rows

    def remove(self, row: int) -> None:
        self._rows.pop(row, None)

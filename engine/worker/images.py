"""Encodes images a slice at a time, keeps their embeddings, and puts those in place of tokens."""

from collections.abc import Sequence

from torch import Tensor

from headrace.engine.inputs import PromptImage
from headrace.engine.models.image_encoder import Encoding, ImageEncoder
from headrace.engine.worker.step import EncodeSlices, Span, Step


class ImageEmbeddings:
    """Follows the scheduler's `EncoderCache`. Finished embeddings wait in the host's memory."""

    def __init__(self, encoder: ImageEncoder) -> None:
        self._encoder = encoder
        self._rows: dict[int, Sequence[PromptImage]] = {}
        self._under_way: dict[bytes, Encoding] = {}
        self._finished: dict[bytes, Tensor] = {}  # each [tokens, H]

    def update(self, step: Step) -> None:
        for digest in step.forgotten_images:
            self._under_way.pop(digest, None)
            self._finished.pop(digest, None)
        for row in step.removed:
            self._rows.pop(row, None)
        self._rows |= {new.row: new.images for new in step.added if new.images}

    def encode(self, row: int, task: EncodeSlices) -> None:
        for image in self._rows[row]:
            if image.digest == task.digest:
                self._begin(image)
        for _ in range(task.slices):
            if task.digest in self._under_way:
                self._advance(task.digest)

    def place(self, span: Span, inputs: Tensor) -> None:
        """`inputs` [tokens of the span, width] are the span's token embeddings."""
        for image in self._rows.get(span.row, ()):
            start, end = max(image.start, span.start), min(image.end, span.start + len(inputs))
            if start < end:
                own = self._embeddings(image)[start - image.start : end - image.start]
                inputs[start - span.start : end - span.start, : own.shape[1]] = own

    def _embeddings(self, image: PromptImage) -> Tensor:
        """Work is left only if a step failed, whose slices the scheduler has counted as done."""
        self._begin(image)
        while image.digest in self._under_way:
            self._advance(image.digest)
        return self._finished[image.digest]

    def _begin(self, image: PromptImage) -> None:
        if image.digest not in self._finished and image.digest not in self._under_way:
            self._under_way[image.digest] = self._encoder.encode(image.pixels)

    def _advance(self, digest: bytes) -> None:
        encoding = self._under_way.pop(digest)  # and it stays out if it raises
        try:
            next(encoding)
        except StopIteration as done:
            self._finished[digest] = done.value.cpu()
        else:
            self._under_way[digest] = encoding

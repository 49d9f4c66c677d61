"""A prompt's images: each is encoded, some slices a step, before its tokens can run."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.engine.cache.policies import UNLIMITED
from headrace.engine.info import VisionInfo
from headrace.engine.inputs import PromptImage
from headrace.engine.scheduling.cost import Work
from headrace.engine.worker.step import EncodeSlices

_IDLE_TOKENS = 16384  # of finished images that no request holds
_MOST_UNDER_WAY = 4  # each keeps its activations on the device


@dataclass(slots=True)
class _Encoding:
    tokens: int
    slices_left: int
    slice_flops: int
    holders: int = 0  # sequences, running or not


class EncoderCache:
    """Knows, by their digests, which images the runner has encoded, and says which it may forget.

    An image stays for as long as a sequence holds it, through preemptions too, and then until more
    recent ones push it out.
    """

    def __init__(self) -> None:
        self._encodings: dict[bytes, _Encoding] = {}
        self._under_way: dict[bytes, _Encoding] = {}
        self._idle: dict[bytes, int] = {}  # their tokens, the least recently used first
        self._idle_tokens = 0
        self._forgotten: list[bytes] = []

    def find(self, image: PromptImage, vision: VisionInfo) -> _Encoding:
        """The image's entry, or the one that it would get."""
        if found := self._encodings.get(image.digest):
            return found
        slices = vision.cost.slices(image.length)
        return _Encoding(image.length, slices, max(1, vision.cost.flops(image.length) // slices))

    def hold(self, image: PromptImage, vision: VisionInfo) -> None:
        self._encodings.setdefault(image.digest, self.find(image, vision)).holders += 1
        self._idle_tokens -= self._idle.pop(image.digest, 0)

    def release(self, image: PromptImage) -> None:
        digest, encoding = image.digest, self._encodings[image.digest]
        encoding.holders -= 1
        if encoding.holders:
            return
        if encoding.slices_left:
            del self._encodings[digest]
            if self._under_way.pop(digest, None):
                self._forgotten.append(digest)
            return
        self._idle[digest] = encoding.tokens
        self._idle_tokens += encoding.tokens
        while self._idle_tokens > _IDLE_TOKENS:
            oldest = next(iter(self._idle))
            self._idle_tokens -= self._idle.pop(oldest)
            del self._encodings[oldest]
            self._forgotten.append(oldest)

    def advance(self, digest: bytes, flops: float, least: int) -> EncodeSlices | None:
        """Takes the slices of a held image that fit in `flops`, and no fewer than `least`.

        If too many others are under way, it takes them from the one that is nearest its end.
        """
        others = self._under_way
        if digest not in others and len(others) >= _MOST_UNDER_WAY:
            digest = min(others, key=lambda d: others[d].slices_left * others[d].slice_flops)
        encoding = self._encodings[digest]
        count = min(encoding.slices_left, max(least, int(flops // encoding.slice_flops)))
        if not count:
            return None
        encoding.slices_left -= count
        others[digest] = encoding
        if not encoding.slices_left:
            del others[digest]
        return EncodeSlices(digest, count, count * encoding.slice_flops)

    def take_forgotten(self) -> list[bytes]:
        """Hands over the digests that the next step must tell the runner to drop."""
        forgotten, self._forgotten = self._forgotten, []
        return forgotten


class RequestImages:
    """The images of one prompt. A method's `start` is the first position that is still to run."""

    def __init__(
        self, images: Sequence[PromptImage], vision: VisionInfo, cache: EncoderCache
    ) -> None:
        self.images = images
        self._vision = vision
        self._cache = cache

    def hold(self) -> None:
        for image in self.images:
            self._cache.hold(image, self._vision)

    def release(self) -> None:
        for image in self.images:
            self._cache.release(image)

    def ready_until(self, start: int) -> int:
        """Returns the first position that cannot run yet."""
        return next((max(start, image.start) for image in self._needed(start)), UNLIMITED)

    def encode_next(self, start: int, flops: float, least: int) -> EncodeSlices | None:
        return self._cache.advance(self._needed(start)[0].digest, flops, least)

    def remaining(self, start: int) -> Work:
        needed = {each.digest: self._cache.find(each, self._vision) for each in self._needed(start)}
        return Work(encoder_flops=sum(e.slices_left * e.slice_flops for e in needed.values()))

    def chunk_end(self, start: int, end: int, furthest: int) -> int:
        """Moves a chunk's `end` out of an image whose tokens all see each other.

        It goes back to before the image. A chunk that starts within the image takes the rest of it,
        if that ends by `furthest`, and otherwise nothing.
        """
        for image in self.images if self._vision.two_way else ():
            if image.start < end < image.end:
                fits = image.start <= start and image.end <= furthest
                return image.end if fits else max(start, image.start)
        return end

    def _needed(self, start: int) -> list[PromptImage]:
        ahead = (image for image in self.images if image.end > start)
        return [image for image in ahead if self._cache.find(image, self._vision).slices_left]

"""Names each full block by a hash of all that its keys and values depend on."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

from headrace.engine.inputs import PromptImage


class BlockHashes:
    """Each digest covers its block's tokens and images and the digest before, or the salt."""

    def __init__(self, salt: bytes, images: Sequence[PromptImage], block_size: int) -> None:
        self.digests: list[bytes] = []
        self._root = blake2b(salt).digest()
        self._images = images
        self._block_size = block_size

    def scoped(self, digest: bytes) -> bytes:
        """A name for other cached data, which is shared no further than these blocks are."""
        return blake2b(self._root + digest, digest_size=16).digest()

    def extend(self, tokens: "array[int]", blocks: int) -> None:
        size, digests = self._block_size, self.digests
        for start in range(len(digests) * size, blocks * size, size):
            parent = digests[-1] if digests else self._root
            hasher = blake2b(parent + tokens[start : start + size].tobytes(), digest_size=16)
            for image in self._images:
                if image.start < start + size and start < image.end:
                    hasher.update(image.digest + image.start.to_bytes(4))
            digests.append(hasher.digest())

"""Reads many small tensors from safetensors files."""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

_MAPPED_BYTES = 256 << 20
_MAPPED_SHARE = 1 / 16  # of a file, if that is less
_SMALL_BYTES = 1 << 20  # not worth opening a file again for


class OpenFiles:
    """Opening a file parses its header, which for a mixture of experts has up to 100,000 entries.

    So a file stays open for a while. Not for ever: its pages stay mapped for as long.
    """

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._bytes, self._most = 0, 0.0

    def read(self, path: Path, name: str) -> Tensor:
        if self._bytes > self._most:
            self.close()
        if (file := self._open.get(path)) is None:
            file = self._open[path] = safe_open(path, "pt")
            share = max(_MAPPED_SHARE * path.stat().st_size, _SMALL_BYTES)
            self._most = min(_MAPPED_BYTES, share)
        tensor: Tensor = file.get_tensor(name)
        self._bytes += tensor.nbytes
        return tensor

    def close(self) -> None:
        self._open, self._bytes = {}, 0

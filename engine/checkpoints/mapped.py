"""Tables that stay in their files, of which a step reads a few rows. They count as no memory."""

import json
import mmap
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAPPED = re.compile(r"\.ple_embedding\.ngram_embedding\.")  # their tensors, by transformers' names
TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
}

Part = tuple[Path, int, int]
"""A run of a table's rows: its file, its offset there, and how many they are."""


class MappedTable:
    def __init__(
        self, parts: Sequence[Part], row_bytes: int, widen: Callable[[NDArray[np.uint8]], Tensor]
    ) -> None:
        """`widen` takes [rows, row_bytes] to the values."""
        files = {path: _map(path) for path in {path for path, _, _ in parts}}
        self._parts = [(files[path], offset) for path, offset, _ in parts]
        self._firsts = np.cumsum([0, *(rows for _, _, rows in parts)])
        self._row_bytes, self._widen = row_bytes, widen

    def read(self, rows: NDArray[np.int64]) -> Tensor:
        """Float32 [rows, width]."""
        size, owners = self._row_bytes, np.searchsorted(self._firsts, rows, side="right") - 1
        starts = ((rows - self._firsts[owners]) * size).tolist()
        parts = (self._parts[owner] for owner in owners.tolist())
        places = [(file, offset + at) for (file, offset), at in zip(parts, starts, strict=True)]
        for file, at in places:  # so that the disk fetches them side by side, and not in turn
            file.madvise(mmap.MADV_WILLNEED, at - at % mmap.PAGESIZE, at % mmap.PAGESIZE + size)
        data = bytearray().join(file[at : at + size] for file, at in places)
        return self._widen(np.frombuffer(data, np.uint8).reshape(-1, size)).float()


def safetensors_offsets(paths: Iterable[Path]) -> dict[str, int]:
    """Where each tensor of these files starts, which the safetensors package does not tell."""
    offsets: dict[str, int] = {}
    for path in paths:
        with path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            entries.pop("__metadata__", None)
            offsets |= {name: file.tell() + e["data_offsets"][0] for name, e in entries.items()}
    return offsets


def _map(path: Path) -> mmap.mmap:
    """Read-only, since the system refuses a private mapping that is larger than its memory."""
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.madvise(mmap.MADV_RANDOM)
    return mapping

"""Parses the start of a GGUF file: its metadata, and where each tensor lies.

The gguf package's reader will not do. It makes NumPy views of each item of an array, which takes
8 s and 500 MB for Qwen's vocabulary. It reads past the end as if the data were there. And it maps
all tensors as one, so that every page that was ever read stays in memory.
"""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

_VERSIONS = (2, 3)
_LENGTH = struct.Struct("<Q")
_SCALARS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # as torch would have it: the inputs last
    type_number: int
    offset: int  # from the start of the file


def parse_header(data: memoryview) -> tuple[dict[str, Any], list[TensorEntry]]:
    """Raises `EOFError` if `data` ends within the header, and `ValueError` if it is not one."""
    cursor = _Cursor(data)
    _, version, tensor_count, key_count = cursor.unpack("4sIQQ")
    if version not in _VERSIONS:
        raise ValueError(
            f"it has the version {version}" if version & 0xFFFF else "it is big-endian"
        )
    pairs = [(cursor.string(), cursor.value()) for _ in range(key_count)]
    tensors = [cursor.tensor() for _ in range(tensor_count)]
    _check_unique("keys", (key for key, _ in pairs))
    _check_unique("tensors", (tensor.name for tensor in tensors))

    metadata = dict(pairs)
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError("its alignment is not a power of two")
    start = cursor.at + -cursor.at % alignment
    return metadata, [tensor._replace(offset=start + tensor.offset) for tensor in tensors]


class _Cursor:
    def __init__(self, data: memoryview) -> None:
        self._data, self.at = data, 0

    def unpack(self, layout: str, count: int = 1) -> tuple[Any, ...]:
        """`count` repeats a layout of one letter."""
        start = self.at
        self._advance(struct.calcsize(f"<{layout}") * count)
        return struct.unpack_from(
            f"<{layout}" if count == 1 else f"<{count}{layout}", self._data, start
        )

    def string(self) -> str:
        self._advance(_LENGTH.size)
        start = self.at
        self._advance(_LENGTH.unpack_from(self._data, start - _LENGTH.size)[0])
        return str(self._data[start : self.at], "utf-8", "replace")

    def value(self) -> Any:
        kind = GGUFValueType(*self.unpack("I"))
        if kind != GGUFValueType.ARRAY:
            return self._items(kind, 1)[0]
        number, count = self.unpack("IQ")
        return self._items(GGUFValueType(number), count)

    def tensor(self) -> TensorEntry:
        name, sizes = self.string(), self.unpack("Q", *self.unpack("I"))
        return TensorEntry(name, sizes[::-1], *self.unpack("IQ"))

    def _items(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        return list(self.unpack(_SCALARS[kind], count))

    def _advance(self, size: int) -> None:
        self.at += size
        if self.at > len(self._data):
            raise EOFError


def _check_unique(what: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"it has two {what} named {name!r:.100}")
        seen.add(name)

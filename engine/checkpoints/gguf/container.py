"""A GGUF model's metadata and its table of tensors, over all of its splits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray

from headrace.engine.checkpoints.gguf.naming import splits_of
from headrace.engine.checkpoints.gguf.parser import TensorEntry, parse_header
from headrace.engine.checkpoints.gguf.tensor_types import (
    BLOCK_SIZES,
    TYPES,
    TensorType,
    UnreadableTypeError,
)
from headrace.engine.checkpoints.hub import one_line
from headrace.engine.errors import StartupError

Bytes = NDArray[np.uint8]


class CutShortError(StartupError):
    pass


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: TensorType
    shape: tuple[int, ...]  # as torch would have it: the inputs last
    path: Path
    offset: int

    @property
    def row_bytes(self) -> int:
        values, size = BLOCK_SIZES[self.type]
        return self.shape[-1] // values * size

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.row_bytes

    def map(self, rows: range | None = None) -> Bytes:
        """[rows, row_bytes], in a mapping of its own, whose pages go when the array does."""
        rows = rows or range(self.rows)
        start, shape = self.offset + rows.start * self.row_bytes, (len(rows), self.row_bytes)
        return np.asarray(np.memmap(self.path, np.uint8, "c", start, shape))


@dataclass(frozen=True)
class Header:
    label: str  # the file, as messages name it
    path: Path
    size: int  # of the whole file
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    read: Callable[[TensorInfo], Bytes] = TensorInfo.map  # which works before a download too

    def floats(self, tensor: TensorInfo) -> list[float]:
        if not isinstance(tensor.type, GGMLQuantizationType):
            raise UnreadableTypeError(self.label, tensor.name, tensor.type.name)
        values: list[float] = quants.dequantize(self.read(tensor), tensor.type)[0].tolist()
        return values

    def error(self, complaint: str) -> StartupError:
        return StartupError(f"{self.label} {complaint}")


def read_model(first: Path) -> Header:
    return join_splits([read_header(first.with_name(name)) for name in splits_of(first.name)])


def join_splits(headers: Sequence[Header]) -> Header:
    """The first split's metadata and the tensors of all, each known to lie inside its file."""
    tensors: dict[str, TensorInfo] = {}
    for number, header in enumerate(headers):
        _check_place(header, number, len(headers))
        _check_extents(header)
        if repeated := tensors.keys() & header.tensors.keys():
            raise header.error(f"repeats the tensor {min(repeated)!r} of an earlier split")
        tensors |= header.tensors
    for header in headers:
        if (stated := header.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
            raise header.error(f"is from a set of {stated} tensors, but these have {len(tensors)}")
    return replace(headers[0], tensors=tensors)


def read_header(path: Path, label: str | None = None) -> Header:
    """The file may end where its tensors would start."""
    label = label or str(path)
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if not b"GGUF".startswith(magic):
            raise StartupError(f"{label} is not a GGUF file: it starts with {magic!r}")
        if len(magic) < 4:
            raise EOFError
        data = np.memmap(path, np.uint8, "r").data
        metadata, entries = parse_header(data)
        tensors = {entry.name: _describe(entry, path, label) for entry in entries}
    except FileNotFoundError as error:
        raise StartupError(f"{label} is missing") from error
    except OSError as error:
        raise StartupError(f"{label} cannot be read: {error.strerror}") from error
    except EOFError as error:
        raise CutShortError(f"{label} is corrupt or cut short: it ends in its header") from error
    except ValueError as error:
        raise StartupError(f"{label} cannot be read as GGUF: {one_line(error)}") from error
    return Header(label, path, len(data), metadata, tensors)


def _describe(entry: TensorEntry, path: Path, label: str) -> TensorInfo:
    name, shape, number, offset = entry
    if (kind := TYPES.get(number)) is None:
        raise UnreadableTypeError(label, name, number)
    if not shape or 0 in shape or shape[-1] % BLOCK_SIZES[kind][0]:
        raise ValueError(f"{name!r} cannot have the shape {list(shape)} in {kind.name}")
    return TensorInfo(name, kind, shape, path, offset)


def _check_place(header: Header, number: int, count: int) -> None:
    """llama-gguf-split leaves a count of 0 in a file that it has merged."""
    stated = (header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1)
    if stated != (number, count):
        raise header.error(
            f"is split {stated[0] + 1} of {stated[1]}, which its name must say, "
            f"as in NAME-{stated[0] + 1:05}-of-{stated[1]:05}.gguf"
        )


def _check_extents(header: Header) -> None:
    in_order = sorted(header.tensors.values(), key=lambda tensor: tensor.offset)
    for before, after in pairwise(in_order):
        if before.end > after.offset:
            raise header.error(f"is corrupt: {before.name!r} runs into {after.name!r}")
    if in_order and (end := in_order[-1].end) > header.size:
        raise CutShortError(f"{header.label} is cut short: it has {header.size} bytes of {end}")

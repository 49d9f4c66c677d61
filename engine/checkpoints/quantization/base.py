"""What the formats share: checked access to a configuration and to a checkpoint's tensors."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from headrace.engine.backends.quantized import QuantizedWeight
from headrace.engine.errors import StartupError

FLOATS = ("BF16", "F16", "F32")

_SCALE_BYTES = 5  # a float32 and a zero, at most

Shape = tuple[int, ...]


class Header(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> str: ...


@dataclass(frozen=True)
class Grid:
    """Weights of `shape` in blocks that share a scale. The last blocks may be cut short."""

    shape: tuple[int, int]
    rows: int  # of a block
    group: int  # its columns

    @classmethod
    def of(cls, outputs: int, inputs: int, rows: int | None, group: int | None) -> "Grid":
        """None stands for all."""
        return cls((outputs, inputs), rows or outputs, min(group or inputs, inputs))

    @property
    def groups(self) -> int:
        return math.ceil(self.shape[1] / self.group)

    @property
    def blocks(self) -> tuple[int, int]:
        return math.ceil(self.shape[0] / self.rows), self.groups

    @property
    def stored_shapes(self) -> list[Shape]:
        """Writers keep or drop the dimensions of size 1."""
        down, across = self.blocks
        return [(down, across), *[(down,)] * (across == 1), *[()] * (down == across == 1)]

    def by_row(self, blocks: Tensor) -> Tensor:
        """A value for each block, to [N, G]."""
        return blocks.reshape(self.blocks)[torch.arange(self.shape[0]) // self.rows]

    def nbytes(self, bits: int) -> int:
        """In our layouts, which have four bits for a code or eight."""
        outputs, inputs = self.shape
        return outputs * (inputs // (2 if bits <= 4 else 1) + self.groups * _SCALE_BYTES)


@dataclass(frozen=True)
class Entry:
    """A quantized weight whose tensors fit each other, and have not been read yet."""

    shape: Shape  # [N, K], or [E, N, K] for stacked experts
    nbytes: int  # once read
    read: Callable[[], QuantizedWeight]  # stacked experts come one above the other
    read_transposed: Callable[[], QuantizedWeight] | None = None  # of stacked experts, as [E, K, N]


class Tensors:
    """A checkpoint's tensors. `check` needs only the headers, and notes what a format has used."""

    def __init__(self, headers: Mapping[str, Header], read: Callable[[str], Tensor]) -> None:
        self.headers, self.read = headers, read
        self.used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.headers

    def shape(self, name: str, *dtypes: str, ranks: Sequence[int] | None = (2,)) -> Shape:
        if (header := self.headers.get(name)) is None:
            raise StartupError(f"the checkpoint has no tensor named {name}")
        if header.dtype not in dtypes:
            raise StartupError(
                f"{name} is {header.dtype}, but quantization_config implies {' or '.join(dtypes)}"
            )
        if ranks and (len(header.shape) not in ranks or 0 in header.shape):
            raise StartupError(f"{name} has the shape {list(header.shape)}, and is not a matrix")
        self.used.add(name)
        return header.shape

    def check(self, name: str, shapes: Sequence[Shape], *dtypes: str) -> None:
        if (shape := self.shape(name, *dtypes, ranks=None)) not in shapes:
            raise StartupError(
                f"{name} has the shape {list(shape)}, but quantization_config and the weight"
                f" imply {list(shapes[0])}"
            )

    def scales(self, name: str) -> Tensor:
        scales = self.read(name)
        if scales.itemsize == 1:  # UE8M0: a power of two
            scales = scales.view(torch.float8_e8m0fnu).float()
        if not scales.isfinite().all():
            raise StartupError(f"{name} holds a scale that is not a finite number")
        return scales

    def groups(self, name: str, count: int) -> Tensor:
        """Act-order's group for each input."""
        groups = self.read(name)
        if groups.min() < 0 or groups.max() >= count:
            raise StartupError(f"{name} names a group outside the {count} that have scales")
        return groups


class Format(ABC):
    """The tensors say which modules are quantized, and the configuration only says how.

    So the lists of ignored modules are never read. Their names are often those of another
    library's modules, or of another version's.
    """

    name: str

    @abstractmethod
    def weight_of(self, tensor: str, tensors: Tensors) -> str | None:
        """If `tensor` marks a quantized weight, that weight's name in an ordinary checkpoint."""

    @abstractmethod
    def entry(self, weight: str, tensors: Tensors) -> Entry: ...


class Config:
    """An object in quantization_config. Null counts as absent, and text ignores its case."""

    def __init__(self, values: object, method: str, at: str = "quantization_config") -> None:
        if not isinstance(values, dict):
            raise StartupError(f"{at} must be an object, not {_shown(values)}")
        self.values: dict[str, Any] = {k: v for k, v in values.items() if v is not None}
        self._method, self._at = method, at

    def inner(self, key: str) -> "Config":
        return Config(self.values.get(key, {}), self._method, key)

    def overridden(self, other: "Config") -> "Config":
        return Config(self.values | other.values, self._method, self._at)

    def choice(self, keys: Sequence[str], choices: Sequence[Any], default: Any = None) -> Any:
        """From the first of `keys` that is present: writers spell some in several ways."""
        key, value = self._first(keys, default)
        value = value.lower() if isinstance(value, str) else value
        if not any(value == choice and type(value) is type(choice) for choice in choices):
            raise self.lacking(f"{key} {_shown(value)}", ", ".join(map(str, choices)))
        return value

    def group_size(self, *keys: str, default: int | None = None) -> int | None:
        """None for a whole row."""
        key, value = self._first(keys, default)
        if type(value) is not int or (value < 1 and value != -1):
            raise StartupError(f"{key} in {self._at} must be above 0 or -1, not {_shown(value)}")
        return None if value == -1 else value

    def block(self, key: str) -> tuple[int, int]:
        value = self.values.get(key)
        if isinstance(value, str) and re.fullmatch(r"\d+x\d+", value):
            value = list(map(int, value.split("x")))
        match value:
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise StartupError(f"{key} in {self._at} must be two sizes, not {_shown(value)}")

    def refuse(self, *keys: str) -> None:
        for key in keys:
            if self.values.get(key):
                raise self.lacking(key)

    def lacking(self, what: str, supported: str = "") -> StartupError:
        only = f" (only {supported})" if supported else ""
        return StartupError(f"{self._method} checkpoints with {what} are not supported{only}")

    def _first(self, keys: Sequence[str], default: object) -> tuple[str, Any]:
        key = next((key for key in keys if key in self.values), keys[0])
        if (value := self.values.get(key, default)) is None:
            raise StartupError(f"{self._at} has no {key}, which {self._method} needs")
        return key, value


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        message = f"{_shown(text)} in quantization_config is not a regular expression: {error}"
        raise StartupError(message) from error


def _shown(value: object) -> str:
    return json.dumps(value)[:80]

"""Our layouts of quantized weights. Readers turn every format into one, and no value changes.

A weight has N outputs, its rows, and K inputs, its columns. Every layout has a tensor's `shape`,
`nbytes`, `to(device)`, `split` and indexing of rows. The functions at the end take tensors too.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.codebooks import Codebook, Grid

Rows = slice | Tensor
"""A slice, or the numbers of rows in any order."""

_PADDED_GROUP = 32  # groups of uneven sizes are padded to multiples of this


@dataclass(frozen=True, eq=False)
class Bits:
    """Unsigned fields of `width` bits, packed in runs of `run` bytes.

    Byte i of a run holds the run's field i in its lowest bits, field `run` + i in the next, and
    so on. Formats differ mostly in `run`, so a reader need not shuffle bits.
    """

    data: Tensor  # uint8 [N, bytes], or a view [N, blocks, bytes of a block]; whole runs
    width: int  # 1, 2, 4 or 8
    run: int = 1

    @classmethod
    def of(cls, values: Tensor, width: int) -> Self:
        """From uint8 [N, K], in runs of one byte."""
        count = 8 // width
        values = F.pad(values, (0, -values.shape[1] % count))
        data = values[:, ::count].clone()
        for field in range(1, count):
            data |= values[:, field::count] << field * width
        return cls(data, width)

    def unpack(self) -> Tensor:
        """uint8 [N, fields], with any that pad the last run."""
        runs = self.data.flatten(1).unflatten(1, (-1, self.run))
        mask = (1 << self.width) - 1
        return torch.stack([runs >> at & mask for at in range(0, 8, self.width)], 2).flatten(1)


@dataclass(frozen=True, eq=False)
class GridCodes:
    """4-bit codes held in fewer bits: a grid gives their low three, and a sign the top one."""

    data: Tensor  # uint8 [N, K / the grid's size]: the low byte of each entry's index
    high: Tensor | None  # uint8 [N, K / UNIT]: equal shares for the rest of them, the first lowest
    signs: Tensor  # uint8 [N, K / 8]
    grid: Grid

    UNIT: ClassVar[int] = 32  # inputs that have whole bytes of all three
    width: ClassVar[int] = 4

    def unpack(self) -> Tensor:
        """uint8 [N, K]."""
        indices = self.data.int()
        if self.high is not None:
            indices |= Bits(self.high, 8 * self.grid.size // self.UNIT).unpack().int() << 8
        magnitudes = self.grid.entries.to(indices.device)[indices].flatten(1)
        return magnitudes | Bits(self.signs, 1).unpack() << 3

    def select(self, units: Tensor) -> "GridCodes":
        """The inputs of these units, in this order."""
        count = self.signs.shape[1] * 8 // self.UNIT

        def take(own: list[Tensor]) -> Tensor:
            return torch.unflatten(own[0], 1, (count, -1))[:, units].flatten(1)

        taken: GridCodes = _combine([self], take, lambda order: order)
        return taken


@dataclass(frozen=True, eq=False)
class Scales:
    """A float for each group of inputs: that of its `span` inputs, times its level if any."""

    values: Tensor  # float16, bfloat16 or float32 [N, ceil(K / span)]
    span: int  # a multiple of the group
    levels: Tensor | Bits | None = None  # [N, groups]: int8, float8_e4m3fn, or nibbles in order
    level_offset: float = 0  # is added to nibbles

    def widen(self, group: int, columns: int) -> Tensor:
        """Float32 [N, ceil(columns / group)]."""
        values = self.values.float().repeat_interleave(self.span // group, dim=1)
        values = values[:, : math.ceil(columns / group)]
        if isinstance(self.levels, Bits):
            return values * (self.levels.unpack()[:, : values.shape[1]].float() + self.level_offset)
        return values if self.levels is None else values * self.levels.float()

    def select(self, starts: Tensor, group: int, new_group: int) -> "Scales":
        """For new groups, which start at these columns."""
        levels = self.levels
        if isinstance(levels, Bits):
            levels = Bits.of(levels.unpack()[:, starts // group], levels.width)
        elif levels is not None:
            levels = levels[:, starts // group]
        spans = starts // self.span
        # The most groups that still share a value, wherever they lie.
        share = math.gcd(*(spans.diff().nonzero().flatten() + 1).tolist()) or len(starts)
        return Scales(self.values[:, spans[::share]], share * new_group, levels, self.level_offset)


class QuantizedWeight(ABC):
    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def dequantize(self) -> Tensor:
        """Float32 [N, K]."""

    @abstractmethod
    def columns(self, start: int, stop: int) -> "QuantizedWeight":
        """These inputs. A cut within a group leaves smaller groups."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Rows) -> Self:
        taken: Self = _combine([self], lambda own: own[0][rows], lambda order: order)
        return taken

    def split(self, size: int) -> list[Self]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    def to(self, device: torch.device) -> Self:
        """A contiguous copy, which keeps no file mapped."""

        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

        moved: Self = _combine([self], lambda own: copy(own[0]), copy)
        return moved

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in _leaves(self) if isinstance(leaf, Tensor))


@dataclass(frozen=True, eq=False)
class IntegerWeight(QuantizedWeight):
    """scale * (code - zero) - min, where each `group` stored columns of a row share all three.

    With a codebook it is scale * codebook[code].
    """

    inputs: int
    group: int  # the last may be cut short
    codes: Bits | GridCodes  # their low two or four bits, or all eight; int8 has a zero of 128
    scales: Scales
    zeros: Tensor | int = 0  # uint8 [N, groups], or one for all
    high: Bits | None = None  # the next bit or two
    mins: Scales | None = None
    order: Tensor | None = None  # int64: each stored column's input, or -1 if it is padding
    codebook: Codebook | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes.data), self.inputs

    @property
    def bits(self) -> int:
        return self.codes.width + (self.high.width if self.high else 0)

    @property
    def stored_columns(self) -> int:
        return self.inputs if self.order is None else len(self.order)

    def unpack(self) -> Tensor:
        """The whole codes: uint8 [N, stored columns]."""
        codes = self.codes.unpack()[:, : self.stored_columns]
        if self.high:
            return codes | self.high.unpack()[:, : self.stored_columns] << self.codes.width
        return codes

    def dequantize(self) -> Tensor:
        columns, codes = self.stored_columns, self.unpack()
        if self.codebook:
            codes = codes.new_tensor(self.codebook.values, dtype=torch.float32)[codes.int()]
        values = _grouped(codes.float(), self.group)
        values -= self.zeros if isinstance(self.zeros, int) else self.zeros[..., None]
        values *= self.scales.widen(self.group, columns)[..., None]
        if self.mins:
            values -= self.mins.widen(self.group, columns)[..., None]
        values = values.flatten(1)[:, :columns]
        return values if self.order is None else values[:, self._places()]

    def columns(self, start: int, stop: int) -> "IntegerWeight":
        places = torch.arange(start, stop) if self.order is None else self._places()[start:stop]
        if isinstance(self.codes, GridCodes) and _is_in_runs(places, unit := GridCodes.UNIT):
            codes = self.codes.select(places[::unit] // unit)
            scales = self.scales.select(places[:: self.group], self.group, self.group)
            return replace(self, inputs=len(places), codes=codes, scales=scales, order=None)
        if self.order is not None:
            return self._sorted(self.unpack()[:, places], places // self.group)
        group = _cut_group(self.group, start, stop)
        return self._with(self.unpack()[:, start:stop], torch.arange(start, stop, group), group)

    def regrouped(self, groups: Tensor) -> "IntegerWeight":
        """For GPTQ's act-order, where input k belongs to group `groups[k]`, not to k // group."""
        groups = groups.long()
        if torch.equal(groups, torch.arange(self.inputs) // self.group):
            return self
        return self._sorted(self.unpack(), groups)

    def _places(self) -> Tensor:
        """Each input's stored column."""
        assert self.order is not None
        return self.order.argsort()[-self.inputs :]

    def _sorted(self, codes: Tensor, groups: Tensor) -> "IntegerWeight":
        """Store `codes` [N, K] so that the inputs of each of our `groups` [K] lie together."""
        sizes = groups.bincount()
        group = self.group if (sizes[:-1] == self.group).all() else _PADDED_GROUP
        pieces = [
            F.pad(inputs, (0, -len(inputs) % group), value=-1)
            for inputs in groups.argsort(stable=True).split(sizes.tolist())
        ]
        order = torch.cat(pieces)
        index = (order % len(groups)).expand(len(codes), -1)  # for gather, which beats indexing
        stored = self._with(codes.gather(1, index), groups[order[::group]] * self.group, group)
        return replace(stored, inputs=len(groups), order=order)

    def _with(self, codes: Tensor, starts: Tensor, group: int) -> "IntegerWeight":
        """These `codes`, in groups that take their scales from our columns `starts`."""
        zeros, width = self.zeros, self.codes.width
        return IntegerWeight(
            codes.shape[1],
            group,
            Bits.of(codes & (1 << width) - 1 if self.high else codes, width),
            self.scales.select(starts, self.group, group),
            zeros if isinstance(zeros, int) else zeros[:, starts // self.group],
            self.high and Bits.of(codes >> width, self.high.width),
            self.mins and self.mins.select(starts, self.group, group),
            codebook=self.codebook,
        )


@dataclass(frozen=True, eq=False)
class Fp8Weight(QuantizedWeight):
    """value * scale. A scale of the whole tensor, or of a block, is repeated for each row."""

    values: Tensor  # float8_e4m3fn [N, K]
    scales: Scales  # without levels

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1]

    def dequantize(self) -> Tensor:
        values = _grouped(self.values.float(), self.scales.span)
        return (values * self.scales.values.float()[..., None]).flatten(1)[:, : self.shape[1]]

    def columns(self, start: int, stop: int) -> "Fp8Weight":
        span = _cut_group(self.scales.span, start, stop)
        scales = self.scales.select(torch.arange(start, stop, span), self.scales.span, span)
        return Fp8Weight(self.values[:, start:stop], scales)


Part = Tensor | IntegerWeight | Fp8Weight


@dataclass(frozen=True, eq=False)
class MixedWeight(QuantizedWeight):
    """Rows in different layouts, one above the other, as in the fused qkv of a Q4_K_M file."""

    parts: tuple[Part, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.parts)), self.parts[0].shape[1]

    def dequantize(self) -> Tensor:
        return torch.cat([dequantize(part).float() for part in self.parts])

    def columns(self, start: int, stop: int) -> "MixedWeight":
        cut = [columns(part, start, stop) for part in self.parts]
        return MixedWeight(tuple(part for own in cut for part in parts_of(own)))

    def __getitem__(self, rows: Rows) -> Self:
        ends = torch.tensor([0, *accumulate(map(len, self.parts))])
        numbers = torch.arange(len(self))[rows.cpu() if isinstance(rows, Tensor) else rows]
        owners = torch.bucketize(numbers.contiguous(), ends[1:], right=True)
        own = numbers - ends[owners]
        cuts = [0, *(owners.diff().nonzero().flatten() + 1).tolist(), len(numbers)]
        return type(self)(tuple(self.parts[int(owners[a])][own[a:b]] for a, b in pairwise(cuts)))


Weight = Tensor | QuantizedWeight
"""What a backend packs: [N, K], as a tensor of any float type or in one of these layouts."""


def dequantize(weight: Weight) -> Tensor:
    """Float32 from a layout. A tensor stays as it is."""
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def columns(weight: Weight, start: int, stop: int) -> Weight:
    return weight[:, start:stop] if isinstance(weight, Tensor) else weight.columns(start, stop)


def parts_of(weight: Weight) -> tuple[Part, ...]:
    if isinstance(weight, MixedWeight):
        return weight.parts
    assert isinstance(weight, Part)
    return (weight,)


def concat(weights: Sequence[Weight]) -> Weight:
    """Rows above rows. The result is a `MixedWeight` only if their layouts differ."""
    parts = [part for weight in weights for part in parts_of(weight)]
    runs = (list(run) for _, run in groupby(parts, layout_of))
    joined = [run[0] if len(run) == 1 else _combine(run, torch.cat, lambda o: o) for run in runs]
    return joined[0] if len(joined) == 1 else MixedWeight(tuple(joined))


def layout_of(part: Part) -> tuple[object, ...]:
    """Equal for parts that differ only in their rows."""
    if isinstance(part, Tensor):
        return ()
    order = part.order if isinstance(part, IntegerWeight) else None
    own = ((x.dtype, x.shape[1:]) if isinstance(x, Tensor) else x for x in _leaves(part))
    return (*own, None if order is None else order.cpu().numpy().tobytes())


def _grouped(values: Tensor, group: int) -> Tensor:
    """[N, K] to [N, groups, group], with zeros to fill the last."""
    if padding := -values.shape[1] % group:
        values = F.pad(values, (0, padding))
    return values.reshape(len(values), values.shape[1] // group, group)


def _cut_group(group: int, start: int, stop: int) -> int:
    """The largest groups that lie within ours, when they are counted from `start`."""
    return stop - start if start // group == (stop - 1) // group else math.gcd(group, start)


def _is_in_runs(places: Tensor, size: int) -> bool:
    """Whether they are runs of `size` neighbours, each from a multiple of that on."""
    runs = places[::size, None] // size * size + torch.arange(size, device=places.device)
    return torch.equal(places, runs.flatten())


def _leaves(value: Any) -> Iterator[Any]:
    if is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in fields(value))
    if not isinstance(value, tuple):
        yield value
        return
    for item in value:
        yield from _leaves(item)


def _combine(
    alike: list[Any], by_row: Callable[[list[Tensor]], Tensor], order: Callable[[Tensor], Tensor]
) -> Any:
    """One of the same layout. Every tensor has a row for each output, except an `order`."""
    first = alike[0]
    if isinstance(first, Tensor):
        return order(first) if first.dim() == 1 else by_row(alike)
    if isinstance(first, tuple):
        return tuple(_combine(list(own), by_row, order) for own in zip(*alike, strict=True))
    if not is_dataclass(first) or isinstance(first, type):
        return first
    own = {field.name: [getattr(one, field.name) for one in alike] for field in fields(first)}
    return replace(first, **{name: _combine(each, by_row, order) for name, each in own.items()})

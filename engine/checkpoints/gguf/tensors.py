"""Finds each weight that a model expects among the tensors of a GGUF file."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from headrace.engine.checkpoints.gguf.container import Header, TensorInfo
from headrace.engine.checkpoints.gguf.pieces import Piece
from headrace.engine.checkpoints.gguf.translation import (
    ExpectedTensor,
    GgufConfig,
    GgufTranslation,
    Order,
    Source,
    TensorNames,
)

# What the configuration has taken in, the rotation tables that early converters wrote, and the
# scales for activations and for the cache, which are not rounded in the file's way.
_NOT_WEIGHTS = re.compile(
    r"rope_(freqs|factors_long|factors_short)\.weight|.*\.(attn_rot_embd|(input|k|v)_scale)"
)
_THEIRS = re.compile(r"blk\.(\d+)\.(\w+)")
_OURS = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*?)(\.weight|\.bias|)")
# Later converters may write these modules as one, row above row.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


class _Place(NamedTuple):
    block: str  # such as "blk.3.", or nothing
    module: str
    ending: str

    def __str__(self) -> str:
        return "".join(self)


class TensorMap:
    """Checks every name and shape before any weight is read, and that no tensor is left over."""

    def __init__(
        self,
        header: Header,
        translation: GgufTranslation,
        config: GgufConfig,
        expected: Sequence[ExpectedTensor],
    ) -> None:
        self._header, self._translation, self._config = header, translation, config
        names = translation.tensors
        self._names = names(config) if callable(names) else names
        self._wanted = [(tensor, *self._locate(tensor.name)) for tensor in expected]
        self._shapes = {
            place: tensor.shape[::-1] if source.transposed else tensor.shape
            for tensor, place, source in self._wanted
        }
        self._expected = set(map(str, self._shapes))
        self._left = {name for name in header.tensors if not _NOT_WEIGHTS.fullmatch(name)}

    def build(self, skipped_layers: range) -> dict[str, Piece]:
        pieces = self.find()
        for name in sorted(self._left):
            block = _THEIRS.match(name)
            is_skipped = block and int(block[1]) in skipped_layers
            module = block[2] if block else name.partition(".")[0]
            if not is_skipped and module not in self._translation.unused:
                raise self._header.error(f"has the tensor {name!r}, which its model has no use for")
        return pieces

    def find(self, renamed: Mapping[str, str] = {}) -> dict[str, Piece]:
        """By our names. Experts come one by one, so that each is mapped alone and stays packed."""
        pieces = {}
        for tensor, place, source in self._wanted:
            if not (found := self._find(place, by_expert="{}" in tensor.name)):
                if tensor.optional:
                    continue
                raise self._header.error(f"has no tensor named {place}")
            for number, piece in enumerate(found):
                name = renamed.get(tensor.name, tensor.name)
                pieces[name.format(number)] = self._restored(piece, source)
        return pieces

    def _locate(self, name: str) -> tuple[_Place, Source]:
        parts = _OURS.fullmatch(name)
        assert parts
        layer, module, ending = parts.groups()
        named = self._names[f"layers.{module}" if layer else module]
        choices = named if isinstance(named, tuple) else (named,)
        sources = [Source(each) if isinstance(each, str) else each for each in choices]
        block = f"blk.{layer}." if layer else ""
        found = [(_Place(block if s.in_block else "", s.name, ending), s) for s in sources]
        weights = {place: place._replace(ending=ending and ".weight") for place, _ in found}
        present = (each for each in found if str(weights[each[0]]) in self._header.tensors)
        return next(present, found[-1])

    def _find(self, place: _Place, *, by_expert: bool) -> list[Piece]:
        shape = self._shapes[place]
        if str(place) in self._header.tensors:
            whole = self._take(place, shape, by_expert=by_expert)
            return whole.experts() if by_expert else [whole]
        for name, modules in _JOINED.items():
            joined, axis = place._replace(module=name), int(by_expert)
            if place.module not in modules or str(joined) not in self._header.tensors:
                continue
            parts = [part for m in modules if (part := place._replace(module=m)) in self._shapes]
            sizes = [self._shapes[part][axis] for part in parts]
            rows, stored = sum(sizes), self._header.tensors[str(joined)].shape[axis]
            if len(parts) < len(modules):  # the model has no use for its last rows
                rows = max(rows, stored)
            whole = self._take(
                joined, (*shape[:axis], rows, *shape[axis + 1 :]), by_expert=by_expert
            )
            each = whole.experts() if by_expert else [whole]
            return [one.split(*sizes)[parts.index(place)] for one in each]
        return []

    def _take(self, place: _Place, shape: tuple[int, ...], *, by_expert: bool) -> Piece:
        tensor = self._header.tensors[name := str(place)]
        stored = [math.prod(tensor.shape)] if len(shape) == 1 else tensor.shape  # may be in groups
        if [n for n in stored if n > 1] != [n for n in shape if n > 1]:
            raise self._header.error(
                f"has {name} in the shape {list(tensor.shape)}, "
                f"but its metadata implies {list(shape)}"
            )
        self._left.discard(name)
        scales = self._take_scales(place, shape[0] if by_expert else 1)
        return replace(Piece.of(replace(tensor, shape=shape)), scales=scales)

    def _take_scales(self, place: _Place, count: int) -> TensorInfo | None:
        """A weight's `.scale` multiplies it, unless the model has its own use for that name."""
        scales = self._header.tensors.get(name := str(place._replace(ending=".scale")))
        if not scales or place.ending != ".weight" or name in self._expected:
            return None
        if scales.type != Type.F32 or math.prod(scales.shape) not in (1, count):
            raise self._header.error(
                f"has {name} as {scales.type.name} {list(scales.shape)}, and not as F32 [{count}]"
            )
        self._left.discard(name)
        return scales

    def _restored(self, piece: Piece, source: Source) -> Piece:
        rows = source.rows
        if self._translation.pairs_neighbours and source.name in ("attn_q", "attn_k"):
            pairs = np.arange(piece.shape[0]).reshape(-1, self._config["head_dim"] // 2, 2)
            rows = pairs.swapaxes(1, 2).ravel()
        if source.transposed:
            piece = replace(piece, shape=piece.shape[::-1])
        columns = source.columns if len(piece.shape) > 1 else None  # a bias has none
        return replace(piece, order=_moved(rows), columns=_moved(columns), adjust=source.adjust)


def find_head(
    header: Header,
    translation: GgufTranslation,
    config: GgufConfig,
    expected: Mapping[str, ExpectedTensor],
    own_names: TensorNames,
) -> dict[str, Piece]:
    """Returns the weights of the MTP head, if there is one. See `Checkpoint.open_head`."""
    layer, usual = config["num_hidden_layers"], translation.tensors
    if not any(name.startswith(f"blk.{layer}.nextn.") for name in header.tensors):
        return {}
    names = dict(usual(config) if callable(usual) else usual)
    names |= {f"layers.{module}": source for module, source in own_names.items()}
    as_layer = {f"layers.{layer}.{name}": tensor for name, tensor in expected.items()}
    wanted = [tensor._replace(name=name) for name, tensor in as_layer.items()]
    tensors = TensorMap(header, replace(translation, tensors=names), config, wanted)
    return tensors.find({name: tensor.name for name, tensor in as_layer.items()})


def _moved(order: Order | None) -> Order | None:
    return order if order is not None and (order != np.arange(len(order))).any() else None

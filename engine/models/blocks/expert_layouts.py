"""Reads one layer's experts, in each layout that checkpoints have for them."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor, cat

from headrace.engine.backends import mxfp4
from headrace.engine.backends.layers import Expert
from headrace.engine.backends.quantized import Weight
from headrace.engine.errors import StartupError
from headrace.engine.models.parameters import Matrix
from headrace.engine.models.weights import Weights

# The names that a block declares them by. The others are the same weights, stored otherwise.
GATE, UP, DOWN = (f"experts.{{}}.{part}_proj" for part in ("gate", "up", "down"))
_SEPARATE = {GATE: "experts.{}.w1", UP: "experts.{}.w3", DOWN: "experts.{}.w2"}
_INTERLEAVED = ("experts.w13_weight", "experts.w2_weight")  # Inkling's
_STACKED = (
    _INTERLEAVED,
    ("experts.gate_up_proj", "experts.down_proj"),
    ("experts.up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)

_Rows = TypeVar("_Rows", Tensor, Weight)
_Each = Callable[[int], Weight]  # by the expert's number


class ExpertReader:
    def __init__(self, weights: Weights, *, interleaved: bool) -> None:
        self._weights = weights
        self._inputs = [name for name in (GATE, UP) if name in weights.parameters]
        up = weights.parameters[UP]
        assert isinstance(up, Matrix)
        self._count, self._width, self._hidden = up.experts, up.outputs, up.inputs
        stacked = (
            pair for pair in _STACKED if pair[0] in weights or f"{pair[0]}_blocks" in weights
        )
        self._stacked_names = next(stacked, None)
        self._interleaved = interleaved or self._stacked_names == _INTERLEAVED
        self._stacks = self._open_stacks(*self._stacked_names) if self._stacked_names else None

    def read(self, number: int) -> Expert:
        """This rank's part of one expert."""
        matrices, biases = self._stacked(number) if self._stacks else self._separate(number)
        own = {name: self._cut(matrix, name) for name, matrix in matrices.items()}
        own_biases = {name: self._weights.cut_bias(bias, name) for name, bias in biases.items()}
        first = cat([own_biases[name] for name in self._inputs]) if UP in biases else None
        return Expert(own.get(GATE), own[UP], own[DOWN], first, own_biases.get(DOWN))

    def _separate(self, number: int) -> tuple[dict[str, Weight], dict[str, Tensor]]:
        weights, matrices, biases = self._weights, {}, {}
        for name in (*self._inputs, DOWN):
            module = (
                _SEPARATE[name] if f"{_SEPARATE[name].format(0)}.weight" in weights else name
            ).format(number)
            shape = (self._hidden, self._width) if name == DOWN else (self._width, self._hidden)
            stored = weights.stored_name(module)
            matrices[name] = weights.checkpoint.matrix(f"{stored}.weight", *shape)
            if f"{module}.bias" in weights:
                biases[name] = weights.checkpoint.weight(f"{stored}.bias", shape[0])
        return matrices, biases

    def _stacked(self, number: int) -> tuple[dict[str, Weight], dict[str, Tensor]]:
        assert self._stacks and self._stacked_names
        first, second = (stack(number) for stack in self._stacks)
        biases: dict[str, Tensor] = {}
        gate_up, down = (f"{name}_bias" for name in self._stacked_names)
        if gate_up in self._weights:
            biases |= self._parts(self._whole(gate_up, len(first))[number])
        if down in self._weights:
            biases[DOWN] = self._whole(down, self._hidden)[number]
        return {**self._parts(first), DOWN: second}, biases

    def _open_stacks(self, gate_up: str, down: str) -> tuple[_Each, _Each]:
        weights, count, hidden, width = self._weights, self._count, self._hidden, self._width
        first = len(self._inputs) * width
        if f"{gate_up}_blocks" in weights:
            return self._mxfp4(gate_up, first, hidden), self._mxfp4(down, hidden, width)
        checkpoint, names = weights.checkpoint, [weights.stored_name(n) for n in (gate_up, down)]
        # gpt-oss keeps inputs first, and so did Qwen3-VL once. The two cannot both be square.
        shapes = [checkpoint.tensors[name].shape for name in names if name in checkpoint]
        transposed = first > width and shapes == [(count, hidden, first), (count, width, hidden)]
        stacks: list[Sequence[Weight]] = [
            checkpoint.matrices(name, count, *shape, transposed=transposed)
            for name, shape in zip(names, [(first, hidden), (hidden, width)], strict=True)
        ]
        return stacks[0].__getitem__, stacks[1].__getitem__

    def _mxfp4(self, name: str, outputs: int, inputs: int) -> _Each:
        shape = (outputs, inputs // mxfp4.BLOCK)
        codes = self._whole(f"{name}_blocks", *shape, mxfp4.BLOCK // 2)
        exponents = self._whole(f"{name}_scales", *shape)
        if inputs % mxfp4.BLOCK or not all(map(mxfp4.is_packed, (codes, exponents))):
            stored = self._weights.stored_name(name)
            raise StartupError(f"{stored} is not in whole blocks of MXFP4 bytes")
        return lambda number: mxfp4.join(codes[number], exponents[number])

    def _whole(self, name: str, *shape: int) -> Tensor:
        """A stacked tensor, of this shape for each expert."""
        return self._weights.checkpoint.weight(self._weights.stored_name(name), self._count, *shape)

    def _parts(self, gate_up: _Rows) -> dict[str, _Rows]:
        if len(self._inputs) == 1:
            return {UP: gate_up}
        if self._interleaved:
            return {GATE: gate_up[::2], UP: gate_up[1::2]}
        return {GATE: gate_up[: self._width], UP: gate_up[self._width :]}

    def _cut(self, whole: Weight, name: str) -> Weight:
        if name == DOWN and isinstance(whole, Tensor) and mxfp4.is_packed(whole):
            own = self._weights.backend.shard.neurons(self._width)
            return whole[:, own.start // mxfp4.BLOCK : own.stop // mxfp4.BLOCK]
        return self._weights.cut(whole, name)

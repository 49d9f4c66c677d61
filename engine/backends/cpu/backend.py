"""The seam's operations on the native kernels. See docs/cpu.md.

Every tensor that Python sees is float32. Results are allocated by numpy, because torch lets go
of the GIL to allocate, and must then win it back from the event loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.base import Backend, CacheShape, Experts
from headrace.engine.backends.batch import Batch, Floats, Ints
from headrace.engine.backends.cpu import _native
from headrace.engine.backends.cpu.lora import CpuBank, CpuSlots
from headrace.engine.backends.cpu.slabs import pack_slabs
from headrace.engine.backends.kv_cache import KVCache
from headrace.engine.backends.layers import (
    Activation,
    Attention,
    Expert,
    GatedDelta,
    Linear,
    Norm,
    Router,
)
from headrace.engine.backends.lora import LoraBank
from headrace.engine.backends.operations import Stack, StagedBatch
from headrace.engine.backends.quantized import QuantizedWeight, Weight
from headrace.engine.backends.sampling import SamplingBatch

_FORMATS = {torch.float32: _native.Format.float32, torch.bfloat16: _native.Format.bfloat16}
_UNRECORDABLE = "a compiled stack may use only the backend's own operations"


@dataclass(eq=False)
class PackedLinear(Linear):
    native: _native.Weights


@dataclass(eq=False)
class PackedExperts(Experts):
    native: _native.Experts


@dataclass(eq=False)
class CpuBatch(StagedBatch):
    native: list[_native.Batch]  # for each cache group


class PagedCache(KVCache):
    def __init__(self, native: _native.Cache, layers: int, block_size: int) -> None:
        self.layers = layers
        self.native = native
        self.block_size = block_size

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.native.copy_block(source, target)

    def copy_layers(self, slots: Sequence[int], sources: range, targets: range) -> None:
        for source, target in zip(sources, targets, strict=True):
            for slot in slots:
                self.native.copy_slot(slot, source, target)

    def block_views(self) -> list[Tensor]:
        return [torch.from_numpy(self.native.view())]


class _Symbol(Tensor):
    """Stands for one value of a program while a stack is recorded. It has no rows."""

    program: _native.Program
    number: int

    @staticmethod
    def of(program: _native.Program, number: int) -> "_Symbol":
        symbol = _Symbol(torch.empty(0, program.width(number)))
        symbol.program, symbol.number = program, number
        return symbol

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ != "__get__":  # torch's own arithmetic would be missing from the replay
            raise ValueError(_UNRECORDABLE)
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


class CpuBackend(Backend):
    name = "cpu"
    block_multiple = _native.PAGE

    def __init__(
        self,
        dtype: torch.dtype,
        instruction_set: str,
        threads: int,
        quantization: Literal["int8"] | None = None,
    ) -> None:
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.activation_dtype = torch.float32
        self.instruction_set = instruction_set
        self.machine = _native.Machine(instruction_set, threads)
        self._weight_format = _native.Format.int8 if quantization else _FORMATS[dtype]

    def pack(self, weight: Weight, bias: Tensor | None = None, *, lookup: bool = False) -> Linear:
        return self._pack([weight], bias, _native.Epilogue.none)

    def pack_gated(
        self, gate: Weight, up: Weight, activation: Activation, bias: Tensor | None = None
    ) -> Linear:
        return self._pack([gate, up], bias, _native.Epilogue[activation])

    def pack_experts(
        self, router: Router, experts: Sequence[Expert], activation: Activation
    ) -> Experts:
        none, bias = _native.Epilogue.none, _optional_floats(router.bias)
        gate = self.machine.pack(_FORMATS[self.dtype], [_weight_array(router.weight)], bias, none)
        gate_up = self._pack_alike(
            [([e.gate, e.up], e.gate_up_bias) for e in experts], _native.Epilogue[activation]
        )
        down = self._pack_alike([([e.down], e.down_bias) for e in experts], none)
        rule = (router.chosen, router.renormalize)
        return PackedExperts(*rule, _native.Experts(gate, gate_up, down, *rule))

    def allocate_cache(self, shape: CacheShape, blocks: int, block_size: int) -> KVCache:
        sizes = (shape.layers, shape.kv_heads, shape.head_dim, blocks, block_size)
        native = _native.Cache(self.machine, _FORMATS[self.dtype], *sizes)
        return PagedCache(native, shape.layers, block_size)

    def token_bytes(self, shape: CacheShape) -> int:
        padded = shape.head_dim + -shape.head_dim % _native.PAGE
        return super().token_bytes(CacheShape(shape.layers, shape.kv_heads, padded))

    def lora_bank(self, slots: int, rank: int, tokens: int) -> LoraBank:
        return CpuBank(self.machine, self.dtype, slots)

    def stage(self, batch: Batch, previous: Tensor | None = None) -> StagedBatch:
        windows = (batch.sinks, batch.windows, batch.dropped)
        native = [
            _native.Batch(batch.positions, slots, batch.starts, tables, *windows)
            for slots, tables in zip(batch.slots, batch.block_tables, strict=True)
        ]
        if batch.states is not None and batch.saves is not None:
            native[0].set_states(batch.states, batch.saves)
        return CpuBatch(batch, self.upload(batch.token_ids), native)

    def embed(self, table: Linear, token_ids: Tensor, scale: float = 1.0) -> Tensor:
        result = np.empty((len(token_ids), table.inputs), np.float32)
        _weights(table).embed(token_ids.numpy().astype(np.int32), scale, result)
        return torch.from_numpy(result)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._apply(lambda program, x: program.norm(x, _norm(norm)), x)

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        return self._apply(lambda program, x: program.linear(x, _weights(weight), _lora(weight)), x)

    def gated_linear(self, x: Tensor, weight: Linear) -> Tensor:
        return self.linear(x, weight)  # packed weights carry their epilogue

    def project_residual(
        self, x: Tensor, weight: Linear, residual: Tensor, norm: Norm, branch_norm: Norm | None
    ) -> Tensor:
        def record(program: _native.Program, x: int, residual: int) -> int:
            branch = _norm(branch_norm) if branch_norm else None
            program.add_linear(x, _weights(weight), residual, branch, _lora(weight))
            return program.norm(residual, _norm(norm))

        return self._apply(record, x, _writable(residual))

    def mix_experts(self, x: Tensor, experts: Experts, residual: Tensor, norm: Norm) -> Tensor:
        def record(program: _native.Program, x: int, residual: int) -> int:
            assert isinstance(experts, PackedExperts)
            program.add_experts(x, experts.native, residual)
            return program.norm(residual, _norm(norm))

        return self._apply(record, x, _writable(residual))

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: KVCache,
        cache_layer: int,
        batch: StagedBatch,
    ) -> Tensor:
        def record(program: _native.Program, qkv: int) -> int:
            assert isinstance(cache, PagedCache)
            group, layer = divmod(cache_layer, cache.layers)
            return program.attend(qkv, _attention(attention), cache.native, layer, group)

        return self._apply(record, qkv, batch=batch)

    def gated_delta(
        self, projected: Tensor, delta: GatedDelta, states: Tensor, layer: int, batch: StagedBatch
    ) -> Tensor:
        def record(program: _native.Program, x: int) -> int:
            return program.gated_delta(x, _delta(delta), states.numpy(), layer)

        return self._apply(record, projected, batch=batch)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return self._apply(_native.Program.sigmoid_gate, x, gates)

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        return self.linear(hidden, head)

    def sample(self, logits: Tensor, rows: SamplingBatch, previous: Tensor | None = None) -> Tensor:
        table = np.empty((len(rows), rows.columns), np.float32)
        self.machine.sample(_floats(logits), rows.params.view(np.uint8), rows.adjustments, table)
        return torch.from_numpy(table)

    def compile(self, stack: Stack) -> Stack:
        recording: tuple[_native.Program, int] | None = None  # made at the first call

        def replay(residual: Tensor, batch: StagedBatch) -> Tensor:
            nonlocal recording
            if recording is None:
                program = _native.Program(self.machine)
                result = stack(_Symbol.of(program, program.input(residual.shape[1])), batch)
                recording = program, _number(result)
                program.finish(_number(result))
            return _run(*recording, [residual], batch)

        return replay

    def store_rows(self, table: Tensor, indices: Ints, rows: Tensor) -> None:
        table.numpy()[indices] = _floats(rows)

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Floats]]:
        return lambda: [tensor.numpy() for tensor in tensors]

    def _pack(self, parts: list[Weight], bias: Tensor | None, epilogue: _native.Epilogue) -> Linear:
        outputs, inputs = mxfp4.shape_of(parts[0])
        return PackedLinear(inputs, outputs, *self._pack_alike([(parts, bias)], epilogue))

    def _pack_alike(
        self, linears: list[tuple[list[Weight], Tensor | None]], epilogue: _native.Epilogue
    ) -> list[_native.Weights]:
        """Weights and their biases, all for one kernel."""
        each = [(parts, _optional_floats(bias)) for parts, bias in linears]
        weights = [weight for parts, _ in each for weight in parts]
        if any(isinstance(weight, QuantizedWeight) for weight in weights):
            rounds = self._weight_format != _native.Format.float32
            return pack_slabs(self.machine, each, epilogue, self.dtype, round_activations=rounds)
        format = _native.Format.mxfp4 if any(map(mxfp4.is_packed, weights)) else self._weight_format
        return [
            self.machine.pack(format, [_weight_array(part) for part in parts], bias, epilogue)
            for parts, bias in each
        ]

    def _apply(
        self, record: Callable[..., int], *tensors: Tensor, batch: StagedBatch | None = None
    ) -> Tensor:
        """Add one operation to the stack being recorded, or run it as a program of its own."""
        if isinstance(first := tensors[0], _Symbol):
            return _Symbol.of(first.program, record(first.program, *map(_number, tensors)))
        program = _native.Program(self.machine)
        result = record(program, *(program.input(tensor.shape[-1]) for tensor in tensors))
        program.finish(result)
        return _run(program, result, tensors, batch)


def _run(
    program: _native.Program, result: int, inputs: Sequence[Tensor], batch: StagedBatch | None
) -> Tensor:
    arrays = [_floats(tensor) for tensor in inputs]
    arrays.append(np.empty((*arrays[0].shape[:-1], program.width(result)), np.float32))
    assert batch is None or isinstance(batch, CpuBatch)
    rows = [array.reshape(-1, array.shape[-1]) for array in arrays]
    program.run(rows, batch.native if batch else [])
    return torch.from_numpy(arrays[-1])


def _number(tensor: Tensor) -> int:
    if not isinstance(tensor, _Symbol):
        raise ValueError(_UNRECORDABLE)
    return tensor.number


def _writable(residual: Tensor) -> Tensor:
    in_place = isinstance(residual, _Symbol) or residual.is_contiguous()
    if residual.dtype != torch.float32 or not in_place:
        raise ValueError("the residual must be contiguous float32")
    return residual


def _floats(tensor: Tensor) -> Floats:
    if tensor.dtype != torch.float32 or tensor.requires_grad:
        tensor = tensor.detach().float()
    return np.ascontiguousarray(tensor.numpy())


def _optional_floats(tensor: Tensor | None) -> Floats | None:
    return None if tensor is None else _floats(tensor)


def _weight_array(weight: Weight) -> NDArray[Any]:
    assert isinstance(weight, Tensor)
    if mxfp4.is_packed(weight):
        return weight.flatten(1).contiguous().numpy()
    if weight.dtype == torch.bfloat16:
        return weight.detach().contiguous().view(torch.int16).numpy()
    return _floats(weight)


def _weights(linear: Linear) -> _native.Weights:
    assert isinstance(linear, PackedLinear)
    return linear.native


def _lora(linear: Linear) -> _native.LoraSlots | None:
    return linear.lora.native if isinstance(linear.lora, CpuSlots) else None


def _norm(norm: Norm) -> _native.Norm:
    return _native.Norm(_floats(norm.weight), norm.eps)


def _delta(spec: GatedDelta) -> _native.GatedDelta:
    weights = (spec.convolution, spec.decay_rate, spec.step_bias, spec.norm.weight)
    convolution, rate, bias, norm = (weight.flatten().tolist() for weight in weights)
    sizes = (spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim)
    return _native.GatedDelta(*sizes, convolution, rate, bias, norm, spec.norm.eps)


def _attention(spec: Attention) -> _native.Attention:
    return _native.Attention(
        spec.heads,
        spec.kv_heads,
        spec.head_dim,
        spec.scale,
        spec.window,
        _native.Rope(spec.rope.frequencies.tolist(), spec.rope.scale) if spec.rope else None,
        _norm(spec.query_norm) if spec.query_norm else None,
        _norm(spec.key_norm) if spec.key_norm else None,
        [] if spec.sinks is None else spec.sinks.tolist(),
    )

"""Proves an operation's kernels on a model's own shapes, before their first use.

The call is repeated with the layer's real settings and weights, on random inputs that are aligned
like the real ones, and with a cache or states of its own. One sequence must get the same bits
whole and in chunks, and must agree with the reference backend on the CPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.batch import Batch, simple_batch
from headrace.engine.backends.cuda.agreement import random_rows
from headrace.engine.backends.cuda.kernels.grouped import StackedGroups
from headrace.engine.backends.cuda.self_check import MismatchError, check_close
from headrace.engine.backends.kv_cache import CacheLayer
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.backends.reference.backend import ReferenceBackend
from headrace.engine.backends.reference.cache import DenseCache

_Operation = TypeVar("_Operation", bound=Callable[..., Any])

_CPU = torch.device("cpu")
_CHUNKS = (17, 1, 2)  # the first is too long to be staged as decodes
_TOKENS = sum(_CHUNKS)
_ROTARY_STEP = 4099  # between tokens, so that they reach the positions of a long context


def checked(operation: _Operation) -> _Operation:
    """Has a backend with `checks_shapes` prove this operation on each shape that is new to it.

    The operation takes its inputs first. A tensor that follows another argument holds states.
    """

    @wraps(operation)
    def check_and_run(backend: Any, *arguments: Any) -> Any:
        if backend.checks_shapes:
            key = (operation.__name__, *map(_signature, arguments))
            if key not in backend.checked_shapes:
                _check(backend, operation, arguments)
                # Only now: a graph that cannot be recorded is done without, whatever the error.
                backend.checked_shapes.add(key)
        return operation(backend, *arguments)

    return cast(_Operation, check_and_run)


def shapes_of(settings: Any) -> object:
    """A layer's settings with each tensor replaced by its shape, as a key."""
    if is_dataclass(settings):
        return tuple(shapes_of(getattr(settings, field.name)) for field in fields(settings))
    return settings.shape if isinstance(settings, Tensor) else settings


def _signature(argument: Any) -> object:
    """What of an argument a kernel is compiled for."""
    if isinstance(argument, Tensor):
        return argument.shape[1], argument.dtype, _alignment(argument)
    if isinstance(argument, CacheLayer):
        return argument.spec, argument.cache.block_size
    return None if isinstance(argument, StagedBatch) else shapes_of(argument)


def _check(backend: Any, operation: Callable[..., Any], arguments: Sequence[Any]) -> None:
    name, reference = operation.__name__, ReferenceBackend(_CPU, backend.dtype)
    reference.cache_dtype = backend.cache_dtype
    whole, chunked = (
        _run(backend, partial(operation, backend), arguments, chunks)
        for chunks in ([_TOKENS], _CHUNKS)
    )
    expected = _run(reference, getattr(reference, name), arguments, [_TOKENS])
    try:
        rounds_to_fp8 = name.startswith("store") and backend.cache_dtype.itemsize == 1
        check_close(whole, expected, backend.dtype, fp8=rounds_to_fp8)
    except MismatchError as error:
        raise MismatchError(f"{name} differs from the reference: {error}") from None
    if not torch.equal(whole, chunked):
        raise MismatchError(f"the bits of {name} depend on its chunks")


def _run(
    ops: Backend, operation: Callable[..., Any], real: Sequence[Any], chunks: Sequence[int]
) -> Tensor:
    """One sequence's results on the CPU, or what was stored if the operation returns nothing."""
    count = next((i for i, each in enumerate(real) if not isinstance(each, Tensor)), len(real))
    inputs = [
        random_rows(_TOKENS, x.shape[1], device=_CPU, seed=i) for i, x in enumerate(real[:count])
    ]
    rest = [_stand_in(ops, each) for each in real[count:] if not isinstance(each, StagedBatch)]
    layer = next((each for each in rest if isinstance(each, CacheLayer)), None)
    results, first = [], 0
    for number, size in enumerate(chunks):
        own = [
            _aligned_like(x, size, ops.device).copy_(values[first : first + size])
            for x, values in zip(real, inputs, strict=False)
        ]
        host = _chunk(number, first, size, layer.cache.block_size if layer else _TOKENS)
        batch = [ops.stage(host)] if isinstance(real[-1], StagedBatch) else []
        results.append(operation(*own, *rest, *batch))
        first += size
    if results[0] is None:
        assert layer and isinstance(layer.cache, DenseCache)
        results = [pages.flatten(0, 1)[:_TOKENS].float() for pages in layer.cache.pages[0]]
    return torch.cat(results).float().cpu()


def _chunk(number: int, first: int, size: int, block_size: int) -> Batch:
    """Each chunk resumes from the copy of the state that the one before it saved."""
    batch = simple_batch([([0] * size, first, list(range(-(-_TOKENS // block_size))))], block_size)
    batch.rotary_positions = batch.positions * _ROTARY_STEP
    batch.states = np.array([number], np.int32)
    batch.saves = np.array([-1] * (size - 1) + [number + 1], np.int32)
    return batch


def _stand_in(ops: Backend, real: Any) -> Any:
    """What takes the place of an argument other than an input or the batch."""
    if isinstance(real, Tensor):
        return _aligned_like(real, len(_CHUNKS) + 1, ops.device).fill_(torch.nan)
    if isinstance(real, CacheLayer):
        size = real.cache.block_size
        cache = ops.allocate_cache(ops.plan_cache([real.spec]), -(-_TOKENS // size), size)
        assert isinstance(cache, DenseCache)
        for seed, pages in enumerate(cache.pages[0], 9):
            pages.copy_(random_rows(*pages.shape, device=_CPU, seed=seed))
        return cache.layer(0)
    if isinstance(real, StackedGroups):
        return ops.pack_grouped(real.weight.unbind())
    return _moved(real, ops.device)


def _moved(settings: Any, device: torch.device) -> Any:
    if is_dataclass(settings) and not isinstance(settings, type):
        return replace(settings, **{k: _moved(v, device) for k, v in vars(settings).items()})
    return settings.to(device) if isinstance(settings, Tensor) else settings


def _alignment(x: Tensor) -> tuple[int, int]:
    """In elements: how far it starts from a multiple of 16 bytes, and its stride modulo 16."""
    return x.data_ptr() % 16 // x.itemsize, x.stride(0) % 16


def _aligned_like(x: Tensor, rows: int, device: torch.device) -> Tensor:
    """Empty rows like those of `x`, for which Triton takes the same compiled kernel."""
    width, (offset, rest) = x.shape[1], _alignment(x)
    stride = width + (rest - width) % 16
    memory = torch.empty(offset + rows * stride, dtype=x.dtype, device=device)
    return memory.as_strided((rows, width), (stride, 1), offset)

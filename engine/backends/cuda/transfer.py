"""Copies between host and device that never make the host wait for the device's queue.

Each copy has a pinned buffer of its own. torch's allocator for pinned memory notes an event
when a copy is queued and hands the buffer out again only after it, so this is safe with any
number of steps in flight, and allocates nothing once it is warm.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.batch import Floats, Ints

_ALIGNMENT = 4  # elements: Triton compiles anew for a pointer that is off a 16-byte boundary


@dataclass(frozen=True)
class Packed:
    """Several int32 arrays in one tensor."""

    whole: Tensor
    parts: list[Tensor]  # views of `whole`

    def moved_to(self, buffer: Tensor) -> "Packed":
        """A copy at the start of `buffer`, in which the last part runs on to the end."""
        buffer[: len(self.whole)].copy_(self.whole)
        *fixed, last = self.parts
        parts = [buffer[part.storage_offset() :][: part.numel()].view(part.shape) for part in fixed]
        return Packed(buffer, [*parts, buffer[last.storage_offset() :]])


def pad(array: Ints, rows: int, value: int) -> Ints:
    if len(array) >= rows:
        return array
    padded = np.full((rows, *array.shape[1:]), value, np.int32)
    padded[: len(array)] = array
    return padded


def upload(arrays: Sequence[Ints], device: torch.device) -> Packed:
    """Send `arrays` in one copy."""
    spans, end = [], 0
    for array in arrays:
        spans.append(slice(end, end + array.size))
        end += math.ceil(array.size / _ALIGNMENT) * _ALIGNMENT
    host = torch.empty(end, dtype=torch.int32, pin_memory=device.type == "cuda")
    writable = host.numpy()
    for span, array in zip(spans, arrays, strict=True):
        writable[span] = array.ravel()
    whole = host.to(device, non_blocking=True)
    parts = [whole[span].view(array.shape) for span, array in zip(spans, arrays, strict=True)]
    return Packed(whole, parts)


def download(tensors: list[Tensor]) -> Callable[[], list[Floats]]:
    """Queue one copy of all `tensors`; the function returned waits for that copy alone."""
    if not tensors:
        return list
    shapes = [tensor.shape for tensor in tensors]
    flat = [tensor.flatten() for tensor in tensors]
    joined = flat[0] if len(flat) == 1 else torch.cat(flat)
    host = torch.empty(len(joined), dtype=torch.float32, pin_memory=joined.is_cuda)
    host.copy_(joined, non_blocking=True)
    arrived = torch.cuda.current_stream(joined.device).record_event() if joined.is_cuda else None

    def wait() -> list[Floats]:
        if arrived is not None:
            arrived.synchronize()
        parts = host.split([shape.numel() for shape in shapes])
        # Copies, so that whoever keeps a result does not keep pinned memory with it.
        return [np.array(p.numpy()).reshape(shape) for p, shape in zip(parts, shapes, strict=True)]

    return wait

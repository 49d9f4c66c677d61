"""Launches a kernel on the device that holds its arguments."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *rest: Any, **named: Any) -> None:
    # Triton uses the calling thread's current device, which in a new thread is always cuda:0.
    with torch.cuda.device_of(first):
        kernel[grid](first, *rest, **named)

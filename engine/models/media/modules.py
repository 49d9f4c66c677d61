"""Reads an image encoder's weights into the small functions that it is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.layers import Norm
from headrace.engine.backends.quantized import Weight
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.models.config import UnsupportedError

Module = Callable[[Tensor], Tensor]


def find_prefix(checkpoint: Checkpoint, *endings: str) -> str:
    """What stands before one of these in a weight's name. Fine-tuning tools move encoders about."""
    for ending in endings:
        if name := next((name for name in checkpoint if name.endswith(ending)), None):
            return name.removesuffix(ending)
    raise UnsupportedError("its files lack the image encoder's weights")


@dataclass(frozen=True)
class Modules:
    """Names are relative to `prefix`."""

    checkpoint: Checkpoint
    backend: Backend
    prefix: str

    def at(self, name: str) -> "Modules":
        return Modules(self.checkpoint, self.backend, f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def stored(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.weight(self.prefix + name, *shape)

    def number(self, name: str) -> float:
        return float(self.checkpoint[self.prefix + name])

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.on_device(self.stored(name, *shape))

    def on_device(self, values: Tensor) -> Tensor:
        return values.to(self.backend.device, torch.float32, copy=True)

    def linear(self, name: str, outputs: int, inputs: int, rows: Tensor | None = None) -> Module:
        """With its bias if it has one, and with its outputs in the order of `rows`."""
        weight = self.checkpoint.matrix(f"{self.prefix}{name}.weight", outputs, inputs)
        bias = self.stored(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        if rows is not None:
            weight, bias = weight[rows], None if bias is None else bias[rows]
        return self.linear_of(weight, bias)

    def linear_of(self, weight: Weight, bias: Tensor | None = None) -> Module:
        return partial(self.backend.linear, weight=self.backend.pack(weight, bias))

    def layer_norm(self, name: str, size: int, eps: float) -> Module:
        weight, bias = (self.floats(f"{name}.{part}", size) for part in ("weight", "bias"))
        return lambda x: F.layer_norm(x.float(), (size,), weight, bias, eps)

    def rms_norm(self, name: str, size: int, eps: float) -> Module:
        return partial(self.backend.norm, norm=Norm(self.floats(f"{name}.weight", size), eps))

    def unweighted_norm(self, size: int, eps: float, groups: int = 1) -> Module:
        """An RMS norm of each of so many runs of `size` columns."""
        ones = self.on_device(torch.ones(groups * size))
        return partial(self.backend.norm, norm=Norm(ones, eps, groups))

"""Gets quantized weights through transformers' loader, which only takes floats, still packed.

Each is shown as a view of one column of zeros. Where that arrives unchanged as a module's weight,
the real one is read when the module is packed. One that transformers converts is widened instead.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headrace.engine.backends.memory import available_memory
from headrace.engine.backends.quantized import Weight
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.errors import StartupError


class PlaceholderWeights:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, *, widen_all: bool) -> None:
        self._checkpoint, self._dtype = checkpoint, dtype
        # Experts are always stacked, which spares a second load to find that out.
        self._widened = {name for name in checkpoint.quantized if widen_all or ".experts." in name}
        self._shown: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        tensors = self._checkpoint.tensors
        sizes = self._checkpoint.loaded_bytes(self._dtype.itemsize, self._widened.__contains__)
        needed = sum(sizes.values())
        if self._widened and needed > (free := available_memory()):
            raise StartupError(
                f"not enough memory: this architecture widens its quantized weights, and needs"
                f" {needed >> 20} MiB where {max(free, 0) >> 20} MiB are free"
            )
        return {name: _Unread(partial(self._read, name)) for name in tensors}

    def settle(self, model: nn.Module) -> bool:
        """Whether every stand-in arrived. If not, a new `state_dict` widens those that did not."""
        arrived = {
            _identity(module.weight): module.weight
            for module in model.modules()
            if isinstance(module, nn.Linear | nn.Embedding)
        }
        shown, self._shown = self._shown, {}
        lost = {name for name, view in shown.items() if _identity(view) not in arrived}
        self._widened |= lost
        for name in shown.keys() - lost:
            weight: Any = arrived[_identity(shown[name])]
            weight.read_packed = partial(self._checkpoint.matrix, name, *weight.shape)
        return not lost

    @property
    def warnings(self) -> tuple[str, ...]:
        if not self._widened:
            return ()
        count = f"{len(self._widened)} of {len(self._checkpoint.quantized)}"
        return (f"this architecture widens {count} quantized weights, which takes more memory",)

    def _read(self, name: str) -> Tensor:
        if name not in self._checkpoint.quantized:
            return self._checkpoint[name]
        if name in self._widened:
            return self._checkpoint[name].to(self._dtype)
        *rows, inputs = self._checkpoint.tensors[name].shape
        self._shown[name] = torch.zeros(*rows, 1, dtype=self._dtype).expand(*rows, inputs)
        return self._shown[name]


def real_weight(parameter: Tensor) -> Weight:
    """What a parameter stands in for, or else itself."""
    read = getattr(parameter, "read_packed", None)
    return parameter.detach() if read is None else read()


class _Unread:
    """transformers slices each entry of a state dict when its turn comes."""

    def __init__(self, read: partial[Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


def _identity(view: Tensor) -> tuple[object, ...]:
    return view.data_ptr(), view.shape, view.stride()

"""The memory behind the slots of recurrent states."""

from collections.abc import Iterable

import torch

from headrace.engine.models.base import Model


def state_bytes(models: Iterable[Model | None]) -> int:
    """Of one slot. A draft model's states follow its target's, slot for slot."""
    shapes = [model.state_shape for model in models if model]
    return torch.float32.itemsize * sum(layers * size for layers, size in shapes)


class StateCache:
    def __init__(self, models: Iterable[Model | None], slots: int) -> None:
        self.tensors: list[torch.Tensor] = []  # [slots, layers, size] for each recurrent model
        for model in models:
            if model and state_bytes([model]):
                model.states = torch.empty(slots, *model.state_shape, device=model.backend.device)
                self.tensors.append(model.states)

    def copy(self, copies: Iterable[tuple[int, int]]) -> None:
        """From source to target, pair by pair in order."""
        for source, target in copies:
            for states in self.tensors:
                states[target] = states[source]

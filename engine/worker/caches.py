"""The memory behind the cache specs of a model and its drafter: blocks, and state slots."""

from collections.abc import Iterable

import torch

from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import RecurrentState, TokenSpec
from headrace.engine.models.base import LayerCache, Model
from headrace.engine.models.drafters.base import DeviceDrafter


def plan_caches(
    model: Model, drafter: DeviceDrafter | None = None, context: int | None = None
) -> CacheLayout:
    """One layout for both, in which the model's layers come first."""
    specs = token_specs(model) + (token_specs(drafter) if drafter else [])
    return model.backend.plan_cache(specs, context)


def token_specs(owner: Model | DeviceDrafter) -> list[TokenSpec]:
    return [spec for spec in owner.cache_specs if not isinstance(spec, RecurrentState)]


def state_bytes(model: Model, drafter: DeviceDrafter | None) -> int:
    """Of one slot, which holds the states of both."""
    specs = [*model.cache_specs, *(drafter.cache_specs if drafter else ())]
    floats = sum(spec.floats for spec in specs if isinstance(spec, RecurrentState))
    return floats * torch.float32.itemsize


class Caches:
    """Allocates the caches, and binds the model and then its drafter to their parts of them."""

    def __init__(
        self,
        model: Model,
        layout: CacheLayout,
        blocks: int,
        block_size: int,
        state_slots: int = 0,
        drafter: DeviceDrafter | None = None,
    ) -> None:
        self.paged = model.allocate_cache(layout, blocks, block_size)
        floats = state_bytes(model, drafter) // torch.float32.itemsize
        self.states = torch.empty(state_slots, floats, device=model.backend.device)
        layer = start = 0
        for owner in (model, drafter) if drafter else (model,):
            own: list[LayerCache] = []
            for spec in owner.cache_specs:
                if isinstance(spec, RecurrentState):
                    own.append(self.states[:, start : start + spec.floats])
                    start += spec.floats
                else:
                    own.append(self.paged.layer(layer))
                    layer += 1
            owner.bind(own)

    def copy_states(self, copies: Iterable[tuple[int, int]]) -> None:
        """From source slot to target slot, pair by pair in order."""
        for source, target in copies:
            self.states[target] = self.states[source]

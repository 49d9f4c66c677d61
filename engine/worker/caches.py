"""The memory behind the cache specs of a model and its draft model: blocks, and state slots."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import RecurrentState, TokenSpec
from headrace.engine.models.base import LayerCache, Model


def plan_caches(models: Sequence[Model], context: int | None = None) -> CacheLayout:
    """One layout for the served model, which comes first, and for any that drafts for it."""
    specs = token_specs(models[0])
    for draft in models[1:]:  # which may lag one token behind, and so looks one further back
        specs += [replace(s, window=s.window and s.window + 1) for s in token_specs(draft)]
    return models[0].backend.plan_cache(specs, context)


def token_specs(model: Model) -> list[TokenSpec]:
    return [spec for spec in model.cache_specs if not isinstance(spec, RecurrentState)]


def state_bytes(models: Iterable[Model]) -> int:
    """Of one slot, which holds the states of all of these."""
    specs = (spec for model in models for spec in model.cache_specs)
    floats = sum(spec.floats for spec in specs if isinstance(spec, RecurrentState))
    return floats * torch.float32.itemsize


class Caches:
    """Allocates the caches, and binds each model to its part of them."""

    def __init__(
        self,
        models: Sequence[Model],
        layout: CacheLayout,
        blocks: int,
        block_size: int,
        state_slots: int = 0,
    ) -> None:
        self.paged = models[0].allocate_cache(layout, blocks, block_size)
        floats = state_bytes(models) // torch.float32.itemsize
        self.states = torch.empty(state_slots, floats, device=models[0].backend.device)
        layer = start = 0
        for model in models:
            own: list[LayerCache] = []
            for spec in model.cache_specs:
                if isinstance(spec, RecurrentState):
                    own.append(self.states[:, start : start + spec.floats])
                    start += spec.floats
                else:
                    own.append(self.paged.layer(layer))
                    layer += 1
            model.bind(own)

    def copy_states(self, copies: Iterable[tuple[int, int]]) -> None:
        """From source slot to target slot, pair by pair in order."""
        for source, target in copies:
            self.states[target] = self.states[source]

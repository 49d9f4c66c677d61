"""Sorts a model's layers into cache groups, which all draw their blocks from one pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from headrace.engine.cache.specs import TokenSpec

_MOST_GROUPS = 12  # each has a block table for every sequence, which costs host time


class LayerPlace(NamedTuple):
    """Where one layer lies in the blocks of its group. Multiply by the block size for bytes."""

    spec: TokenSpec
    group: int
    start: int  # in bytes for each token
    stop: int


@dataclass(frozen=True)
class CacheLayout:
    """A group's layers have one window and share a block table. Their shapes may differ.

    A block has the same size whichever group takes it, so what a windowed group gives back is of
    use to any other.
    """

    windows: tuple[int, ...]  # of each group; 0: full attention, and such groups come first
    token_bytes: int  # of one token's slot in a block
    layers: tuple[LayerPlace, ...]  # in the order of their specs

    @classmethod
    def plan(
        cls,
        specs: Sequence[TokenSpec],
        token_bytes: Callable[[TokenSpec], int],
        context: int | None = None,
    ) -> "CacheLayout":
        """Wastes the fewest bytes on padding. A window as long as the `context` counts as none."""
        if not specs:
            return cls((0,), 0, ())
        sizes = [token_bytes(spec) for spec in specs]
        kinds: dict[int, list[int]] = {}  # the layers that have each window
        for layer, spec in enumerate(specs):
            window = spec.window if context is None or spec.window < context else 0
            kinds.setdefault(window, []).append(layer)

        def pack(capacity: int) -> CacheLayout:
            windows: list[int] = []
            places: dict[int, LayerPlace] = {}
            for window, layers in sorted(kinds.items()):
                stop = None
                for layer in layers:
                    if stop is None or stop + sizes[layer] > capacity:
                        windows.append(window)
                        stop = 0
                    start, stop = stop, stop + sizes[layer]
                    places[layer] = LayerPlace(specs[layer], len(windows) - 1, start, stop)
            return cls(tuple(windows), capacity, tuple(places[i] for i in range(len(specs))))

        sums = {n for layers in kinds.values() for n in accumulate(sizes[i] for i in layers)}
        layouts = (pack(capacity) for capacity in sorted(sums)[::-1] if capacity >= max(sizes))
        few = (each for each in layouts if len(each.windows) <= max(_MOST_GROUPS, len(kinds)))
        return min(few, key=lambda each: each.token_bytes * len(each.windows))

    def filled_bytes(self, group: int) -> int:
        """How much of a token's slot the group's layers take. The rest is never written."""
        return max((layer.stop for layer in self.layers if layer.group == group), default=0)

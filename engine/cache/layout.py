"""Sorts a model's layers into cache groups, which all draw their blocks from one pool."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

_MOST_GROUPS = 12  # each has a block table for every sequence, which costs host time


@dataclass(frozen=True)
class CacheLayout:
    """A group's layers are of one kind, and share a block table.

    A block holds `layers_per_group` layers whichever group takes it, so what a windowed group
    gives back is of use to any other. Cache layer i is layer `i % layers_per_group` of group
    `i // layers_per_group`.
    """

    windows: tuple[int, ...]  # of each group; 0: full attention, and such groups come first
    layers_per_group: int
    cache_layers: tuple[int, ...]  # of each of the model's layers

    @classmethod
    def plan(cls, windows: Sequence[int]) -> "CacheLayout":
        """From each layer's sliding window."""
        kinds: dict[int, list[int]] = defaultdict(list)
        for layer, window in enumerate(windows):
            kinds[window].append(layer)
        if not kinds:
            return cls((0,), 0, ())
        size = _group_size([len(layers) for layers in kinds.values()])
        groups: list[int] = []
        cache_layers = [0] * len(windows)
        for window, layers in sorted(kinds.items()):
            for index, layer in enumerate(layers, len(groups) * size):
                cache_layers[layer] = index
            groups += [window] * -(-len(layers) // size)
        return cls(tuple(groups), size, tuple(cache_layers))


def _group_size(counts: list[int]) -> int:
    """The size that leaves the fewest layers of padding, and of those the largest."""

    def groups(size: int) -> int:
        return sum(-(-count // size) for count in counts)

    most = max(_MOST_GROUPS, len(counts))
    sizes = [size for size in range(max(counts), 0, -1) if groups(size) <= most]
    return min(sizes, key=lambda size: size * groups(size))

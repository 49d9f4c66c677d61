"""The tiles that the fixed-order kernels start with on each card. None of them changes a bit."""

import math
from bisect import bisect_left
from typing import NamedTuple


class Tile(NamedTuple):
    """What one program of the matmul takes: m rows and n outputs, k inputs at a time."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    swap: bool = False  # the weights are the left operand, so that few rows still get wgmma
    tma: bool = False

    def __str__(self) -> str:
        features = " swapped" * self.swap + " TMA" * self.tma
        return f"{self.m}x{self.n}x{self.k}, {self.warps} warps, {self.stages} stages{features}"


class AttentionTile(NamedTuple):
    rows: int  # of a program: tokens times the query heads of one KV head
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows} rows, {self.warps} warps, {self.stages} stages"


class AttentionTiles(NamedTuple):
    few: AttentionTile | None  # for a few decodes; None: no decode shares out its keys
    many: AttentionTile  # for more decodes
    chunk: AttentionTile


Ladder = tuple[Tile, ...]  # a tile for each of `ROWS`
ROWS = (16, 32, 64, 128, 256, 512, 2048, 8192)  # the most rows of each rung; the last has no limit
PLAIN_ATTENTION = AttentionTiles(None, AttentionTile(16, 8, 2), AttentionTile(16, 8, 2))
RELATIVE_CHUNK = AttentionTile(32, 8, 2)  # a bias for each row and key fills the registers

# The fastest on an H100 for weights of (outputs, inputs), as places in the list above each.
_H100_HALF_TILES = (
    Tile(16, 64, 128, 4, 5, swap=True),
    Tile(16, 64, 256, 4, 5, swap=True, tma=True),
    Tile(32, 64, 128, 4, 5, swap=True),
    Tile(32, 64, 256, 4, 4, swap=True, tma=True),
    Tile(64, 64, 128, 4, 3),
    Tile(64, 64, 128, 4, 6, tma=True),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 128, 128, 4, 4, tma=True),
    Tile(128, 128, 64, 4, 3, tma=True),
    Tile(128, 128, 64, 4, 6, tma=True),
    Tile(256, 128, 64, 8, 4, tma=True),
)
_H100_HALF = {
    (6144, 4096): (0, 2, 5, 7, 9, 10, 10, 10),
    (4096, 4096): (1, 1, 3, 5, 7, 9, 10, 10),
    (28672, 4096): (1, 4, 4, 8, 10, 10, 10, 10),
    (4096, 14336): (1, 1, 3, 5, 7, 9, 10, 10),
    (3072, 2048): (1, 1, 3, 5, 7, 9, 9, 10),
    (2048, 2048): (1, 1, 1, 3, 5, 7, 8, 10),
    (16384, 2048): (0, 7, 7, 6, 8, 10, 10, 10),
    (2048, 8192): (1, 1, 1, 3, 5, 7, 10, 10),
}
# Measured at 1, 32, 256 and 2048 rows; the other rungs repeat a neighbour.
_H100_FP8_TILES = (
    Tile(16, 64, 256, 4, 4, swap=True),
    Tile(16, 64, 512, 4, 5, swap=True, tma=True),
    Tile(32, 64, 256, 4, 5, swap=True),
    Tile(64, 128, 256, 4, 4, tma=True),
    Tile(128, 256, 128, 8, 4, tma=True),
)
_H100_FP8 = {
    (6144, 4096): (0, 2, 3, 3, 3, 4, 4, 4),
    (4096, 4096): (1, 1, 3, 3, 3, 4, 4, 4),
    (28672, 4096): (0, 3, 3, 3, 4, 4, 4, 4),
    (4096, 14336): (1, 1, 3, 3, 3, 4, 4, 4),
}

# Not measured: chosen to fit the 99 KiB of shared memory on sm_86 and sm_89.
_SAFE_TILES = (
    Tile(16, 64, 128, 4, 4),
    Tile(32, 64, 64, 4, 4),
    Tile(64, 64, 64, 4, 4),
    Tile(128, 128, 64, 8, 3),
)
_SAFE = (0, 1, 2, 2, 2, 3, 3, 3)
_WIDE_INSTRUCTIONS = ("sm_90", "sm_10", "sm_11")  # wgmma and tcgen05; other cards have only mma
_MORE_CANDIDATES = (
    Tile(16, 32, 256, 4, 4),
    Tile(16, 64, 256, 4, 3),
    Tile(32, 32, 256, 4, 3),
    Tile(64, 32, 128, 4, 4),
    Tile(64, 128, 64, 4, 4),
    Tile(128, 64, 64, 4, 4),
    Tile(128, 128, 32, 4, 4),
    Tile(128, 256, 64, 8, 3),
    Tile(256, 128, 64, 8, 3),
)


def rung(rows: int) -> int:
    return min(bisect_left(ROWS, rows), len(ROWS) - 1)


def plain_tile(itemsize: int) -> Tile:
    """What every other tile must agree with, and what serves alone if one does not."""
    return Tile(64, 64, 128 // itemsize, 4, 3)


def for_scaled_blocks(tile: Tile) -> Tile:
    """For FP8 with a scale for each 128 inputs. It takes one block at a time, in a second sum."""
    m, n = min(tile.m, 128), min(tile.n, 128 if tile.tma else 64)  # without TMA, more would spill
    warps, stages = max(tile.warps, m * n // 2048), max(tile.stages, tile.k // 64)
    return tile._replace(m=m, n=n, k=128, warps=warps, stages=stages)


def shipped_ladder(instruction_set: str, outputs: int, inputs: int, itemsize: int) -> Ladder:
    if itemsize == 4:  # no tensor cores, and so little to gain
        return (plain_tile(itemsize),) * len(ROWS)
    if instruction_set != "sm_90":
        ladder = (_deepened(_SAFE_TILES[place], itemsize) for place in _SAFE)
        # There, fewer than 64 rows on the left would take an older instruction.
        swaps = instruction_set.startswith(_WIDE_INSTRUCTIONS)
        return tuple(tile._replace(swap=swaps and tile.m < 64) for tile in ladder)
    tiles, shapes = (
        (_H100_FP8_TILES, _H100_FP8) if itemsize == 1 else (_H100_HALF_TILES, _H100_HALF)
    )
    # The outputs count most, since they decide how many programs there are.
    nearest = min(
        shapes, key=lambda s: 4 * abs(math.log(s[0] / outputs)) + abs(math.log(s[1] / inputs))
    )
    return tuple(tiles[place] for place in shapes[nearest])


def candidate_tiles(instruction_set: str, itemsize: int) -> list[Tile]:
    """What the tuner tries. Some need more shared memory than a card has."""
    tiles = [_deepened(tile, itemsize) for tile in _SAFE_TILES + _MORE_CANDIDATES]
    if instruction_set == "sm_90" and itemsize < 4:
        tiles += _H100_FP8_TILES if itemsize == 1 else _H100_HALF_TILES
    return list(dict.fromkeys(tiles))


def plain_packed(itemsize: int) -> Tile:
    """For quantized weights, by the size of an activation. They are always the left operand."""
    return Tile(64, 64, 128 // itemsize, 4, 3, swap=True)


def shipped_packed(itemsize: int, *, has_grid: bool) -> Ladder:
    """Not measured. Only three, since each is compiled for each layout."""
    plain = plain_packed(itemsize)
    if itemsize == 4:
        return (plain,) * len(ROWS)
    depth = 64 if has_grid else 128  # what is looked up in a grid waits in shared memory
    few, many = Tile(16, 64, depth, 4, 4, swap=True), Tile(128, 128, 64, 8, 3, swap=True)
    return tuple(few if rows <= 32 else plain if rows <= 256 else many for rows in ROWS)


def candidate_packed() -> list[Tile]:
    """Also for experts."""
    shapes = (
        (16, 64, 64, 4, 4),
        (16, 64, 128, 4, 4),
        (16, 128, 128, 4, 3),
        (32, 64, 128, 4, 4),
        (64, 128, 64, 4, 3),
        (128, 64, 64, 4, 3),
        (128, 128, 64, 8, 3),
        (256, 128, 64, 8, 3),
    )
    return [Tile(*shape, swap=True) for shape in shapes]


def shipped_experts(itemsize: int) -> Ladder:
    """By the rows that an expert gets on average. Not measured."""
    few, many = (Tile(rows, 64, 128 // itemsize, 4, 3, swap=True) for rows in (16, 64))
    return (few, *(many,) * (len(ROWS) - 1))


def shipped_attention(instruction_set: str, head_bytes: int) -> AttentionTiles:
    if head_bytes > 256:
        decode = AttentionTile(16, 4 if head_bytes <= 512 else 8, 2)
        return AttentionTiles(decode, decode, AttentionTile(32 if head_bytes <= 512 else 16, 8, 2))
    few = AttentionTile(16, 4, 5 if instruction_set == "sm_90" else 3)
    chunk = AttentionTile(128, 8, 2)
    if instruction_set.startswith(_WIDE_INSTRUCTIONS):
        chunk = AttentionTile(64, 4 if instruction_set == "sm_90" else 8, 2)
    return AttentionTiles(few, AttentionTile(16, 4, 3), chunk)


def shipped_latent_attention(heads: int, itemsize: int) -> AttentionTiles:
    """Not measured. All heads read the same latents, so a program takes as many as it can hold."""
    narrow = AttentionTile(16, 8, 2)
    wide = AttentionTile(32, 8, 2) if itemsize == 2 else narrow
    return AttentionTiles(narrow, wide if heads > narrow.rows else narrow, wide)


def candidate_attention(chunk: bool) -> list[AttentionTile]:
    shapes = ((32, 4), (64, 4), (64, 8), (128, 8)) if chunk else ((16, 2), (16, 4))
    return [AttentionTile(*shape, stages) for shape in shapes for stages in (2, 3, 5)]


def _deepened(tile: Tile, itemsize: int) -> Tile:
    """A tile for 16 bits, at the same number of bytes."""
    return tile._replace(k=2 * tile.k // itemsize)

"""Shares the longest contexts of a step's decodes out among several programs, by their work."""

import numpy as np

from headrace.engine.backends.batch import Ints

SEGMENT = 512  # keys; the least that a program can take, and a part of the answer
# The next longest has at most a 33rd of the keys, and each KV head is a program of its own.
MOST_SPLIT = 32
_MOST_EXTRA = 128  # in a graph, a program costs its launch even when it has no work
_EXTRA_EACH = 31


def count_programs(decodes: int) -> int:
    """Returns the most that `share_out` gives so many decodes."""
    return decodes + min(_EXTRA_EACH * decodes, _MOST_EXTRA)


def share_out(keys: Ints) -> Ints:
    """From how many keys each decode sees, the most first, to the programs [P, 3].

    A program has a decode, its own number among that decode's programs, and their count. It takes
    every so many of the decode's segments. Program i is the first of decode i.
    """
    decodes, segments = len(keys), -(-keys // SEGMENT)
    counts = np.ones(decodes, np.int32)
    if decodes and segments[0] > 1:
        longest, extra = segments[:MOST_SPLIT], count_programs(decodes) - decodes
        fitting = -(-int((longest - 1).sum()) // extra)
        each = max(fitting, int(segments.sum()) // max(decodes, _MOST_EXTRA))  # an even share
        counts[:MOST_SPLIT] = -(-longest // each)
    more = counts[:MOST_SPLIT] - 1
    owners = np.repeat(np.arange(len(more)), more)
    numbers = 1 + np.arange(len(owners)) - (more.cumsum() - more)[owners]
    owners = np.concatenate([np.arange(decodes), owners])
    numbers = np.concatenate([np.zeros(decodes, np.int32), numbers])
    return np.stack([owners, numbers, counts[owners]], axis=1, dtype=np.int32)

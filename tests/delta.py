"""Checks of a backend's gated delta rule, which hold on any device."""

from functools import partial

import numpy as np
import torch

from headrace.engine.backends.batch import simple_batch
from headrace.engine.backends.delta_check import random_delta

SLOTS = 9
# Each sequence's slot, first position and tokens, and then the saves by the batch's token.
STEPS = [
    ([(3, 0, 9), (0, 0, 1), (5, 0, 2)], {0: 1, 4: 2, 11: 4}),
    ([(0, 1, 1), (3, 9, 1), (2, 5, 4), (1, 1, 2), (4, 2, 1)], {1: 6, 2: 7}),
    ([(6, 10, 1), (7, 6, 1), (5, 0, 1), (0, 2, 1), (1, 3, 1)], {}),
]


def state_batch(sequences, saves=()):
    batch = simple_batch([([0] * count, first, [0]) for _, first, count in sequences], 1 << 10)
    batch.states = np.array([slot for slot, _, _ in sequences], np.int32)
    batch.saves = np.full(len(batch.token_ids), -1, np.int32)
    batch.saves[list(saves)] = [saves[token] for token in saves]
    return batch


def run_steps(ops, sizes, *, compiled=False):
    """Sequences that start, go on, and resume from saved states, in the second of two layers."""
    delta, generator = random_delta(ops.device, *sizes), torch.Generator().manual_seed(2)
    states = torch.full((SLOTS, 2, delta.state_size), torch.nan, device=ops.device)
    second = states[:, 1]

    def layer(ops, x, batch):
        return ops.gated_delta(x, delta, second, batch)

    results, stack = [], ops.compile(layer) if compiled else partial(layer, ops)
    for sequences, saves in STEPS:
        batch = state_batch(sequences, saves)
        x = torch.randn(len(batch.token_ids), delta.inputs, generator=generator).to(ops.device)
        results.append(stack(x, ops.stage(batch)).to("cpu", torch.float32, copy=True))
    assert states[:, 0].isnan().all() and states[SLOTS - 1].isnan().all()
    assert not states[: SLOTS - 1, 1].isnan().any()
    return torch.cat(results)

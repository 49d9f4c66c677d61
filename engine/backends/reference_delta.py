"""The gated delta rule in plain torch, a sequence and a token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.base import CONVOLUTION_TAPS, GatedDelta
from headrace.engine.backends.batch import Batch


def gated_delta(projected: Tensor, delta: GatedDelta, states: Tensor, batch: Batch) -> Tensor:
    """`states` is one layer's, [slots, state_size]."""
    assert batch.states is not None and batch.saves is not None
    results = []
    for slot, first, end in zip(batch.states, batch.starts, batch.starts[1:], strict=False):
        state = states[slot] if batch.positions[first] else states[slot].zero_()
        for token in range(first, end):
            results.append(_advance(state, projected[token].float(), delta))
            if (save := batch.saves[token]) >= 0:
                states[save] = state
    return torch.stack(results)


def _advance(state: Tensor, token: Tensor, delta: GatedDelta) -> Tensor:
    heads, group = delta.value_heads, delta.value_heads // delta.key_heads
    matrices = state[: delta.matrix_size].view(heads, delta.key_dim, delta.value_dim)
    history = state[delta.matrix_size :][: (CONVOLUTION_TAPS - 1) * delta.channels]
    x, gate, strength, step = token.split([delta.channels, delta.outputs, heads, heads])

    window = torch.cat([history, x])
    history.copy_(window[delta.channels :])
    mixed = F.silu((window.view(CONVOLUTION_TAPS, -1) * delta.convolution).sum(dim=0))
    addresses = mixed[: -delta.outputs].view(2, delta.key_heads, delta.key_dim, 1)
    addresses = addresses * (addresses.square().sum(dim=2, keepdim=True) + 1e-6).rsqrt()
    query, key = addresses.repeat_interleave(group, dim=1)  # each [heads, key_dim, 1]
    value = mixed[-delta.outputs :].view(heads, 1, delta.value_dim)

    matrices *= torch.exp(-delta.decay_rate * F.softplus(step + delta.step_bias))[:, None, None]
    matrices += key * (value - key.mT @ matrices) * strength.sigmoid()[:, None, None]
    read = query.mT @ matrices * delta.key_dim**-0.5
    normed = F.rms_norm(read, read.shape[-1:], delta.norm.weight, delta.norm.eps)
    return normed.flatten() * F.silu(gate)

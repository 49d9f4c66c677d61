"""The recurrent operations in plain torch, a sequence and a token at a time."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.batch import Batch
from headrace.engine.backends.layers import CONVOLUTION_TAPS, Convolution, GatedDelta, SelectiveScan


def recur(
    step: Callable[[Tensor, Tensor], Tensor], x: Tensor, states: Tensor, batch: Batch
) -> Tensor:
    """`step` takes one state through one token's row of `x` in place, and returns its result."""
    assert batch.states is not None and batch.saves is not None
    results = []
    for slot, first, end in zip(batch.states, batch.starts, batch.starts[1:], strict=False):
        state = states[slot] if batch.positions[first] else states[slot].zero_()
        for token in range(first, end):
            results.append(step(state, x[token].float()))
            if (save := batch.saves[token]) >= 0:
                states[save] = state
    return torch.stack(results)


def convolution_step(convolution: Convolution, state: Tensor, token: Tensor) -> Tensor:
    window = torch.cat([state, token])
    state.copy_(window[len(token) :])
    mixed = (window.view(convolution.weight.shape) * convolution.weight).sum(dim=0)
    if convolution.bias is not None:
        mixed += convolution.bias
    return F.silu(mixed) if convolution.silu else mixed


def dynamic_convolution_step(convolution: Convolution, state: Tensor, token: Tensor) -> Tensor:
    """`token` has its own taps behind its channels."""
    taps, channels = convolution.weight.shape
    own = token[channels:].view(-1, taps).flip(1).T  # [taps, heads]
    weight = convolution.weight + own.repeat_interleave(channels // own.shape[1], dim=1)
    return convolution_step(replace(convolution, weight=weight), state, token[:channels])


def scan_step(scan: SelectiveScan, state: Tensor, token: Tensor) -> Tensor:
    """`token` has the raw steps behind its other inputs."""
    x = token[: scan.outputs].view(scan.heads, scan.head_dim, 1)
    shared = token[scan.outputs : scan.inputs].view(2, scan.groups, 1, scan.state_dim)
    b, c = shared.repeat_interleave(scan.heads // scan.groups, dim=1)  # each [heads, 1, state_dim]
    dt = F.softplus(token[scan.inputs :] + scan.step_bias).clamp(*scan.step_limits)

    matrices = state.view(scan.heads, scan.head_dim, scan.state_dim)
    matrices *= torch.exp(-scan.decay_rate * dt)[:, None, None]
    matrices += dt[:, None, None] * x * b
    return torch.flatten(matrices @ c.mT + scan.skip[:, None, None] * x)


def delta_step(delta: GatedDelta, state: Tensor, token: Tensor) -> Tensor:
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
    return normed.flatten() * (F.silu(gate) if delta.gate == "silu" else gate.sigmoid())

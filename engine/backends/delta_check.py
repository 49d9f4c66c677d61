"""A random gated delta layer, for a backend's check at start-up."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.batch import simple_batch
from headrace.engine.backends.layers import CONVOLUTION_TAPS, GatedDelta, Norm


def random_delta(
    device: torch.device, key_heads: int, heads: int, key_dim: int, value_dim: int
) -> GatedDelta:
    generator = torch.Generator().manual_seed(0)
    channels = 2 * key_heads * key_dim + heads * value_dim
    convolution, rate, bias, weight = (
        torch.randn(shape, generator=generator).to(device)
        for shape in ((CONVOLUTION_TAPS, channels), (heads,), (heads,), (value_dim,))
    )
    sizes = (key_heads, heads, key_dim, value_dim)
    return GatedDelta(*sizes, convolution / 2, rate.exp() / 8, bias, Norm(1 + weight / 4, 1e-6))


def run_delta_layer(
    ops: Backend, key_heads: int, heads: int, key_dim: int, value_dim: int, chunks: Sequence[int]
) -> Tensor:
    """One sequence's results, on the host. Each chunk resumes from the copy that the last saved."""
    delta = random_delta(ops.device, key_heads, heads, key_dim, value_dim)
    inputs = torch.randn(sum(chunks), delta.inputs, generator=torch.Generator().manual_seed(1))
    inputs = inputs.to(ops.device, ops.activation_dtype)
    states = torch.full((len(chunks) + 1, delta.state_size), torch.nan, device=ops.device)
    results, first = [], 0
    for slot, count in enumerate(chunks):
        host = simple_batch([([0] * count, first, [0])], block_size=len(inputs))
        host.states = np.array([slot], np.int32)
        host.saves = np.array([-1] * (count - 1) + [slot + 1], np.int32)
        chunk = inputs[first : first + count].clone()  # aligned, as a projection's result is
        results.append(ops.gated_delta(chunk, delta, states, ops.stage(host)))
        first += count
    return torch.cat(results).float().cpu()

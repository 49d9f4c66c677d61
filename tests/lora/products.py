"""Linears with random adapters in their slots, for any backend."""

import numpy as np
import torch

from headrace.engine.backends.layers import Norm
from headrace.engine.backends.lora import LowRank

# Each slot's rank in each of three parts. None is a whole vector, and 0 leaves the part alone.
RANKS = [(8, 8, 8), (19, 0, 3), (0, 0, 0), (1, 33, 16)]


class AdaptedLinears:
    """A fused linear, a gated one and a projection, with parts that end inside a vector."""

    def __init__(self, ops, inputs=71, widths=(52, 21, 30), activation="silu", weight=None):
        generator = torch.Generator().manual_seed(0)

        def random(rows, columns):
            return (torch.randn(rows, columns, generator=generator) / columns**0.5).bfloat16()

        def adapted(linear, widths, gated=False):
            linear.lora = self.bank.add(inputs, widths, gated=gated)
            for slot, ranks in [*enumerate(RANKS[::-1]), *enumerate(RANKS)]:  # each is replaced
                parts = [
                    LowRank(random(r, inputs), random(n, r).float(), 0.5 + i) if r else None
                    for i, (n, r) in enumerate(zip(widths, ranks, strict=False))
                ]
                linear.lora.load(slot, parts)
            return linear

        weight = weight or random
        self.ops, self.bank, inner = ops, ops.lora_bank(len(RANKS), 33, 512), widths[0]
        self.fused = adapted(
            ops.pack(weight(sum(widths), inputs), random(1, sum(widths))[0]), widths
        )
        gate, up, bias = weight(inner, inputs), weight(inner, inputs), random(1, 2 * inner)[0]
        self.gated = adapted(ops.pack_gated(gate, up, activation, bias), [inner, inner], True)
        self.down = adapted(ops.pack(weight(inner, inputs)), [inner])

    def __call__(self, x, slots):
        """Every result side by side, in float32 on the host."""
        ops, x = self.ops, x.to(self.ops.device)
        self.bank.select(None if slots is None else np.array(slots, np.int32))
        results = [ops.linear(x, self.fused), ops.gated_linear(x, self.gated)]
        norm = Norm(torch.ones(self.down.outputs, device=ops.device), 1e-5)
        residual = torch.ones(len(x), self.down.outputs, device=ops.device)
        branch = ops.linear(x, self.down)
        results += [ops.add(residual, branch), ops.add(residual, ops.norm(branch, norm))]
        self.bank.select(None)
        return torch.cat([result.float() for result in results], dim=1).cpu()


def mixed_rows(count, inputs=71):
    """Inputs that every type holds exactly, and their slots."""
    generator = torch.Generator().manual_seed(1)
    slots = torch.randint(-1, len(RANKS), [count], generator=generator).tolist()
    return torch.randn(count, inputs, generator=generator).bfloat16().float(), slots


def assert_rows_are_independent(linears, x, slots):
    """Beside rows of NaN too. A row with no slot is as it is with no adapters at all."""
    x = x.clone()
    x[2::7] = torch.nan
    together = linears(x, slots)
    for slot in set(slots):
        row = next(row for row in reversed(range(len(x))) if slots[row] == slot and row % 7 != 2)
        alone = linears(x[row : row + 1], None if slot < 0 else [slot])
        assert torch.equal(alone[0], together[row])

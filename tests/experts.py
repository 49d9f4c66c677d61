"""Random mixtures of experts, for every backend's tests."""

import torch

from headrace.engine.backends import mxfp4
from headrace.engine.backends.layers import Expert, Router


def random_experts(hidden, inner, count=5, chosen=3, *, packed=False, renormalize=True, gated=True):
    """Those in MXFP4 have biases too, and are large enough to be clamped, like gpt-oss's."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    def weight(outputs, inputs):
        if not packed:
            return random(outputs, inputs) / inputs**0.5
        shape, kind = (outputs, inputs // 32), {"dtype": torch.uint8, "generator": generator}
        codes = torch.randint(256, (*shape, 16), **kind)
        return mxfp4.join(codes, torch.randint(122, 126, shape, **kind))

    def expert():
        biases = (random((1 + gated) * inner), random(hidden)) if packed else ()
        gate = weight(inner, hidden) if gated else None
        return Expert(gate, weight(inner, hidden), weight(hidden, inner), *biases)

    bias = random(count) if packed else None
    router = Router(random(count, hidden) / hidden**0.5, bias, chosen, renormalize)
    return router, [expert() for _ in range(count)]


def mixed(ops, router, experts, x):
    """The weighted sum of each token's experts, on the host. `router` and `experts` are packed."""
    x = x.to(ops.device)
    return ops.mix_experts(x, ops.route(x, router), experts).float().cpu()

"""A router's choice of experts, in plain torch."""

import torch
from torch import Tensor

from headrace.engine.backends.layers import Router


def route(logits: Tensor, router: Router) -> Tensor:
    """From [T, E] to what `Operations.route` returns."""
    if router.scoring == "softmax":
        chosen = _best(logits, router.chosen)
        over = logits.gather(1, chosen) if router.renormalize else logits
        weights = (logits.gather(1, chosen) - over.logsumexp(dim=1, keepdim=True)).exp()
    else:
        scores = logits.sigmoid()
        chosen = _best(_merits(scores, router), router.chosen)
        weights = scores.gather(1, chosen)
        if router.renormalize:
            weights /= weights.sum(dim=1, keepdim=True) + router.eps
    if router.scales is not None:
        weights *= router.scales.to(weights)[chosen]
    return torch.cat([chosen.float(), weights], dim=1)


def _merits(scores: Tensor, router: Router) -> Tensor:
    """What the choice goes by: -inf outside the chosen groups."""
    merits = scores if router.choice_bias is None else scores + router.choice_bias.to(scores)
    if router.chosen_groups == router.groups:
        return merits
    grouped = merits.view(len(merits), router.groups, -1)
    best = _best(grouped.topk(2).values.sum(dim=2), router.chosen_groups)
    hidden = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
    return grouped.masked_fill(hidden[..., None], -torch.inf).flatten(1)


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(dim=1, descending=True, stable=True).indices[:, :count]

# mypy: disable-error-code="untyped-decorator"
"""Chooses each token's experts, and lists each expert's tokens, with nothing read back to the host.

A pair is one token and one of its choices, numbered token * chosen + rank. Each expert lists its
pairs in whatever order they arrive.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.layers import Router

_LEAST = tl.constexpr(-1e38)  # stands for NaN, and the sum of two is still finite
_PAIRS = 128  # that one program lists


class Listing(NamedTuple):
    counts: Tensor  # int32 [E]
    pairs: Tensor  # int32 [E, T], of which each expert's first `counts` are set

    @classmethod
    def empty(cls, experts: int, tokens: int, device: torch.device) -> "Listing":
        counts = torch.zeros(experts, dtype=torch.int32, device=device)
        return cls(counts, counts.new_empty(experts, tokens))


def route(logits: Tensor, router: Router, listing: Listing | None = None) -> Tensor:
    """Float32 [T, E] to what `Operations.route` returns. An empty `listing` is filled as well."""
    (tokens, experts), sigmoid = logits.shape, router.scoring == "sigmoid"
    routes = logits.new_empty(tokens, 2 * router.chosen)
    launch(
        _route_kernel,
        (tokens,),
        logits.contiguous(),
        routes,
        router.choice_bias,
        router.scales,
        float(router.eps),
        *(listing or (None, None)),
        tokens,
        EXPERTS=experts,
        PADDED=triton.next_power_of_2(experts),
        CHOSEN=router.chosen,
        RENORMALIZE=router.renormalize,
        SIGMOID=sigmoid,
        GROUPS=router.groups,
        CHOSEN_GROUPS=router.chosen_groups,
        num_warps=1,
    )
    return routes


def list_pairs(routes: Tensor, experts: int) -> Listing:
    tokens, chosen = len(routes), routes.shape[1] // 2
    listing = Listing.empty(experts, tokens, routes.device)
    grid = (triton.cdiv(tokens * chosen, _PAIRS),)
    launch(_list_kernel, grid, routes.contiguous(), *listing, tokens, CHOSEN=chosen, PAIRS=_PAIRS)
    return listing


@triton.jit(do_not_specialize=["tokens"])
def _route_kernel(
    logits: tl.tensor,
    routes: tl.tensor,
    choice_bias: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    counts: tl.tensor,
    listed: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
) -> None:
    token, each = tl.program_id(0), tl.arange(0, PADDED)
    real = each < EXPERTS
    merits = tl.load(logits + token.to(tl.int64) * EXPERTS + each, mask=real, other=-float("inf"))
    if SIGMOID:
        weights = tl.sigmoid(merits)
        merits = weights
        if choice_bias is not None:
            merits += tl.load(choice_bias + each, mask=real, other=0.0)
    else:
        weights = tl.exp(merits - tl.max(merits, 0))
    # Padding tokens may hold NaN, and must still choose distinct experts that exist.
    merits = tl.where(merits > _LEAST, merits, _LEAST)
    if CHOSEN_GROUPS < GROUPS:
        kept = _in_best_groups(merits, EXPERTS // GROUPS, GROUPS, CHOSEN_GROUPS)
        merits = tl.where(kept, merits, 2 * _LEAST)
    merits = tl.where(real, merits, -float("inf"))
    ranks = tl.full([PADDED], CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        best = each == tl.argmax(merits, 0, tie_break_left=True)
        ranks = tl.where(best, rank, ranks)
        merits = tl.where(best, -float("inf"), merits)

    taken = ranks < CHOSEN
    if RENORMALIZE:
        weights = tl.where(taken, weights, 0.0)
    if not SIGMOID:
        weights /= tl.sum(weights, 0)
    elif RENORMALIZE:
        weights /= tl.sum(weights, 0) + eps
    if scales is not None:
        weights *= tl.load(scales + each, mask=real, other=0.0)
    own = routes + token * (2 * CHOSEN) + ranks
    tl.store(own, each.to(tl.float32), mask=taken)
    tl.store(own + CHOSEN, weights, mask=taken)
    if counts is not None:
        _append(counts, listed, tokens, each, token * CHOSEN + ranks, taken)


@triton.jit
def _in_best_groups(
    merits: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr
) -> tl.tensor:
    """For each expert, whether its group is among those with the highest sums of their best two."""
    each = tl.arange(0, merits.shape[0])
    groups, sums = each // SIZE, tl.full(merits.shape, -float("inf"), tl.float32)
    for group in range(GROUPS):
        own = tl.where(groups == group, merits, -float("inf"))
        others = tl.where(each == tl.argmax(own, 0), -float("inf"), own)
        sums = tl.where(groups == group, tl.max(own, 0) + tl.max(others, 0), sums)
    kept = each < 0
    for _ in range(CHOSEN_GROUPS):
        best = tl.argmax(tl.where(kept, -float("inf"), sums), 0, tie_break_left=True)
        kept |= groups == best // SIZE
    return kept


@triton.jit(do_not_specialize=["tokens"])
def _list_kernel(
    routes: tl.tensor,
    counts: tl.tensor,
    listed: tl.tensor,
    tokens: tl.tensor,
    CHOSEN: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    real = pairs < tokens * CHOSEN
    experts = tl.load(routes + pairs // CHOSEN * CHOSEN + pairs, mask=real, other=0.0)
    _append(counts, listed, tokens, experts.to(tl.int32), pairs, real)


@triton.jit
def _append(
    counts: tl.tensor,
    listed: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    pairs: tl.tensor,
    mask: tl.tensor,
) -> None:
    places = tl.atomic_add(counts + experts, 1, mask=mask, sem="relaxed")
    tl.store(listed + experts * tokens + places, pairs, mask=mask)

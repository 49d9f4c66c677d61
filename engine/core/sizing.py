"""Settles the limits that the options leave open, from the model and the device's memory."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from headrace.engine.backends.base import Backend
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.manager import layer_policies
from headrace.engine.cache.policies import UNLIMITED
from headrace.engine.core.trial_steps import run_largest_step
from headrace.engine.errors import StartupError
from headrace.engine.info import Limits, ModelInfo
from headrace.engine.models.base import Model
from headrace.engine.models.drafters.base import DeviceDrafter, Drafter
from headrace.engine.models.placement import USUAL_CONTEXT
from headrace.engine.options import EngineOptions
from headrace.engine.worker.caches import plan_caches, state_bytes
from headrace.engine.worker.hidden_states import kept_width

_MOST_BLOCKS = 1 << 18  # a tiny model would otherwise get more than are worth keeping track of
_MOST_SAVED_STATES = 1 << 14
_FEWEST_STATES = 8  # that a budget has room for: of a few sequences, and their prefixes
_DRAFTING_SEQUENCES = 4  # of a full batch; in an emptier one, drafts take the unused states too


@dataclass(frozen=True)
class CacheNeeds:
    """Holds all that sizing must know of a model and its drafter, which needs no weights."""

    info: ModelInfo
    layout: CacheLayout
    hidden_bytes: int  # of the states that are kept for each token
    state_bytes: int  # of a sequence's recurrent state
    usual_limits: tuple[int, int]  # as in `Backend`
    usual_sequences: int | None = None  # as in `Model`
    drafts: int = 0

    def bytes_for(self, options: EngineOptions, length: int) -> int:
        """Returns the least memory with which `size_limits` allows a context of this length."""
        if not self.info.generates:
            return 0
        limits = _first_limits(options, self)
        blocks = _blocks_for(self.layout, limits, length)
        if options.kv_cache_tokens:
            blocks = _stated_blocks(options.kv_cache_tokens, self.layout, limits)
        states = max(_FEWEST_STATES, 4 * self.drafts) + 2 * (options.max_num_seqs or 0)
        saved = int(2 * (options.state_cache_gib or 0) * 2**30) if self.state_bytes else 0
        paged = blocks * self.block_bytes(limits)
        # States may always take a quarter.
        return paged + (
            max(states * self.state_bytes + saved, paged // 3) if self.state_bytes else 0
        )

    def block_bytes(self, limits: Limits) -> int:
        return (self.layout.token_bytes + self.hidden_bytes) * limits.block_size


def check_block_size(options: EngineOptions, backend: Backend) -> None:
    if options.block_size % backend.block_multiple:
        raise StartupError(f"block_size must be a multiple of {backend.block_multiple} here")


def size_caches(
    options: EngineOptions, model: Model, drafter: Drafter | None
) -> tuple[CacheLayout, Limits]:
    on_device, most = drafter if isinstance(drafter, DeviceDrafter) else None, 0
    if drafter:
        most = min(options.num_speculative_tokens, drafter.most_drafts or UNLIMITED)
    backend = model.backend
    layout = plan_caches(model, on_device, options.max_model_len or model.info.context_length)
    needs = CacheNeeds(
        model.info,
        layout,
        kept_width(model, on_device) * backend.activation_dtype.itemsize,
        state_bytes(model, on_device),
        backend.usual_limits,
        model.usual_sequences,
        most,
    )

    def budget(limits: Limits) -> tuple[int, int]:
        return backend.cache_budget(lambda: run_largest_step(model, on_device, layout, limits))

    return layout, size_limits(options, needs, budget)


def size_limits(
    options: EngineOptions, needs: CacheNeeds, budget: Callable[[Limits], tuple[int, int]]
) -> Limits:
    """`budget` returns the bytes that the cache should take by default, and the most."""
    limits, layout = _first_limits(options, needs), needs.layout
    context = limits.max_model_len
    groups = limits.cache_groups
    block_bytes = needs.block_bytes(limits)
    if not needs.info.generates:  # its blocks only count tokens; no memory stands behind them
        return replace(limits, max_num_batched_tokens=max(limits.max_num_batched_tokens, context))

    blocks_for = partial(_blocks_for, layout, limits)
    usual, most = budget(limits)
    if options.kv_cache_memory_bytes:
        usual = most = min(options.kv_cache_memory_bytes, most)
    if size := needs.state_bytes:
        wanted = blocks_for(options.max_model_len or min(context, USUAL_CONTEXT)) * block_bytes
        spare = min(usual, max(most - wanted, usual // 4))  # states must not crowd the context out
        limits = _with_states(options, replace(limits, state_bytes=size), spare, most)
        taken = limits.state_slots * size
        usual, most = min(max(usual - taken, usual // 8), most - taken), most - taken
    if options.kv_cache_tokens:
        blocks = _stated_blocks(options.kv_cache_tokens, layout, limits)
    else:
        blocks = min(usual // block_bytes, groups * _MOST_BLOCKS)
        if blocks < blocks_for(context) <= most // block_bytes:
            blocks = blocks_for(context)
    if blocks < blocks_for(1) or blocks * block_bytes > most:
        needed = max(blocks, blocks_for(1)) * block_bytes
        raise StartupError(
            f"not enough memory: the KV cache needs {needed >> 20} MiB, "
            f"and {max(most, 0) >> 20} MiB are left"
        )
    context = bisect_right(range(1, context + 1), blocks, key=blocks_for)
    return replace(
        limits, max_model_len=context, cache_blocks=blocks, cache_bytes=blocks * block_bytes
    )


def _first_limits(options: EngineOptions, needs: CacheNeeds) -> Limits:
    """Settles those that do not depend on memory."""
    info, block_size = needs.info, options.block_size
    context, groups = options.max_model_len or info.context_length, len(needs.layout.windows)
    usual_sequences, usual_budget = needs.usual_limits
    sequences = options.max_num_seqs or needs.usual_sequences or usual_sequences
    budget = options.max_num_batched_tokens or max(usual_budget, sequences)
    sequences = min(sequences, budget)  # every running sequence gets a token in every step
    if info.vision and info.vision.unsplit_tokens:
        budget = max(budget, sequences + info.vision.unsplit_tokens)
    blocks = 2 * sequences * -(-context // block_size)
    least = info.own_cache.least_tokens if info.own_cache else 0
    return Limits(
        context, sequences, budget, block_size, blocks, 0, groups, least, most_drafts=needs.drafts
    )


def _blocks_for(layout: CacheLayout, limits: Limits, length: int) -> int:
    return sum(policy.peak_blocks(length) for policy in layer_policies(layout, limits))


def _stated_blocks(tokens: int, layout: CacheLayout, limits: Limits) -> int:
    blocks = limits.cache_groups * -(-tokens // limits.block_size)
    return max(blocks, _blocks_for(layout, limits, 1))


def _with_states(options: EngineOptions, limits: Limits, usual: int, most: int) -> Limits:
    """Every place in the batch has a state, so admission counts states as it counts places.

    Unless the options say otherwise, they take up to half of the cache's `usual` bytes, and the
    saved ones a quarter.
    """
    size, sequences, gib = limits.state_bytes, limits.max_num_seqs, options.state_cache_gib
    if not options.max_num_seqs:
        sequences = min(sequences, max(1, usual // 2 // size))
    saved = int(min((usual // 4 if gib is None else gib * 2**30) / size, _MOST_SAVED_STATES))
    saved = saved if options.enable_prefix_caching else 0
    drafts = limits.most_drafts
    drafting = min(drafts * min(sequences, _DRAFTING_SEQUENCES), max(drafts, usual // 8 // size))
    slots = sequences + drafting + saved
    if slots * size >= most:
        raise StartupError(
            f"not enough memory: {slots} recurrent states need {slots * size >> 20} MiB, and "
            f"{max(most, 0) >> 20} MiB are left. Lower max_num_seqs or state_cache_gib"
        )
    return replace(limits, max_num_seqs=sequences, state_slots=slots, saved_states=saved)

"""Settles the limits that the options leave open, from the model and the device's memory."""

from bisect import bisect_right
from dataclasses import replace

from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.manager import layer_policies
from headrace.engine.cache.policies import UNLIMITED
from headrace.engine.core.trial_steps import run_largest_step
from headrace.engine.errors import StartupError
from headrace.engine.info import Limits
from headrace.engine.models.base import Model
from headrace.engine.models.drafters.base import DeviceDrafter, Drafter
from headrace.engine.models.placement import USUAL_CONTEXT
from headrace.engine.options import EngineOptions
from headrace.engine.worker.caches import plan_caches, state_bytes
from headrace.engine.worker.hidden_states import kept_width

_MOST_BLOCKS = 1 << 18  # a tiny model would otherwise get more than are worth keeping track of
_MOST_SAVED_STATES = 1 << 14
_DRAFTING_SEQUENCES = 4  # of a full batch; in an emptier one, drafts take the unused states too


def size_caches(
    options: EngineOptions, model: Model, drafter: Drafter | None
) -> tuple[CacheLayout, Limits]:
    on_device, most = drafter if isinstance(drafter, DeviceDrafter) else None, 0
    if drafter:
        most = min(options.num_speculative_tokens, drafter.most_drafts or UNLIMITED)
    layout = plan_caches(model, on_device, options.max_model_len or model.info.context_length)
    return layout, _size_limits(options, model, on_device, layout, most)


def _size_limits(
    options: EngineOptions,
    model: Model,
    drafter: DeviceDrafter | None,
    layout: CacheLayout,
    drafts: int,
) -> Limits:
    backend, info, block_size = model.backend, model.info, options.block_size
    context, groups = options.max_model_len or info.context_length, len(layout.windows)
    usual_sequences, usual_budget = backend.usual_limits
    sequences = options.max_num_seqs or model.usual_sequences or usual_sequences
    budget = options.max_num_batched_tokens or max(usual_budget, sequences)
    sequences = min(sequences, budget)  # every running sequence gets a token in every step
    if info.vision and info.vision.unsplit_tokens:
        budget = max(budget, sequences + info.vision.unsplit_tokens)
    blocks = 2 * sequences * -(-context // block_size)
    limits = Limits(context, sequences, budget, block_size, blocks, 0, groups, most_drafts=drafts)
    if not info.generates:  # its blocks only count tokens; no memory stands behind them
        return replace(limits, max_num_batched_tokens=max(budget, context))

    limits = replace(limits, least_tokens=info.own_cache.least_tokens if info.own_cache else 0)
    policies = layer_policies(layout, limits)

    def blocks_for(length: int) -> int:
        return sum(policy.peak_blocks(length) for policy in policies)

    hidden_bytes = kept_width(model, drafter) * backend.activation_dtype.itemsize
    block_bytes = (layout.token_bytes + hidden_bytes) * block_size
    usual, most = backend.cache_budget(lambda: run_largest_step(model, drafter, layout, limits))
    if size := state_bytes(model, drafter):
        wanted = blocks_for(options.max_model_len or min(context, USUAL_CONTEXT)) * block_bytes
        spare = min(usual, max(most - wanted, usual // 4))  # states must not crowd the context out
        limits = _with_states(options, replace(limits, state_bytes=size), spare, most)
        taken = limits.state_slots * size
        usual, most = min(max(usual - taken, usual // 8), most - taken), most - taken
    if options.kv_cache_tokens:
        blocks = max(groups * -(-options.kv_cache_tokens // block_size), blocks_for(1))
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

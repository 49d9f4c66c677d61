"""A drafter as configurations and headers describe it, for a `PlannedModel`."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from headrace.engine.backends.shard import Shard
from headrace.engine.cache.specs import CacheSpec, PagedKV
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.locate import find_gguf
from headrace.engine.errors import StartupError
from headrace.engine.models.drafters.coarse_head import COARSE_BITS
from headrace.engine.models.drafters.select import draft_options, head_plans
from headrace.engine.models.loader import loaded_bytes, plan_checkpoint
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.options import EngineOptions

_LAYER = re.compile(r"(?:layers|blk)\.(\d+)\.")


class PlannedDrafter(NamedTuple):
    weight_bytes: int = 0
    cache_specs: Sequence[CacheSpec] = ()
    kept_states: int = 0  # of the model's, for each token
    download: Callable[[], None] = lambda: None


def plan_drafter(
    options: EngineOptions, target: Checkpoint, plan: DecoderPlan | None, dtype: torch.dtype
) -> PlannedDrafter | None:
    """`plan` is the target's, if it has a tuned path."""
    if options.draft_model:
        return _with_own_files(draft_options(options, options.draft_model), target, plan, dtype)
    if options.speculative in ("none", "ngram"):
        return PlannedDrafter() if options.speculative == "ngram" else None
    if plan and (build := head_plans().get(plan.config["model_type"])):
        head = build(plan.config)
        if (own := target.open_head(head.tensors(), head.gguf_names, None)) is not None:
            apart = 0 if own is target else sum(loaded_bytes(own, options, dtype).values())
            specs = [block.cache_spec for _, block in head.named_blocks() if block.cache_spec]
            streams = head.stream_width // plan.config.hidden_size
            return PlannedDrafter(apart + _coarse_head_bytes(plan), specs, streams)
    if options.speculative:
        raise StartupError(f"{options.model} has no MTP head that runs with this model")
    return None


def _with_own_files(
    options: EngineOptions, target: Checkpoint, plan: DecoderPlan | None, dtype: torch.dtype
) -> PlannedDrafter:
    with suppress(StartupError):  # it is no decoder of its own
        checkpoint, tuned = plan_checkpoint(options, Shard())
        if tuned:
            size = sum(loaded_bytes(checkpoint, options, dtype).values())
            return PlannedDrafter(
                size, [*tuned.plan.cache_specs().values()], 0, checkpoint.download
            )

    download: Callable[[], None]
    if source := find_gguf(options.model, None, options.download_dir):
        from headrace.engine.checkpoints.gguf.readable import read_if_readable  # and gguf itself

        sizes = {name: t.end - t.offset for name, t in read_if_readable(source).tensors.items()}
        download = (
            partial(source.repository.download, source.first) if source.repository else lambda: None
        )
    else:  # it may have no tokenizer
        checkpoint = Checkpoint(replace(options, tokenizer=str(target.folder)))
        sizes, download = loaded_bytes(checkpoint, options, dtype), checkpoint.download
    # Generously: each layer is like the target's widest, and needs one of the target's states.
    layers = len({found[1] for name in sizes if (found := _LAYER.search(name))})
    paged = [s for s in (plan.cache_specs().values() if plan else ()) if isinstance(s, PagedKV)]
    widest = sorted(paged, key=lambda spec: spec.kv_heads * spec.head_dim)[-1:]
    specs = [replace(spec, window=0) for spec in widest] * layers
    size = sum(sizes.values()) + (_coarse_head_bytes(plan) if plan else 0)
    return PlannedDrafter(size, specs, layers, download)


def _coarse_head_bytes(plan: DecoderPlan) -> int:
    return int(plan.config.vocab_size * plan.config.hidden_size * COARSE_BITS / 8)

"""Loads the model, and builds and times its runner."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from headrace.engine.backends.base import Backend
from headrace.engine.backends.select import select_backend
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.checkpoints.overrides import chosen_generation_config
from headrace.engine.checkpoints.tokenizer import Tokenizer, locate_tokenizer
from headrace.engine.core.adapter_startup import add_slots
from headrace.engine.core.sizing import check_block_size, size_caches
from headrace.engine.core.trial_steps import calibrate
from headrace.engine.errors import StartupError
from headrace.engine.info import BackendInfo, EngineDescription, Limits
from headrace.engine.models.base import Model
from headrace.engine.models.drafters.base import DeviceDrafter, Drafter
from headrace.engine.models.drafters.select import load_drafter
from headrace.engine.models.loader import check_context, check_exists, load_model
from headrace.engine.options import EngineOptions
from headrace.engine.scheduling.cost import CostModel
from headrace.engine.worker.caches import token_specs
from headrace.engine.worker.runner import Runner


@dataclass(frozen=True)
class Runtime:
    description: EngineDescription
    runner: Runner
    tokenizer: Tokenizer
    layout: CacheLayout
    cost: CostModel
    drafter: Drafter | None
    folders: list[Path]  # of the model, its drafter and its projector


def start_runtime(
    options: EngineOptions,
    model: Model | None,
    on_loaded: Callable[[Path], None] | None,
    load: Callable[[EngineOptions, Backend], Model] | None = None,
) -> Runtime:
    """`load` takes the place of `load_model` for the served model."""
    chosen, tokenizer_folder = chosen_generation_config(options), locate_tokenizer(options)
    backend = model.backend if model else select_backend(options)
    check_block_size(options, backend)
    if options.draft_model:  # a wrong name must not wait for the target's download
        check_exists(options.draft_model, options)
    model = model or (load or load_model)(options, backend)
    info = model.info
    check_context(options, info.context_length)
    if options.enable_lora:
        add_slots(model, options)
    if on_loaded:
        on_loaded(tokenizer_folder or info.folder)
    tokenizer = Tokenizer(tokenizer_folder or info.folder)
    models_own = info.sampling_defaults if options.generation_config == "auto" else {}
    ends = {token_id for token_id in tokenizer.end_token_ids() if token_id < info.vocab_size}
    info = replace(
        info,
        eos_token_ids=info.eos_token_ids | ends,
        sampling_defaults={**models_own, **chosen},
        prefix_cacheable=info.prefix_cacheable and options.enable_prefix_caching,
    )
    if info.generates:  # a table that the first request would otherwise wait for
        threading.Thread(target=lambda: tokenizer.whole_texts).start()

    context = options.max_model_len or info.context_length
    drafter, layout, limits, notes = _size_with_drafter(options, model, backend, tokenizer)
    on_device = drafter if isinstance(drafter, DeviceDrafter) else None
    if limits.state_slots and not limits.saved_states:
        info = replace(info, prefix_cacheable=False)
    runner = Runner(model, on_device, layout, limits)
    token_bytes = sum(map(backend.token_bytes, token_specs(model)))
    cost = CostModel(info, options.tensor_parallel_size * token_bytes)
    calibrate(cost, runner, limits, on_device)
    warnings = backend.warnings  # only now: the trial steps may have made it fall back
    warnings += info.warnings + notes
    if limits.max_model_len < context:
        warnings += (f"The cache limits the context to {limits.max_model_len} tokens.",)

    precision = info.precision or options.quantization or str(backend.dtype).removeprefix("torch.")
    kernels = backend.name, backend.instruction_set, str(backend.device)
    facts = BackendInfo(
        *kernels, precision, placement=backend.placement, held_bytes=backend.held_bytes()
    )
    description = EngineDescription(
        info, limits, facts, warnings, drafter.name if drafter else None
    )
    folders = [info.folder, on_device.folder if on_device else None, info.projector]
    return Runtime(description, runner, tokenizer, layout, cost, drafter, [*filter(None, folders)])


def _size_with_drafter(
    options: EngineOptions, model: Model, backend: Backend, tokenizer: Tokenizer
) -> tuple[Drafter | None, CacheLayout, Limits, tuple[str, ...]]:
    """Returns warnings as well. A head that was not asked for gives way if it does not fit."""
    context, drafter = options.max_model_len or model.info.context_length, None
    try:
        if drafter := load_drafter(options, model, backend, tokenizer):
            layout, limits = size_caches(options, model, drafter)
            is_cut = limits.max_model_len < context and not options.kv_cache_tokens
            if is_cut and not options.names_drafter:
                raise StartupError("its cache would shorten the context. Set max_model_len")
            return drafter, layout, limits, drafter.warnings
        warnings: tuple[str, ...] = ()
    except StartupError as error:
        if options.names_drafter:
            raise
        warnings = (f"The model's MTP head is off: {error}.",)
    del drafter  # so that its memory is there for the cache
    return None, *size_caches(options, model, None), warnings

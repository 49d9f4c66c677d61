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
from headrace.engine.core.sizing import size_limits
from headrace.engine.core.trial_steps import calibrate
from headrace.engine.errors import StartupError
from headrace.engine.info import BackendInfo, EngineDescription, ModelInfo
from headrace.engine.models.base import Model
from headrace.engine.models.loader import check_context, check_exists, load_model
from headrace.engine.options import EngineOptions
from headrace.engine.scheduling.cost import CostModel
from headrace.engine.worker.caches import plan_caches, token_specs
from headrace.engine.worker.runner import Runner


@dataclass(frozen=True)
class Runtime:
    description: EngineDescription
    runner: Runner
    tokenizer: Tokenizer
    layout: CacheLayout
    cost: CostModel
    draft_share: float | None  # the draft model's size, as a part of the target's
    folders: list[Path]  # of the model, its draft model and its projector


def start_runtime(
    options: EngineOptions,
    model: Model | None,
    on_loaded: Callable[[Path], None] | None,
    load: Callable[[EngineOptions, Backend], Model] | None = None,
) -> Runtime:
    """`load` takes the place of `load_model` for the served model."""
    chosen, tokenizer_folder = chosen_generation_config(options), locate_tokenizer(options)
    backend = model.backend if model else select_backend(options)
    if options.block_size % backend.block_multiple:
        raise StartupError(f"block_size must be a multiple of {backend.block_multiple} here")
    if options.draft_model:  # a wrong name must not wait for the target's download
        check_exists(options.draft_model, options)
    model = model or (load or load_model)(options, backend)
    info = model.info
    _check_options(options, model)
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
    # A table that the first request would otherwise wait for.
    threading.Thread(target=lambda: tokenizer.whole_texts).start()
    draft = _load_draft(options, model, backend, tokenizer)

    context = options.max_model_len or info.context_length
    layout = plan_caches([model, draft] if draft else [model], context)
    limits = size_limits(options, model, draft, layout)
    if limits.state_slots and not limits.saved_states:
        info = replace(info, prefix_cacheable=False)
    runner = Runner(model, draft, layout, limits)
    token_bytes = sum(map(backend.token_bytes, token_specs(model)))
    cost = CostModel(info, options.tensor_parallel_size * token_bytes)
    calibrate(cost, runner, limits)
    warnings = backend.warnings  # only now: the trial steps may have made it fall back
    warnings += info.warnings + (draft.info.warnings if draft else ())
    if limits.max_model_len < context:
        warnings += (f"The cache limits the context to {limits.max_model_len} tokens.",)

    precision = info.precision or options.quantization or str(backend.dtype).removeprefix("torch.")
    facts = BackendInfo(backend.name, backend.instruction_set, str(backend.device), precision)
    description = EngineDescription(info, limits, facts, warnings)
    draft_share = _parameters(draft.info) / _parameters(info) if draft else None
    folders = [each.info.folder for each in (model, draft) if each]
    folders += [info.projector] if info.projector else []
    return Runtime(description, runner, tokenizer, layout, cost, draft_share, folders)


def _check_options(options: EngineOptions, model: Model) -> None:
    info = model.info
    check_context(options, info.context_length)
    speculates = options.speculative or options.draft_model
    if speculates and not (info.generates and info.output_cacheable):
        raise StartupError("speculation needs a decoder that runs at full depth on paged attention")


def _parameters(info: ModelInfo) -> int:
    return info.body_parameters + info.vocab_size * info.hidden_size


def _load_draft(
    options: EngineOptions, target: Model, backend: Backend, tokenizer: Tokenizer
) -> Model | None:
    """Whole on every rank: it is too small to gain from sharing."""
    if options.draft_model is None:
        return None
    own = replace(
        options,
        model=options.draft_model,
        revision=None,
        tokenizer=None,
        hf_overrides=None,
        tensor_parallel_size=1,
        language_model_only=True,
    )
    # Sizes of one family often pad their token tables differently.
    draft = load_model(own, backend, vocab_size=target.info.vocab_size)
    info = draft.info
    if not info.generates or info.passes > 1 or not info.rotary:
        raise StartupError("the draft model must be a plain decoder with rotary positions")
    same_tokens = Tokenizer(info.folder).backend.get_vocab() == tokenizer.backend.get_vocab()
    if info.vocab_size != target.info.vocab_size or not same_tokens:
        raise StartupError("the draft model must have the same vocabulary as the served one")
    return draft

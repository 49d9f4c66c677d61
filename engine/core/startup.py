"""Loads the model and sizes everything around it."""

import time
from dataclasses import dataclass, replace

import numpy as np

from headrace.engine.backends.batch import SampleRow
from headrace.engine.backends.select import select_backend
from headrace.engine.errors import StartupError
from headrace.engine.info import Limits, ModelInfo
from headrace.engine.inputs import ImageTile
from headrace.engine.models.base import Model
from headrace.engine.models.loader import load_model
from headrace.engine.models.tokenizer import Tokenizer
from headrace.engine.options import EngineOptions
from headrace.engine.scheduling.cost import CostModel
from headrace.engine.scheduling.sequence import TileJob
from headrace.engine.worker.runner import SCORING_ROWS, Runner
from headrace.engine.worker.step import Scoring, Span, Step

_CALIBRATION_TOKENS = 32


@dataclass(frozen=True)
class Assembly:
    runner: Runner
    tokenizer: Tokenizer
    info: ModelInfo
    limits: Limits
    cost: CostModel
    draft_share: float | None  # the draft model's size, as a part of the target's
    warnings: tuple[str, ...]


def assemble(options: EngineOptions, model: Model | None = None) -> Assembly:
    model = model or load_model(options, select_backend(options))
    backend, info = model.backend, model.info
    if options.block_size % backend.block_multiple:
        raise StartupError(f"block_size must be a multiple of {backend.block_multiple} here")
    if (options.max_model_len or 0) > info.context_length:
        raise StartupError(f"max_model_len is past the model's context of {info.context_length}")
    if (options.speculative or options.draft_model) and (info.exits_early or not info.generates):
        raise StartupError("speculation needs a decoder that runs at full depth")
    tokenizer = Tokenizer(info.folder)
    ends = {token_id for token_id in tokenizer.end_token_ids() if token_id < info.vocab_size}
    info = replace(info, eos_token_ids=info.eos_token_ids | ends)
    draft = _load_draft(options, model, tokenizer)

    limits = _size(options, model, draft)
    warnings = backend.warnings
    if limits.max_model_len < (options.max_model_len or info.context_length):
        warnings += (f"The cache limits the context to {limits.max_model_len} tokens.",)
    runner = Runner(model, draft, limits.cache_blocks, limits.block_size)
    cost = CostModel(info, backend.token_bytes(model.cache_shape))
    _calibrate(cost, runner, limits)
    if not options.enable_prefix_caching:
        info = replace(info, prefix_cacheable=False)
    draft_share = _parameters(draft.info) / _parameters(info) if draft else None
    return Assembly(runner, tokenizer, info, limits, cost, draft_share, warnings)


def _parameters(info: ModelInfo) -> int:
    return info.body_parameters + info.vocab_size * info.hidden_size


def _load_draft(options: EngineOptions, target: Model, tokenizer: Tokenizer) -> Model | None:
    if options.draft_model is None:
        return None
    draft = load_model(replace(options, model=options.draft_model), target.backend)
    info = draft.info
    if not info.generates or info.passes > 1 or not info.rotary:
        raise StartupError("the draft model must be a plain decoder with rotary positions")
    same_tokens = Tokenizer(info.folder).backend.get_vocab() == tokenizer.backend.get_vocab()
    if info.vocab_size != target.info.vocab_size or not same_tokens:
        raise StartupError("the draft model must have the same vocabulary as the served one")
    return draft


def _size(options: EngineOptions, model: Model, draft: Model | None) -> Limits:
    backend, info, block_size = model.backend, model.info, options.block_size
    on_cpu = backend.device.type == "cpu"
    context = options.max_model_len or info.context_length
    sequences = options.max_num_seqs or (32 if on_cpu else 256)
    budget = options.max_num_batched_tokens or max(512 if on_cpu else 8192, sequences)
    sequences = min(sequences, budget)  # every running sequence gets a token in every step
    context_blocks = -(-context // block_size)
    limits = Limits(context, sequences, budget, block_size, 2 * sequences * context_blocks, 0)
    if not info.generates:  # its blocks only count tokens; no memory stands behind them
        return replace(limits, max_num_batched_tokens=max(budget, context))

    token_bytes = sum(backend.token_bytes(m.cache_shape) for m in (model, draft) if m)
    token_bytes += info.hidden_size * backend.activation_dtype.itemsize
    block_bytes = token_bytes * block_size
    drafts = options.num_speculative_tokens if options.speculative or draft else 0
    usual, most = backend.cache_budget(lambda: _run_largest_step(model, draft, limits, drafts))
    if options.kv_cache_tokens:
        blocks = -(-options.kv_cache_tokens // block_size)
    else:
        # A tiny model would otherwise get more blocks than are worth keeping track of.
        blocks = min(usual // block_bytes, 1 << 18)
        if blocks < context_blocks <= most // block_bytes:
            blocks = context_blocks
    if not 0 < blocks * block_bytes <= most:
        raise StartupError(
            f"not enough memory: the KV cache needs {max(blocks, 1) * block_bytes >> 20} MiB, "
            f"and {max(most, 0) >> 20} MiB are left"
        )
    context = min(context, blocks * block_size)
    return Limits(context, sequences, budget, block_size, blocks, blocks * block_bytes)


def _run_largest_step(model: Model, draft: Model | None, limits: Limits, drafts: int) -> None:
    """A full budget of tokens, from as many sequences as may run, in a cache just big enough."""
    sequences, size = limits.max_num_seqs, limits.block_size
    length = min(-(-limits.max_num_batched_tokens // sequences), limits.max_model_len)
    each = -(-length // size)
    row = SampleRow(uniform=0.5, temperature=1.0, top_k=50, top_p=0.9, top_logprobs=20)
    step = Step(scorings=[Scoring([0] * SCORING_ROWS, [0] * SCORING_ROWS, 20)])
    for first in range(0, sequences * each, each):
        span = Span([0] * length, 0, list(range(first, first + each)))
        span.drafts = min(drafts, length - 1)
        span.rows = [replace(row, source=source) for source in range(span.drafts + 1)]
        step.spans.append(span)
    if vision := model.info.vision:
        tile = ImageTile(0, vision.tokens_per_tile, b"", np.zeros(vision.tile_shape, np.float32))
        step.tile, step.finishes_tile = TileJob(tile, 0), True
    _run(Runner(model, draft, sequences * each, size), step)


def _calibrate(cost: CostModel, runner: Runner, limits: Limits) -> None:
    """Time two steps, in blocks that nobody holds yet. This also warms every kernel up."""
    on_cpu = runner.backend.device.type == "cpu"
    many = _CALIBRATION_TOKENS if on_cpu else 32 * _CALIBRATION_TOKENS
    many = min(many, limits.max_model_len, limits.max_num_batched_tokens)

    def seconds(tokens: int) -> float:
        span = Span([0] * tokens, 0, list(range(-(-tokens // limits.block_size))))
        span.rows = [SampleRow()] if runner.model.info.generates else []
        started = time.perf_counter()
        _run(runner, Step([span]))
        return time.perf_counter() - started

    rounds = range(1 if on_cpu else 2)  # on a GPU the first step of a size compiles kernels
    many_tokens = min(seconds(many) for _ in rounds)
    cost.calibrate(min(seconds(1), seconds(1)), many_tokens, many)


def _run(runner: Runner, step: Step) -> None:
    outcome = runner.advance(step) or runner.advance(None)
    if isinstance(outcome, Exception):
        cause = str(outcome).partition("\n")[0]
        raise StartupError(f"a trial step failed: {type(outcome).__name__}: {cause}") from outcome

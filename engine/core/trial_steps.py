"""Made-up steps for start-up, which measure memory and time and warm every kernel up."""

import math
import time
from dataclasses import replace

import numpy as np

from headrace.engine.cache.layout import CacheLayout
from headrace.engine.errors import StartupError
from headrace.engine.info import GridLayout, Limits, TileLayout
from headrace.engine.inputs import PromptImage
from headrace.engine.models.base import Model
from headrace.engine.models.drafters.base import DeviceDrafter
from headrace.engine.scheduling.cost import CostModel
from headrace.engine.worker.caches import Caches
from headrace.engine.worker.runner import SCORING_ROWS, Runner
from headrace.engine.worker.step import (
    Draw,
    EncodeSlices,
    NewRow,
    SamplingState,
    Scoring,
    Span,
    Step,
    TableEdit,
)

_CALIBRATION_TOKENS = 32
_DEMANDING = SamplingState(temperature=1.0, top_k=50, top_p=0.9, top_logprobs=20)


def run_largest_step(
    model: Model, drafter: DeviceDrafter | None, layout: CacheLayout, limits: Limits
) -> int:
    """Is a `TrialStep`: a full budget of tokens, from as many sequences as may run."""
    sequences = limits.max_num_seqs
    length = min(-(-limits.max_num_batched_tokens // sequences), limits.max_model_len)
    blocks = sequences * -(-length // limits.block_size)
    # One recurrent state will do for all rows, since nothing reads the results.
    limits = replace(limits, cache_blocks=blocks, state_slots=1)
    step = _prompts(sequences, length, limits, _DEMANDING)
    _add_drafts(step, limits, drafter)
    step.scorings.append(Scoring(0, [0] * SCORING_ROWS, [0] * SCORING_ROWS, 20))
    if vision := model.info.vision:
        image = _largest_image(vision.layout, start=length)
        step.added[0].images = [image]
        step.tasks.append((0, EncodeSlices(image.digest, vision.cost.slices(image.length), 0)))
    runner = Runner(model, drafter, layout, limits)
    _run(runner, step)
    _run_adapted(runner, step)
    own_caches = blocks * limits.block_size * layout.token_bytes + runner.hidden.table.nbytes
    Caches(model, layout, 1, limits.block_size, 1, drafter)  # so that both let go of the runner's
    return own_caches


def calibrate(
    cost: CostModel, runner: Runner, limits: Limits, drafter: DeviceDrafter | None
) -> None:
    """Times a long step and a short one, in blocks that nobody holds yet."""
    is_gpu = runner.backend.is_gpu
    many = _CALIBRATION_TOKENS * (32 if is_gpu and not runner.backend.placement else 1)
    many = min(many, limits.max_model_len, limits.max_num_batched_tokens)
    sampling = SamplingState() if runner.model.info.generates else None

    def seconds(tokens: int) -> float:
        step, started = _prompts(1, tokens, limits, sampling), time.perf_counter()
        _run(runner, step)
        return time.perf_counter() - started

    _run_adapted(runner, _prompts(1, 1, limits, sampling))
    if drafter:  # no request should wait for its programs or graphs to be built
        _add_drafts(drafting := _prompts(1, min(many, 3), limits, sampling), limits, drafter)
        _run(runner, drafting)
    # The first step of a size builds its kernels, and any step can stall. Taken for the usual,
    # either would switch drafts off and have requests refused.
    many_tokens, one_token = zip(*((seconds(many), seconds(1)) for _ in range(2)), strict=True)
    cost.calibrate(min(one_token), min(many_tokens), many)


def _prompts(count: int, length: int, limits: Limits, sampling: SamplingState | None) -> Step:
    """The cache groups all get the same blocks, since nothing reads the results."""
    step, each = Step(), -(-length // limits.block_size)
    draws = [Draw(0)] if sampling else []
    for row in range(count):
        blocks = list(range(row * each, (row + 1) * each))
        step.added.append(NewRow(row, sampling or SamplingState()))
        step.table_edits.append(TableEdit(row, 0, [blocks] * limits.cache_groups))
        step.spans.append(Span(row, 0, [0] * length, [range(length)], draws))
    return step


def _add_drafts(step: Step, limits: Limits, drafter: DeviceDrafter | None) -> None:
    """Takes each prompt's last tokens for drafts, and repeats a block for the drafter's reach."""
    further = -(-drafter.reach // limits.block_size) if drafter else 0
    for span, edit in zip(step.spans, step.table_edits, strict=True):
        span.drafts = min(limits.most_drafts, len(span.token_ids) - 1)
        span.draws = [Draw(0, after) for after in range(span.drafts + 1)]
        edit.blocks[:] = [blocks + blocks[-1:] * further for blocks in edit.blocks]


def _largest_image(layout: TileLayout | GridLayout, start: int) -> PromptImage:
    if isinstance(layout, TileLayout):
        return PromptImage.of(start, layout.tokens, np.zeros(layout.shape, np.float32))
    side = min(math.isqrt(layout.tokens), layout.longest_side or layout.tokens)
    pixels = np.zeros((side * layout.cell, side * layout.cell, 3), np.uint8)
    return PromptImage.of(start, side * side, pixels, side)


def _run_adapted(runner: Runner, step: Step) -> None:
    """A step with adapters has kernels and graphs of its own. An empty slot will do."""
    if runner.model.lora:
        _run(runner, replace(step, added=[replace(new, adapter_slot=0) for new in step.added]))


def _run(runner: Runner, step: Step) -> None:
    output = runner.advance(step) or runner.advance(None)
    if isinstance(output, Exception):
        cause = str(output).partition("\n")[0]
        raise StartupError(f"a trial step failed: {type(output).__name__}: {cause}") from output

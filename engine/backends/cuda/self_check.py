"""Runs a small random layer and a few draws: against the reference, and against themselves."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.batch import Batch, Floats, Ints, pending_token
from headrace.engine.backends.cuda.paths import uses_fp8
from headrace.engine.backends.layers import Attention, Norm, Rope
from headrace.engine.backends.operations import Operations, StagedBatch
from headrace.engine.backends.reference.backend import ReferenceBackend
from headrace.engine.backends.reference.fp8 import Fp8ReferenceBackend
from headrace.engine.backends.sampling import Penalties, SamplerOutput, SampleRow, SamplingBatch
from headrace.engine.cache.specs import PagedKV
from headrace.engine.options import EngineOptions

LIMITS = {"max_num_seqs": 8, "max_num_batched_tokens": 128}  # so that few graphs are recorded

_CPU = torch.device("cpu")
_WIDTH, _VOCAB, _BLOCK_SIZE, _BLOCKS_EACH = 128, 128, 16, 5
_HEADS, _KV_HEADS, _HEAD_DIM = 4, 1, 128
# Shares of a row's length. Float32's leaves room for TF32, which a user may have turned on.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 1e-2}
_FP8_TOLERANCE = 0.2  # the last bit of an input can move its FP8 value by an eighth

Spans = tuple[tuple[int, int], ...]
# Each step's first position and token count for three sequences, of which the second has sinks
# and a window: long chunks, two mixed batches that replay one graph, and two decodes that do.
_STEPS: tuple[Spans, ...] = (
    ((0, 66), (0, 14), (0, 1)),
    ((66, 3), (14, 1), (1, 15)),
    ((69, 1), (15, 16), (16, 2)),
    ((70, 1), (31, 1), (18, 1)),
    ((71, 1), (32, 1), (19, 1)),
)


class MismatchError(Exception):
    """The backend computes something other than it should."""


def run_layer(ops: Backend, steps: Sequence[Spans] = _STEPS) -> list[Floats]:
    """The logits of every token of every step."""
    generator = torch.Generator().manual_seed(0)

    def weight(outputs: int, inputs: int = _WIDTH) -> Tensor:
        return torch.randn(outputs, inputs, generator=generator).div_(inputs**0.5)

    table = ops.pack(weight(_VOCAB), lookup=True)
    qkv = ops.pack(weight((_HEADS + 2 * _KV_HEADS) * _HEAD_DIM))
    attention_out = ops.pack(weight(_WIDTH, _HEADS * _HEAD_DIM))
    gate_up, down = ops.pack_gated(weight(_WIDTH), weight(_WIDTH), "silu"), ops.pack(weight(_WIDTH))
    norm = Norm((1 + weight(1)[0]).to(ops.device), 1e-5)
    frequencies = 1e4 ** -torch.linspace(0, 1, _HEAD_DIM // 2, dtype=torch.float64)
    rope = Rope(frequencies.to(ops.device))
    attention = Attention(_HEADS, _KV_HEADS, _HEAD_DIM, _HEAD_DIM**-0.5, rope)
    layout = ops.plan_cache([PagedKV(_KV_HEADS, _HEAD_DIM)])
    cache = ops.allocate_cache(layout, 3 * _BLOCKS_EACH, _BLOCK_SIZE).layer(0)
    bounds = np.cumsum([0, _HEADS, _KV_HEADS, _KV_HEADS]) * _HEAD_DIM

    def layer(ops: Operations, residual: Tensor, batch: StagedBatch) -> Tensor:
        x = ops.linear(ops.norm(residual, norm), qkv)
        queries, keys, values = (ops.columns(x, *span) for span in pairwise(bounds.tolist()))
        ops.store(keys, values, attention, cache, batch)
        x = ops.attend(queries, attention, cache, batch)
        residual = ops.add(residual, ops.linear(x, attention_out))
        x = ops.gated_linear(ops.norm(residual, norm), gate_up)
        return ops.norm(ops.add(residual, ops.linear(x, down)), norm)

    stack, downloads = ops.compile(layer), []
    for spans in steps:
        host = _batch(spans)
        previous = torch.full((1, SamplerOutput.TOP), float(host.token_ids[-1]), device=ops.device)
        host.token_ids[-1] = pending_token(0)
        batch = ops.stage(host, previous)
        logits = ops.logits(stack(ops.embed(table, batch.token_ids), batch), table)
        downloads.append(ops.download([logits]))
    return [wait()[0] for wait in downloads]  # only now, so that the steps overlap


def check_against_reference(
    logits: list[Floats], dtype: torch.dtype, options: EngineOptions
) -> None:
    """`logits` is from `run_layer`."""
    tolerance = _FP8_TOLERANCE if uses_fp8(options) else _TOLERANCES[dtype]
    reference = run_layer(Fp8ReferenceBackend(_CPU, dtype, options))
    for step, (actual, expected) in enumerate(zip(logits, reference, strict=True)):
        error = (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
        if not error <= tolerance:
            raise MismatchError(f"the logits of step {step} are off by {error:.1%}")


def check_close(actual: Tensor, expected: Tensor, dtype: torch.dtype, *, fp8: bool = False) -> None:
    """`expected` is float32, on the CPU."""
    error, size = (actual.float().cpu() - expected).norm(), expected.norm()
    if not error <= size * (_FP8_TOLERANCE if fp8 else _TOLERANCES[dtype]):
        raise MismatchError(f"its results are off by {error / size:.1%}")


def check_same_answer(backend: Backend) -> None:
    """The last tokens of a prompt: with the rest of it, in a short chunk, and decoded."""
    whole, chunk, decode = run_layer(backend, [((0, 70),), ((52, 17),), ((69, 1), (0, 1))])
    check_equal([whole[52:69], whole[69]], [chunk, decode[0]], "a token's bits depend on its batch")


def check_equal(actual: list[Floats], expected: list[Floats], complaint: str) -> None:
    if not all(map(np.array_equal, actual, expected)):
        raise MismatchError(complaint)


def check_sampling(
    sample: Callable[[Tensor, SamplingBatch, Tensor | None], Tensor],
    device: torch.device,
    vocab: int = 2560,  # more than one chunk
) -> None:
    # So peaked that rounding cannot change a draw.
    logits = 4 * torch.randn(2, vocab, generator=torch.Generator().manual_seed(0))
    best = logits[1].argsort(descending=True)[:4].tolist()
    greedy = SampleRow(source=1, top_logprobs=3)
    drawn = replace(greedy, temperature=0.9, uniform=0.7, processed=True)
    history = _ints([*best * 10, pending_token(0)])
    plain = [SampleRow(), replace(drawn, top_k=20, top_p=0.8)]
    adjusted = [
        replace(drawn, min_p=0.05),
        replace(greedy, bias=(_ints(best[:1]), np.array([-np.inf], np.float32))),
        replace(drawn, penalties=Penalties(0.5, 0.25, 1.2, history, 2, owner=0)),
        replace(greedy, mask=np.full(-(-vocab // 32), 0x80000001, np.uint32)),
    ]
    previous = torch.full((1, SamplerOutput.TOP), float(best[0]))
    for rows in map(SamplingBatch.of, (plain, adjusted)):
        actual = sample(logits.to(device), rows, previous.to(device)).cpu()
        expected = ReferenceBackend(_CPU, torch.float32).sample(logits, rows, previous)
        if not np.allclose(actual.numpy(), expected.numpy(), rtol=0, atol=1e-3):
            raise MismatchError("the sampler's draws or logprobs differ")


def _batch(spans: Spans) -> Batch:
    counts, sequences = [count for _, count in spans], len(spans)
    positions = np.concatenate([np.arange(first, first + count) for first, count in spans])
    tables = np.random.default_rng(0).permutation(3 * _BLOCKS_EACH).reshape(3, _BLOCKS_EACH)
    owners = np.repeat(np.arange(sequences), counts)
    slots = tables[owners, positions // _BLOCK_SIZE] * _BLOCK_SIZE + positions % _BLOCK_SIZE
    per_token = _ints((37 * positions + owners) % _VOCAB), _ints(positions), _ints([slots])
    windows = _ints([[0, 4, 0], [0, 8, 0], [0, 0, 0]])[:, :sequences]  # sinks, window, dropped
    return Batch(*per_token, _ints(np.cumsum([0, *counts])), _ints([tables[:sequences]]), *windows)


def _ints(values: object) -> Ints:
    return np.array(values, np.int32)

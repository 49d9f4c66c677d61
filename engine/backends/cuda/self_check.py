"""Runs a few steps of a small random layer on a backend and on the reference, and compares."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.base import Attention, Backend, CacheShape, Norm, Rope, StagedBatch
from headrace.engine.backends.batch import Batch, Floats, Ints, pending_token
from headrace.engine.backends.reference import ReferenceBackend
from headrace.engine.backends.sampling import Penalties, SamplerOutput, SampleRow, SamplingBatch

_WIDTH, _VOCAB, _BLOCK_SIZE, _BLOCKS_EACH = 128, 512, 16, 5
_HEADS, _KV_HEADS, _HEAD_DIM = 4, 1, 128
# Shares of a row's length. Float32's leaves room for TF32, which a user may have turned on.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 1e-2}
# Each step's first position and token count for three sequences, of which the second has sinks
# and a window: long chunks, a mixed batch, then two decodes that replay one padded graph.
_STEPS = (
    ((0, 66), (0, 14), (0, 1)),
    ((66, 3), (14, 1), (1, 2)),
    ((69, 1), (15, 1), (3, 1)),
    ((70, 1), (16, 1), (4, 1)),
)


class MismatchError(Exception):
    """The backend computes something other than the reference does."""


def check_against_reference(backend: Backend) -> None:
    reference = ReferenceBackend(torch.device("cpu"), backend.dtype)
    _check_sampling(backend, reference)
    tolerance = _TOLERANCES[backend.dtype]
    for step, pair in enumerate(zip(_run_layer(backend), _run_layer(reference), strict=True)):
        actual, expected = pair
        error = (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
        if not error <= tolerance:
            raise MismatchError(f"the logits of step {step} are off by {error:.1%}")


def _run_layer(ops: Backend) -> list[Floats]:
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
    cache = ops.allocate_cache(CacheShape(1, _KV_HEADS, _HEAD_DIM), 3 * _BLOCKS_EACH, _BLOCK_SIZE)

    def layer(residual: Tensor, batch: StagedBatch) -> Tensor:
        x = ops.attend(ops.linear(ops.norm(residual, norm), qkv), attention, cache, 0, batch)
        x = ops.project_residual(x, attention_out, residual, norm, None)
        return ops.project_residual(ops.gated_linear(x, gate_up), down, residual, norm, None)

    stack, downloads = ops.compile(layer), []
    previous = torch.full((1, SamplerOutput.TOP), 7.0, device=ops.device)
    for spans in _STEPS:
        batch = ops.stage(_batch(spans), previous)
        logits = ops.logits(stack(ops.embed(table, batch.token_ids), batch), table)
        downloads.append(ops.download([logits]))
    return [wait()[0] for wait in downloads]  # only now, so that the steps overlap


def _batch(spans: tuple[tuple[int, int], ...]) -> Batch:
    counts = [count for _, count in spans]
    positions = np.concatenate([np.arange(first, first + count) for first, count in spans])
    tables = np.random.default_rng(0).permutation(3 * _BLOCKS_EACH).reshape(3, _BLOCKS_EACH)
    owners = np.repeat(np.arange(3), counts)
    slots = tables[owners, positions // _BLOCK_SIZE] * _BLOCK_SIZE + positions % _BLOCK_SIZE
    token_ids = (37 * positions + owners) % _VOCAB
    token_ids[-1] = pending_token(0)
    starts, sinks, windows, dropped = np.cumsum([0, *counts]), [0, 4, 0], [0, 8, 0], [0, 0, 0]
    per_token = _ints(token_ids), _ints(positions), _ints([slots])
    return Batch(
        *per_token, _ints(starts), _ints([tables]), _ints(sinks), _ints(windows), _ints(dropped)
    )


def _check_sampling(backend: Backend, reference: Backend) -> None:
    # Wider than one pass of the sampler, and so peaked that rounding cannot change a draw.
    logits = 4 * torch.randn(2, 10 * _VOCAB, generator=torch.Generator().manual_seed(0))
    best = logits[1].topk(4).indices.tolist()
    greedy = SampleRow(source=1, top_logprobs=3)
    drawn = replace(greedy, temperature=1.5, uniform=0.7, processed=True)
    listed = [
        SampleRow(),
        replace(drawn, top_k=20, top_p=0.8),
        replace(drawn, min_p=0.05),
        replace(greedy, bias=(_ints(best[:1]), np.array([-np.inf], np.float32))),
        replace(drawn, top_k=8, penalties=Penalties(0.5, 0.25, 1.2, _ints(best + best[:1]), 2)),
        replace(greedy, mask=np.full(logits.shape[1] // 32, 0x80000001, np.uint32)),
    ]
    rows = SamplingBatch.of(listed)
    (actual,) = backend.download([backend.sample(logits.to(backend.device), rows)])()
    if not np.allclose(actual, reference.sample(logits, rows).numpy(), rtol=0, atol=1e-3):
        raise MismatchError("the sampler's draws or logprobs differ")


def _ints(values: object) -> Ints:
    return np.array(values, np.int32)

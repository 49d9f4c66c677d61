# mypy: disable-error-code="untyped-decorator"
"""Mamba-2's selective scan. See recurrent.py, and `SelectiveScan` for the rule."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.recurrent import (
    MATRIX_ROWS,
    check_fit,
    load_sequence,
    softplus,
)
from headrace.engine.backends.cuda.kernels.rows import as_rows
from headrace.engine.backends.cuda.staging import StateTables
from headrace.engine.backends.layers import SelectiveScan


def selective_scan(
    x: Tensor,
    steps: Tensor,
    scan: SelectiveScan,
    states: Tensor,
    tables: StateTables,
    dtype: torch.dtype,
) -> Tensor:
    check_fit(x, scan.inputs, states, scan.state_size)
    if steps.shape != (len(x), scan.heads):
        raise ValueError(f"the steps {tuple(steps.shape)} do not fit {scan.heads} heads")
    x, steps, out = as_rows(x), as_rows(steps), x.new_empty(len(x), scan.outputs, dtype=dtype)
    launch(
        _scan_kernel,
        (triton.cdiv(scan.head_dim, MATRIX_ROWS), scan.heads, len(tables.sequences)),
        out,
        x,
        x.stride(0),
        steps,
        steps.stride(0),
        states,
        states.stride(0),
        *tables,
        scan.decay_rate,
        scan.step_bias,
        scan.skip,
        *map(float, scan.step_limits),
        HEADS=scan.heads,
        SIZE=scan.head_dim,
        GROUPS=scan.groups,
        STATE=scan.state_dim,
        PADDED=triton.next_power_of_2(scan.state_dim),
        ROWS=MATRIX_ROWS,
        num_warps=1,
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def _scan_kernel(
    out: tl.tensor,
    inputs: tl.tensor,
    stride: tl.tensor,
    steps: tl.tensor,
    step_stride: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.tensor,
    sequences: tl.tensor,
    saves: tl.tensor,
    decay_rate: tl.tensor,
    step_bias: tl.tensor,
    skips: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    STATE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes `ROWS` of one head's matrix [head_dim, state_dim] through one sequence."""
    first, end, slot, resumes = load_sequence(sequences, tl.program_id(2))
    if first == end:
        return
    head, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED)[None, :]
    is_row, is_dim = rows < SIZE, dims < STATE
    outputs, inside = head * SIZE + rows, is_row[:, None] & is_dim
    shared = inputs + HEADS * SIZE + head // (HEADS // GROUPS) * STATE + dims
    cells = states + outputs[:, None] * STATE + dims
    rate, bias, skip = tl.load(decay_rate + head), tl.load(step_bias + head), tl.load(skips + head)
    stored = is_row[:, None] & (dims < STATE * resumes)
    state = tl.load(cells + slot.to(tl.int64) * slot_stride, mask=stored, other=0.0)
    for token in tl.range(first, end, num_stages=4):
        row = tl.cast(token, tl.int64)
        x = tl.load(inputs + row * stride + outputs, mask=is_row, other=0.0).to(tl.float32)
        b = tl.load(shared + row * stride, mask=is_dim, other=0.0).to(tl.float32)
        c = tl.load(shared + row * stride + GROUPS * STATE, mask=is_dim, other=0.0).to(tl.float32)
        step = softplus(tl.load(steps + row * step_stride + head).to(tl.float32) + bias)
        step = tl.where(step < least_step, least_step, tl.where(step > most_step, most_step, step))

        state = tl.fma((step * x)[:, None], b, state * tl.exp(-rate * step))
        y = tl.fma(skip, x, tl.sum(state * c, 1))
        tl.store(out + row * (HEADS * SIZE) + outputs, y.to(out.dtype.element_ty), mask=is_row)
        save = tl.load(saves + token)
        if save >= 0:
            tl.store(cells + save.to(tl.int64) * slot_stride, state, mask=inside)
    tl.store(cells + slot.to(tl.int64) * slot_stride, state, mask=inside)

# mypy: disable-error-code="untyped-decorator"
"""What the recurrent layers' kernels share.

They take one token after another, for prompts and decodes alike. Every batch runs the same
compiled kernel, so neither chunking nor neighbours change a bit. Each part of a state belongs to
one program, which can therefore update it in place. Rows of padding get arbitrary results.
"""

import triton
import triton.language as tl
from torch import Tensor

MATRIX_ROWS = 8  # of a head, for one program of one warp; the fastest for delta layers on an H100


def check_fit(x: Tensor, inputs: int, states: Tensor, state_size: int) -> None:
    """The kernels trust these shapes, and a wrong one would write outside a tensor."""
    if x.shape[1] != inputs or states.shape[1] < state_size or states.stride(1) != 1:
        raise ValueError(
            f"a layer of {inputs} inputs and {state_size} floats of state does not fit its input"
            f" {tuple(x.shape)} or its states {tuple(states.shape)}"
        )


@triton.jit
def load_sequence(sequences: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its first token, the one after its last, its slot, and 1 if that holds a state yet."""
    record = sequences + 4 * index
    return tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away the tiny steps of the heads that remember longest.
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))

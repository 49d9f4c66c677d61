"""Kernels with faults on purpose, to show that each check of a binary or a launch notices one."""

import json

import torch
import triton
import triton.language as tl

from tests.backends.cuda_offline.driver import facts_of, launch_on_a_stand_in


@triton.jit
def _product(x, out, M: tl.constexpr, N: tl.constexpr, STEP: tl.constexpr):
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, 64)
    total = tl.zeros([M, N], tl.float32)
    for start in range(0, 4096, 64):
        a = tl.load(x + (m * 4096 + start + k[None, :]) * STEP)
        total = tl.dot(a, tl.load(x + (start + k[:, None]) * N + n), total)
    tl.store(out + m * N + n, total)


def main():
    launch_on_a_stand_in(90)
    x, out, found = torch.zeros(16, dtype=torch.bfloat16), torch.zeros(16), {}
    for name, sizes in {
        "sound": (64, 64, 1),
        "spilling": (128, 256, 1),
        "strided": (64, 64, 17),
        "few rows": (16, 64, 1),
    }.items():
        found[name] = facts_of(_product[1,](x, out, *sizes))
    found["deep"] = facts_of(_product[1,](x, out, 64, 64, 1, num_stages=16))
    for name, launch in {
        "grid": lambda: _product[1, 65536](x, out, 64, 64, 1),
        "count": lambda: _product[1,](x, 64, 64, 1),
        "type": lambda: _product[1,](out.numpy(), out, 64, 64, 1),
    }.items():
        try:
            launch()
        except Exception as error:
            found[name] = f"{type(error).__name__}: {error}"
    print(json.dumps(found))


if __name__ == "__main__":
    main()

"""Chooses the fastest instruction set whose kernels prove right on this machine."""

import os
from typing import Literal

import torch

from headrace.engine.backends.base import Backend
from headrace.engine.backends.cpu import _native
from headrace.engine.backends.cpu.backend import CpuBackend
from headrace.engine.backends.cpu.reference_int8 import Int8ReferenceBackend
from headrace.engine.backends.cpu.self_check import first_disagreement
from headrace.engine.backends.reference.backend import ReferenceBackend
from headrace.engine.errors import StartupError

ISA_VARIABLE = "HEADRACE_CPU_ISA"
THREADING_VARIABLE = "HEADRACE_CPU_THREADING"
_THREADINGS = ["openmp", "pool"] if _native.HAS_OPENMP else ["pool"]


def create_backend(
    dtype: torch.dtype, threads: int, quantization: Literal["int8"] | None
) -> Backend:
    oracle = Int8ReferenceBackend if quantization else ReferenceBackend
    warnings = []
    if dtype == torch.float16:  # the same memory and speed, which is what it is chosen for
        dtype = torch.bfloat16
        warnings.append("the cpu backend has no float16, and runs in bfloat16")
    openmp = _candidates(THREADING_VARIABLE, _THREADINGS)[0] == "openmp"
    for instruction_set in _candidates(ISA_VARIABLE, _native.instruction_sets()):
        backend = CpuBackend(dtype, instruction_set, threads, quantization, openmp)
        wrong = first_disagreement(backend, oracle(backend.device, dtype))
        if wrong is None:
            backend.warnings = tuple(warnings)
            return backend
        warnings.append(f"the {instruction_set} kernels failed their self-check in {wrong}")
    raise StartupError(f"{'; '.join(warnings)}: use backend reference")


def _candidates(variable: str, supported: list[str]) -> list[str]:
    """All that are supported, the best first, unless the environment variable names one."""
    wanted = os.environ.get(variable) or "auto"
    if wanted == "auto":
        return supported
    if wanted not in supported:
        choices = ", ".join(["auto", *supported])
        raise StartupError(f"{variable} must be one of {choices} here, not {wanted!r}")
    return [wanted]

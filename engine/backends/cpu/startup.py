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


def create_backend(
    dtype: torch.dtype, threads: int, quantization: Literal["int8"] | None
) -> Backend:
    oracle = Int8ReferenceBackend if quantization else ReferenceBackend
    warnings = []
    if dtype == torch.float16:  # the same memory and speed, which is what it is chosen for
        dtype = torch.bfloat16
        warnings.append("the cpu backend has no float16, and runs in bfloat16")
    if threads > 1 and not _native.THREADED:
        warnings.append("the native kernels were built without OpenMP, and run on one thread")
    for instruction_set in _candidates():
        backend = CpuBackend(dtype, instruction_set, threads, quantization)
        wrong = first_disagreement(backend, oracle(backend.device, dtype))
        if wrong is None:
            backend.warnings = tuple(warnings)
            return backend
        warnings.append(f"the {instruction_set} kernels failed their self-check in {wrong}")
    raise StartupError(f"{'; '.join(warnings)}: use backend reference")


def _candidates() -> list[str]:
    supported, wanted = _native.instruction_sets(), os.environ.get(ISA_VARIABLE) or "auto"
    if wanted == "auto":
        return supported
    if wanted not in supported:
        choices = ", ".join(["auto", *supported])
        raise StartupError(f"{ISA_VARIABLE} must be one of {choices} here, not {wanted!r}")
    return [wanted]

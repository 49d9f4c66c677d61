"""Builds the Triton backend and proves it on this device, or falls back to the reference."""

import logging

import torch

from headrace.engine.backends.base import Backend
from headrace.engine.backends.cuda.memory import GpuReferenceBackend
from headrace.engine.backends.cuda.self_check import check_against_reference
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions

logger = logging.getLogger("headrace")


def create_backend(device: torch.device, dtype: torch.dtype, options: EngineOptions) -> Backend:
    if options.quantization:
        raise StartupError(f"the cuda backend has no {options.quantization} quantization")
    try:
        from headrace.engine.backends.cuda.backend import (
            CudaBackend,  # imports Triton, which may be absent
        )

        backend = CudaBackend(device, dtype, options)
        check_against_reference(backend)
    except Exception as error:  # Triton and the compilers that it runs fail in many ways
        logger.warning("The cuda backend failed its start-up check", exc_info=error)
        return _fall_back(device, dtype, options, error)
    return backend


def _fall_back(
    device: torch.device, dtype: torch.dtype, options: EngineOptions, error: Exception
) -> Backend:
    # A compile error quotes the kernel's source; the traceback in the log has all of it.
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    try:
        torch.ones(1, device=device).sum().item()
    except RuntimeError:  # a fault in a kernel spoils the process's CUDA context for good
        raise StartupError(
            f"the cuda backend's start-up check left {device} unusable ({cause}):"
            " choose the reference backend"
        ) from error
    backend = GpuReferenceBackend(device, dtype, options)
    lost = "far slower and not batch-invariant" if options.batch_invariant else "far slower"
    backend.warnings = (
        f"THE CUDA BACKEND FAILED ITS START-UP CHECK ({cause});"
        f" running on the reference backend, which is {lost}",
    )
    return backend

"""Chooses the device, the number type and the fastest backend that works there."""

import torch

from headrace.engine.backends.base import Backend
from headrace.engine.backends.cpu.threads import default_threads
from headrace.engine.backends.reference.backend import ReferenceBackend
from headrace.engine.backends.reference.fp8 import Fp8ReferenceBackend
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions


def select_device(options: EngineOptions) -> tuple[torch.device, torch.dtype]:
    implied = options.device == "auto" and options.backend in ("cpu", "cuda")
    device = _find_device(options.backend if implied else options.device)
    if options.backend not in ("auto", "reference", device.type):
        raise StartupError(f"the {options.backend} backend cannot run on device {options.device}")
    return device, torch.bfloat16 if options.dtype == "auto" else getattr(torch, options.dtype)


def select_backend(options: EngineOptions) -> Backend:
    device, dtype = select_device(options)
    threads = options.threads or default_threads()
    torch.set_num_threads(threads)

    name = device.type if options.backend == "auto" else options.backend
    if name == "cpu":
        return _cpu_backend(dtype, threads, options)
    if options.quantization == "int8":
        raise StartupError(f"quantization int8 needs the cpu backend, not the {name} backend")
    if name == "cuda":
        from headrace.engine.backends.cuda.startup import create_backend

        return create_backend(device, dtype, options)
    if device.type == "cuda":
        from headrace.engine.backends.cuda.memory import GpuReferenceBackend

        return GpuReferenceBackend(device, dtype, options)
    if options.quantization or options.kv_cache_dtype == "fp8":
        return Fp8ReferenceBackend(device, dtype, options)
    return ReferenceBackend(device, dtype)


def _cpu_backend(dtype: torch.dtype, threads: int, options: EngineOptions) -> Backend:
    if options.quantization == "fp8" or options.kv_cache_dtype == "fp8":
        raise StartupError("fp8 needs a GPU, or the reference backend; on a CPU, int8 is faster")
    try:
        from headrace.engine.backends.cpu.startup import create_backend
    except ImportError as error:
        cause = f"the native CPU kernels are missing; reinstall with a C++ compiler ({error})"
        if options.backend == "cpu":
            raise StartupError(cause) from error
        if options.quantization:
            raise StartupError(f"no quantization {options.quantization}: {cause}") from error
        backend = ReferenceBackend(torch.device("cpu"), dtype)
        backend.warnings = (f"running on the slow reference backend: {cause}",)
        return backend
    return create_backend(dtype, threads, options.quantization)


def _find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise StartupError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    index, present = int(number or 0), torch.cuda.device_count()
    if index >= present:
        raise StartupError(f"device {name} was asked for, but torch sees {present} CUDA devices")
    return torch.device("cuda", index)

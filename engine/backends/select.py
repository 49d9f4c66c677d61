"""Chooses the device, the number type and the fastest backend that works there."""

import torch

from engine.backends.base import Backend
from engine.backends.reference import ReferenceBackend
from engine.errors import StartupError
from engine.options import EngineOptions


def select_backend(options: EngineOptions) -> Backend:
    device = _select_device(options.device)
    dtype = torch.bfloat16 if options.dtype == "auto" else getattr(torch, options.dtype)
    if options.threads:
        torch.set_num_threads(options.threads)
    if options.quantization:
        raise StartupError("the reference backend has no quantization")
    return ReferenceBackend(device, dtype)


def _select_device(name: str) -> torch.device:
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

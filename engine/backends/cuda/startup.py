"""Builds the Triton backend and proves each part on this device.

A part that fails steps down only where that costs nothing but speed. Otherwise the start ends.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from headrace.engine.backends.base import Backend
from headrace.engine.backends.cuda import self_check
from headrace.engine.backends.cuda.paths import Paths, describe, uses_fp8
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions

if TYPE_CHECKING:
    from headrace.engine.backends.cuda.backend import CudaBackend

logger = logging.getLogger("headrace")

_LEAST_CAPABILITY, _FP8_CAPABILITY = (8, 0), (8, 9)
_WITH_CUBLAS = "--no-batch-invariant takes cuBLAS instead, whose answers depend on the load"
_WITHOUT_TRITON = (
    "--backend reference runs without it, far slower and with answers that depend on the load"
)
# For each field of `Paths`: the ways from best to worst, and what it means to be left with one.
_STEPS_DOWN = {
    "sampler": {"shared": "", "by row": "each row is sampled by one program, which is slower"},
    "kernels": {"tuned": "", "one tile": "the kernels run on one tile, which is slower"},
    "graphs": {
        "mixed": "",
        "decode": "only the layers of decode steps replay graphs",
        "none": "no step replays a graph",
    },
}


def create_backend(device: torch.device, dtype: torch.dtype, options: EngineOptions) -> Backend:
    _check_options(device, options)
    ladder = _Ladder(device, dtype, options)
    proven = build_backend(device, dtype, options, ladder.settle())
    proven.warnings, proven.checks_shapes = tuple(ladder.warnings), True
    _read_saved_tiles(proven)
    return proven


def build_backend(
    device: torch.device, dtype: torch.dtype, options: EngineOptions, paths: Paths
) -> "CudaBackend":
    """With no check. Triton is imported only here, since it may be absent."""
    from headrace.engine.backends.cuda.backend import CudaBackend
    from headrace.engine.backends.cuda.fp8 import Fp8Backend
    from headrace.engine.backends.cuda.invariant import InvariantBackend

    if paths.kernels == "cublas":
        return CudaBackend(device, dtype, options, paths)
    kind = Fp8Backend if options.quantization else InvariantBackend
    return kind(device, dtype, options, paths)


class _Ladder:
    """Checks one part at a time, each on top of those already settled."""

    def __init__(self, device: torch.device, dtype: torch.dtype, options: EngineOptions) -> None:
        self._device, self._dtype = device, dtype
        self._options = replace(options, **self_check.LIMITS)  # type: ignore[arg-type]
        self.warnings: list[str] = []

    def settle(self) -> Paths:
        asked = Paths.asked_for(self._options)
        self._check_triton(asked)
        paths = self._first_that_works(
            replace(asked, graphs="none"), "sampler", self._check_sampler
        )
        paths = self._first_that_works(paths, "kernels", self._check_kernels)
        if asked.graphs == "none":
            return paths
        return self._first_that_works(
            replace(paths, graphs=asked.graphs), "graphs", self._check_graphs
        )

    def _first_that_works(self, paths: Paths, part: str, check: Callable[[Paths], None]) -> Paths:
        ways, failures = self._ways(paths, part), []
        for way in ways:
            candidate = replace(paths, **{part: way})  # type: ignore[arg-type]
            try:
                check(candidate)
            except Exception as error:
                logger.warning("The start-up check failed for %s: %s", part, way, exc_info=error)
                self._check_device(part, error)
                failures.append(error)
                continue
            if failures:
                loss = _STEPS_DOWN[part][way]
                self.warnings.append(f"{_failure(part, failures[-1])}: {loss}")
            return candidate
        has_cublas = part == "kernels" and paths.kernels != "cublas" and not uses_fp8(self._options)
        advice = _WITH_CUBLAS if has_cublas else _WITHOUT_TRITON
        raise StartupError(f"{_failure(part, failures[-1])}. {advice}") from failures[-1]

    def _ways(self, paths: Paths, part: str) -> Sequence[str]:
        first, ways = getattr(paths, part), list(_STEPS_DOWN[part])
        return ways[ways.index(first) :] if first in ways else [first]

    def _build(self, paths: Paths) -> "CudaBackend":
        return build_backend(self._device, self._dtype, self._options, paths)

    def _check_triton(self, paths: Paths) -> None:
        """First, so that no part is blamed for a missing package, C compiler or driver."""
        try:
            self._build(paths).activate(torch.ones(1, 1, device=self._device), "relu2")
        except Exception as error:  # Triton and the compilers that it runs fail in many ways
            logger.warning("Triton could not run a kernel", exc_info=error)
            raise StartupError(
                f"the cuda backend needs Triton and a C compiler, and no kernel runs here"
                f" ({describe(error)}). {_WITHOUT_TRITON}"
            ) from error

    def _check_sampler(self, paths: Paths) -> None:
        self_check.check_sampling(self._build(paths).sample, self._device)

    def _check_kernels(self, paths: Paths) -> None:
        backend = self._build(paths)
        self._eager = self_check.run_layer(backend)
        self_check.check_against_reference(self._eager, self._dtype, self._options)
        if paths.kernels != "cublas":
            self_check.check_same_answer(backend)

    def _check_graphs(self, paths: Paths) -> None:
        if paths.graphs == "none":
            return
        backend = self._build(paths)
        replayed = self_check.run_layer(backend)
        if paths.kernels == "cublas":
            self_check.check_against_reference(replayed, self._dtype, self._options)
        else:
            self_check.check_equal(
                replayed, self._eager, "a graph's logits differ from its kernels'"
            )
        if paths.graphs == "mixed":
            self_check.check_sampling(backend.compile_draw(torch.clone), self._device)
        if backend.warnings:  # a graph could not be recorded
            raise self_check.MismatchError(backend.warnings[0])

    def _check_device(self, part: str, error: Exception) -> None:
        try:
            torch.ones(1, device=self._device).sum().item()
        except RuntimeError:  # a fault in a kernel spoils the process's CUDA context for good
            advice = {"graphs": "--enforce-eager runs without them", "kernels": _WITH_CUBLAS}
            raise StartupError(
                f"{_failure(part, error)}, and left {self._device} unusable."
                f" {advice.get(part, _WITHOUT_TRITON)}"
            ) from error


def _failure(part: str, error: Exception) -> str:
    return f"the start-up check of the cuda backend's {part} failed ({describe(error)})"


def _check_options(device: torch.device, options: EngineOptions) -> None:
    if options.quantization not in (None, "fp8"):
        raise StartupError(f"the cuda backend has no {options.quantization} quantization")
    if device.type != "cuda":
        return
    capability = torch.cuda.get_device_capability(device)
    card = f"{device} is sm_{capability[0]}{capability[1]}"
    if capability < _LEAST_CAPABILITY:
        raise StartupError(f"the cuda backend needs sm_80 or later, and {card}. {_WITHOUT_TRITON}")
    if uses_fp8(options) and capability < _FP8_CAPABILITY:
        raise StartupError(f"fp8 needs sm_89 or later, and {card}")


def _read_saved_tiles(backend: "CudaBackend") -> None:
    from headrace.engine.backends.cuda.invariant import InvariantBackend
    from headrace.engine.backends.cuda.saved_tiles import SavedTiles, tiles_path

    if isinstance(backend, InvariantBackend):
        try:
            backend.tiles.saved = SavedTiles.read(tiles_path(backend.device))
        except ValueError as error:
            backend.warn(f"{error}: the shipped tiles are used")

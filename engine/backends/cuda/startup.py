"""Builds the Triton backend and proves each part on this device, stepping down where one fails."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from headrace.engine.backends.base import Backend
from headrace.engine.backends.cuda import self_check
from headrace.engine.backends.cuda.memory import GpuReferenceBackend
from headrace.engine.backends.cuda.paths import Paths, describe, uses_fp8
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions

if TYPE_CHECKING:
    from headrace.engine.backends.cuda.backend import CudaBackend

logger = logging.getLogger("headrace")

_FP8_CAPABILITY = (8, 9)
# For each field of `Paths`: the ways from best to worst, and what it means to be left with one.
_STEPS_DOWN = {
    "sampler": {"shared": "", "by row": "each row is sampled by one program, which is slower"},
    "kernels": {
        "tuned": "",
        "one tile": "the kernels run on one tile, which is slower",
        "cublas": "running on cuBLAS, so THE ANSWER MAY DEPEND ON THE LOAD",
    },
    "graphs": {
        "mixed": "",
        "decode": "only the layers of decode steps replay graphs",
        "none": "no step replays a graph",
    },
}


def create_backend(device: torch.device, dtype: torch.dtype, options: EngineOptions) -> Backend:
    _check_options(device, options)
    ladder = _Ladder(device, dtype, options)
    try:
        paths = ladder.settle()
    except StartupError:
        raise
    except Exception as error:  # Triton and the compilers that it runs fail in many ways
        backend = GpuReferenceBackend(device, dtype, options)
        lost = "far slower and not batch-invariant" if options.batch_invariant else "far slower"
        backend.warnings = (
            f"THE CUDA BACKEND FAILED ITS START-UP CHECK ({describe(error)});"
            f" running on the reference backend, which is {lost}",
        )
        return backend
    proven = build_backend(device, dtype, options, paths)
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
                self._check_device(error)
                failures.append(error)
                continue
            if failures:
                loss = _STEPS_DOWN[part][way]
                self.warnings.append(f"a start-up check failed ({describe(failures[-1])}): {loss}")
            return candidate
        raise failures[-1]

    def _ways(self, paths: Paths, part: str) -> Sequence[str]:
        ways = [w for w in _STEPS_DOWN[part] if w != "cublas" or not uses_fp8(self._options)]
        return ways[ways.index(getattr(paths, part)) :]

    def _build(self, paths: Paths) -> "CudaBackend":
        return build_backend(self._device, self._dtype, self._options, paths)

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

    def _check_device(self, error: Exception) -> None:
        try:
            torch.ones(1, device=self._device).sum().item()
        except RuntimeError:  # a fault in a kernel spoils the process's CUDA context for good
            raise StartupError(
                f"the cuda backend's start-up check left {self._device} unusable"
                f" ({describe(error)}): try --no-batch-invariant, or the reference backend"
            ) from error


def _check_options(device: torch.device, options: EngineOptions) -> None:
    if options.quantization not in (None, "fp8"):
        raise StartupError(f"the cuda backend has no {options.quantization} quantization")
    if uses_fp8(options) and device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < _FP8_CAPABILITY:
            raise StartupError(f"fp8 needs sm_89 or later, and {device} is sm_{major}{minor}")


def _read_saved_tiles(backend: "CudaBackend") -> None:
    from headrace.engine.backends.cuda.invariant import InvariantBackend
    from headrace.engine.backends.cuda.saved_tiles import SavedTiles, tiles_path

    if isinstance(backend, InvariantBackend):
        try:
            backend.tiles.saved = SavedTiles.read(tiles_path(backend.device))
        except ValueError as error:
            backend.warn(f"{error}: the shipped tiles are used")

"""Decode and prefill rates on a GPU, as shares of its limits and beside transformers.

python -m benchmarks.gpu [--shapes llama-3.1-8b] [--no-batch-invariant] [--quantization fp8]
"""

import argparse
import gc
import random
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from benchmarks.gpu_contestants import Generate, Shape, continuous_batching, headrace
from headrace.engine.backends.base import Backend
from headrace.engine.backends.select import select_backend
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions

_TRANSFORMERS_SECONDS = 75  # for each shape, which keeps `make gpu-check` within its time
_BYTES = 2  # of a bfloat16


@dataclass(frozen=True)
class Workload:
    """Prefill if each prompt gets one new token, and otherwise decode."""

    batch: int
    prompt: int
    new_tokens: int

    def __str__(self) -> str:
        if self.new_tokens == 1:
            return f"prefill, {self.batch} x {self.prompt}"
        return f"decode, batch {self.batch}"

    def measure(self, generate: Generate, vocab: int) -> float:
        """Tokens per second, after a warm-up on other prompts, so that no cache helps."""
        for _ in range(2):
            prompts = [random.choices(range(vocab), k=self.prompt) for _ in range(self.batch)]
            started = time.perf_counter()
            times = generate(prompts, self.new_tokens)
        if any(len(own) != self.new_tokens for own in times):
            raise RuntimeError("a sequence ended early")
        all_decoding, first_done = max(own[0] for own in times), min(own[-1] for own in times)
        if self.new_tokens == 1:
            return self.batch * self.prompt / (all_decoding - started)
        if first_done <= all_decoding:
            raise RuntimeError(f"{self.batch} sequences never ran at once")
        tokens = sum(all_decoding < moment <= first_done for own in times for moment in own)
        return tokens / (first_done - all_decoding)

    def needs(self, shape: Shape) -> tuple[float, float]:
        """The least bytes read and floating-point operations for one token."""
        head = shape.vocab * shape.hidden
        weights = _BYTES * (shape.body_parameters + head)
        if self.new_tokens == 1:
            attention = 4 * shape.layers * shape.hidden * self.prompt / 2
            return weights / (self.batch * self.prompt), 2 * shape.body_parameters + attention
        keys = shape.layers * (self.prompt + self.new_tokens / 2)
        read = weights / self.batch + 2 * _BYTES * shape.kv_width * keys
        return read, 2 * (shape.body_parameters + head) + 4 * shape.hidden * keys


_FULL = (*(Workload(batch, 64, 96) for batch in (1, 32, 256)), Workload(8, 2048, 1))
_BRIEF = (*(Workload(batch, 8, 24) for batch in (1, 2, 4)), Workload(2, 64, 1))
SHAPES = {
    "llama-3.2-1b": (Shape(16, 2048, 8192, 32, 8, 128_256, tied=True), _FULL),
    "llama-3.1-8b": (Shape(32, 4096, 14336, 32, 8, 128_256, tied=False), _FULL),
    "tiny": (Shape(2, 64, 128, 4, 2, 512, tied=True), _BRIEF),  # to try this script on a CPU
}


def measure_limits(device: torch.device) -> tuple[float, float]:
    """Bytes and bfloat16 operations per second: the best that plain torch reaches."""
    side = 8192 if device.type == "cuda" else 256

    def seconds(work: Callable[[], object]) -> float:
        best = float("inf")
        for _ in range(5):
            torch.get_device_module(device).synchronize(device)
            started = time.perf_counter()
            for _ in range(10):
                work()
            torch.get_device_module(device).synchronize(device)
            best = min(best, (time.perf_counter() - started) / 10)
        return best

    source, target = torch.randn(2, 4 * side * side, device=device)
    copying, reading = seconds(lambda: target.copy_(source)), seconds(source.sum)
    a, b = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
    return source.nbytes / min(copying / 2, reading), 2 * side**3 / seconds(lambda: a @ b.T)


def compare(name: str, backend: Backend, limits: tuple[float, float], **options: object) -> None:
    shape, workloads = SHAPES[name]
    room = 2 * max(work.batch * (work.prompt + work.new_tokens + 16) for work in workloads)
    with headrace(shape, backend, kv_cache_tokens=room, **options) as generate:
        rates = [work.measure(generate, shape.vocab) for work in workloads]
    del generate
    _release_memory()
    rival = continuous_batching(shape, backend.device, _TRANSFORMERS_SECONDS)
    rival_rates = _measure_rival(rival, workloads, shape.vocab)
    _release_memory()

    print(f"\n{name:<20}  tokens/s  bandwidth  matmul  transformers   ratio")
    for work, rate in zip(workloads, rates, strict=True):
        read, operations = work.needs(shape)
        shares = f"{rate * read / limits[0]:>11.2f}{rate * operations / limits[1]:>8.2f}"
        other = rival_rates.get(work)
        beside = f"{other:>14.0f}{rate / other:>7.2f}x" if other else f"{'-':>14}{'-':>8}"
        print(f"{work!s:<20}{rate:>10.0f}{shares}{beside}", flush=True)


def _measure_rival(
    rival: AbstractContextManager[Generate], workloads: tuple[Workload, ...], vocab: int
) -> dict[Workload, float]:
    """As many workloads as it manages: its failure should not cost the engine's figures."""
    rates = {}
    try:
        with rival as generate:
            for work in workloads:
                try:
                    rates[work] = work.measure(generate, vocab)
                except RuntimeError as error:
                    print(f"transformers gave no figure for {work}: {error}")
    except Exception as error:
        print(f"transformers stopped: {type(error).__name__}: {error}")
    return rates


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:2])
    parser.add_argument("--batch-invariant", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--quantization", choices=["fp8"])
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--enforce-eager", action="store_true")
    arguments = parser.parse_args()
    names = ("batch_invariant", "enforce_eager", "quantization", "kv_cache_dtype")
    options = {name: getattr(arguments, name) for name in names}
    try:
        backend = select_backend(
            EngineOptions(device=arguments.device, dtype="bfloat16", **options)
        )
    except StartupError as error:
        sys.exit(str(error))
    device = backend.device
    if device.type == "cuda":
        if backend.name != "cuda":
            sys.exit("\n".join(backend.warnings))
        torch.cuda.set_device(device)
    limits = measure_limits(device)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{hardware}: {limits[0] / 1e9:.0f} GB/s, {limits[1] / 1e12:.1f} TFLOP/s in bfloat16")
    for name in arguments.shapes:
        compare(name, backend, limits, **options)
    for warning in backend.warnings:
        print(f"warning: {warning}")


if __name__ == "__main__":
    main()

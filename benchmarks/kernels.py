"""Times whole steps of the native CPU kernels on random weights of a real model's shape.

    python -m benchmarks.kernels [STEP ...] [--shape 1.7b] [--quantization int8]

A step is SEQUENCES x NEW_TOKENS @ CONTEXT, with +SHARED for a common prefix: 8x1@64+1024.
GB/s counts the weights and each cached token once. HEADRACE_CPU_ISA picks the instruction set.
"""

import argparse
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from headrace.engine.backends.batch import Batch, simple_batch
from headrace.engine.backends.cpu.backend import CpuBackend
from headrace.engine.backends.layers import Attention, Linear, Norm, Rope
from headrace.engine.backends.operations import Operations, StagedBatch
from headrace.engine.backends.sampling import SampleRow, SamplingBatch
from headrace.engine.backends.select import select_backend
from headrace.engine.cache.specs import PagedKV
from headrace.engine.options import EngineOptions

BLOCK = 16
STEPS = ("1x1@192", "1x2@192", "1x4@192", "1x8@192", "16x1@192", "4x1@1040", "8x1@64+1024")
STEPS_OF_PREFILL = ("1x128@0", "1x512@512")


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp: int
    head_dim: int = 64
    vocabulary: int = 49152

    @property
    def qkv(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def body(self) -> int:
        return self.layers * self.width * (self.qkv + self.heads * self.head_dim + 3 * self.mlp)


SHAPES = {
    "135m": Shape(30, 576, 9, 3, 1536),
    "360m": Shape(32, 960, 15, 5, 2560),
    "qwen-0.5b": Shape(24, 896, 14, 2, 4864, vocabulary=151936),
    "1.7b": Shape(24, 2048, 32, 32, 8192),
}


@dataclass(frozen=True)
class Step:
    sequences: int
    new: int
    context: int
    shared: int

    @classmethod
    def parse(cls, text: str) -> "Step":
        if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)@(\d+)(?:\+(\d+))?", text)):
            raise SystemExit(f"a step looks like 16x1@192 or 8x1@64+1024, not {text}")
        return cls(*map(int, match.groups(default="0")))

    def batch(self) -> Batch:
        common, start = self.shared // BLOCK, self.shared + self.context
        own = -(-(start + self.new) // BLOCK) - common
        firsts = range(common, common + own * self.sequences, own)
        tables = [[*range(common), *range(first, first + own)] for first in firsts]
        return simple_batch([(list(range(self.new)), start, table) for table in tables], BLOCK)


class RandomModel:
    def __init__(self, ops: CpuBackend, shape: Shape, blocks: int) -> None:
        self.ops, self.shape = ops, shape
        noise: torch.Tensor = (torch.randn(1 << 20) / shape.width**0.5).bfloat16()

        def weight(outputs: int, inputs: int = shape.width) -> torch.Tensor:
            size = outputs * inputs
            return noise.repeat(size // len(noise) + 1)[:size].view(outputs, inputs)

        qkv, out = weight(shape.qkv), weight(shape.width, shape.heads * shape.head_dim)
        up, down = weight(shape.mlp), weight(shape.width, shape.mlp)
        self.layers: list[tuple[Linear, ...]] = [
            (ops.pack(qkv), ops.pack(out), ops.pack_gated(up, up, "silu"), ops.pack(down))
            for _ in range(shape.layers)
        ]
        self.table = ops.pack(weight(shape.vocabulary), lookup=True)
        layout = ops.plan_cache([PagedKV(shape.kv_heads, shape.head_dim)] * shape.layers)
        self.cache = ops.allocate_cache(layout, blocks, BLOCK)
        self.stack = ops.compile(self._run_layers)
        # Memory that was never written reads as one page of zeros, which is too fast to be true.
        self.step(Step(1, BLOCK, 0, 0).batch(), [])
        self.cache.copy_blocks([0] * blocks, range(blocks))

    def step(self, batch: Batch, rows: list[SampleRow]) -> float:
        """Returns the seconds spent sampling."""
        staged = self.ops.stage(batch)
        hidden = self.stack(self.ops.embed(self.table, staged.token_ids), staged)
        if not rows:
            return 0
        logits = self.ops.logits(hidden[: len(rows)], self.table)
        start = time.perf_counter()
        self.ops.sample(logits, SamplingBatch.of(rows))
        return time.perf_counter() - start

    def _run_layers(
        self, ops: Operations, residual: torch.Tensor, batch: StagedBatch
    ) -> torch.Tensor:
        shape = self.shape
        norm = Norm(torch.ones(shape.width), 1e-5)
        rope = Rope(0.7 ** torch.arange(shape.head_dim // 2, dtype=torch.float64))
        spec = Attention(shape.heads, shape.kv_heads, shape.head_dim, shape.head_dim**-0.5, rope)
        keys = shape.heads * shape.head_dim  # where they start
        values = keys + shape.kv_heads * shape.head_dim
        for index, (qkv, out, gate_up, down) in enumerate(self.layers):
            x, cache = ops.linear(ops.norm(residual, norm), qkv), self.cache.layer(index)
            new = ops.columns(x, keys, values), ops.columns(x, values, shape.qkv)
            x = ops.columns(x, 0, keys)
            ops.store(*new, spec, cache, batch)
            residual = ops.add(residual, ops.linear(ops.attend(x, spec, cache, batch), out))
            x = ops.gated_linear(ops.norm(residual, norm), gate_up)
            residual = ops.add(residual, ops.linear(x, down))
        return ops.norm(residual, norm)


def timings(
    model: RandomModel, batch: Batch, rows: list[SampleRow], seconds: float
) -> Iterator[dict[str, float]]:
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        model.ops.machine.take_profile()
        sampling = model.step(batch, rows)
        total = time.perf_counter() - start
        yield {"step": total, **model.ops.machine.take_profile(), "sample": sampling}


def measure(model: RandomModel, step: Step, options: argparse.Namespace) -> dict[str, float]:
    shape, tokens = model.shape, step.sequences * step.new
    sampled = tokens if step.new <= 8 else step.sequences  # a short run is a draft to check
    nucleus = {"temperature": 0.8, "top_p": 0.95, "top_logprobs": 5} if options.nucleus else {}
    rows = [SampleRow(source, 0.5, **nucleus) for source in range(sampled)]  # type: ignore[arg-type]
    runs = sorted(timings(model, step.batch(), rows, options.seconds), key=lambda run: run["step"])
    run = runs[0 if options.fastest else (len(runs) - 1) // 2]

    head = shape.vocabulary * shape.width
    seen = step.shared + step.context + (step.new + 1) / 2
    attention = 2 * shape.layers * shape.heads * shape.head_dim * seen
    flops = 2 * (tokens * (shape.body + attention) + sampled * head)
    cached = step.shared + step.sequences * (step.context + step.new)
    read = (shape.body + head) * (1 if options.quantization else model.ops.dtype.itemsize)
    read += cached * model.cache.layout.token_bytes
    rates = {"GB/s": read / run["step"] / 1e9, "GFLOP/s": flops / run["step"] / 1e9}
    return {name: seconds * 1e3 for name, seconds in run.items()} | rates


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("steps", nargs="*", default=STEPS + STEPS_OF_PREFILL)
    parser.add_argument("--shape", choices=SHAPES, default="135m")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--nucleus", action="store_true", help="top-p 0.95 with 5 logprobs")
    parser.add_argument("--seconds", type=float, default=2, help="for each step")
    parser.add_argument("--fastest", action="store_true", help="not the median: for a busy machine")
    options = parser.parse_args()
    steps = {text: Step.parse(text) for text in options.steps}
    chosen = {name: getattr(options, name) for name in ("dtype", "quantization", "threads")}
    ops = select_backend(EngineOptions(backend="cpu", **chosen))
    assert isinstance(ops, CpuBackend)
    blocks = max(int(step.batch().block_tables.max()) + 1 for step in steps.values())
    model = RandomModel(ops, SHAPES[options.shape], blocks)

    print(f"{ops.instruction_set}, {torch.get_num_threads()} threads; milliseconds")
    for index, (text, step) in enumerate(steps.items()):
        figures = measure(model, step, options)
        if index == 0:
            print(" " * 14 + "".join(f"{name:>9}" for name in figures))
        print(f"{text:14}" + "".join(f"{value:9.2f}" for value in figures.values()), flush=True)


if __name__ == "__main__":
    main()

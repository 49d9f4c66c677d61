"""Times a looped model's decoding at full depth and with early exit.

Without --model it makes up a checkpoint in Ouro's format. Its gate is random, so the figures
show what leaving at some mean depth saves, and not how early a trained model would leave.

    python -m benchmarks.early_exit
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.made_up import save_checkpoint
from headrace.engine.backends.select import select_backend
from headrace.engine.frontend.engine import Engine
from headrace.engine.models.loader import load_model
from headrace.engine.models.looped import LoopedDecoder
from headrace.engine.options import EngineOptions
from headrace.engine.params import SamplingParams

HIDDEN, MLP, HEADS, VOCABULARY = 1024, 2816, 8, 8192  # half as wide as Ouro-1.4B
PROMPT_TOKENS = 16


def make_up_checkpoint(folder: Path, layers: int) -> None:
    linears = {f"self_attn.{part}_proj": (HIDDEN, HIDDEN) for part in "qkvo"}
    linears |= {"mlp.gate_proj": (MLP, HIDDEN), "mlp.up_proj": (MLP, HIDDEN)}
    linears |= {"mlp.down_proj": (HIDDEN, MLP)}
    shapes = {f"model.layers.{i}.{name}": linears[name] for i in range(layers) for name in linears}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, HIDDEN))
    shapes["model.early_exit_gate"] = (1, HIDDEN)
    norms = [f"{kind}_layernorm{end}" for kind in ("input", "post_attention") for end in ("", "_2")]
    norms = [f"model.layers.{i}.{name}" for i in range(layers) for name in norms] + ["model.norm"]
    torch.manual_seed(0)
    weights = {name: (torch.randn(n, k) / k**0.5).bfloat16() for name, (n, k) in shapes.items()}
    weights |= {name: torch.ones(HIDDEN) for name in norms}
    config = {
        "model_type": "ouro",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
    }
    save_checkpoint(folder, config, {f"{name}.weight": w for name, w in weights.items()})


async def seconds_a_step(engine: Engine, sequences: int, tokens: int, seed: int) -> float:
    """From the first token on, because a prompt always runs at full depth."""
    ids, draw = range(engine.info.vocab_size), random.Random(seed)
    prompts = [draw.choices(ids, k=PROMPT_TOKENS) for _ in range(sequences)]
    params = SamplingParams(max_tokens=tokens + 1, ignore_eos=True, seed=seed)
    generation = await engine.submit(prompts, params)
    await generation.started()
    began = time.perf_counter()
    await generation.results()
    return (time.perf_counter() - began) / tokens


async def compare(name: str, args: argparse.Namespace) -> None:
    print("| threshold | sequences | mean passes | ms a step | speed-up |")
    print("| --- | --- | --- | --- | --- |")
    full_depth: dict[int, float] = {}
    for threshold in (1.0, *args.thresholds):
        options = EngineOptions(model=name, device=args.device, early_exit_threshold=threshold)
        model = load_model(options, select_backend(options))
        assert isinstance(model, LoopedDecoder)
        depths = model.exit_depths
        with Engine(model, kv_cache_tokens=4096) as engine:
            for sequences in args.sequences:
                depths.clear()
                rounds = range(args.rounds)
                seconds = statistics.fmean(
                    [await seconds_a_step(engine, sequences, args.tokens, seed) for seed in rounds]
                )
                gain = full_depth.setdefault(sequences, seconds) / seconds
                passes = statistics.fmean([*depths.elements()] or [model.info.passes])
                figures = f"{passes:.2f} | {seconds * 1000:.1f} | {gain:.2f}"
                print(f"| {threshold:g} | {sequences} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a looped model's hub id or folder")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--layers", type=int, default=8, help="of the made-up checkpoint")
    parser.add_argument("--thresholds", type=float, nargs="+", default=[0.9, 0.5])
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.model is None:
            make_up_checkpoint(Path(folder), args.layers)
        asyncio.run(compare(args.model or folder, args))


if __name__ == "__main__":
    main()

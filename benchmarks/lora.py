"""The `batch` workload spread over LoRA adapters, as a share of the base model's speed.

    python -m benchmarks.lora [MODEL] [--adapters 8] [--rank 16] [-- FLAGS OF THE SERVER]

Every linear of every layer is adapted, with random weights. Each client keeps to one adapter, so
all of them are in every step. Rounds take turns, with new prompts each.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import cast

import httpx
import torch
from safetensors.torch import save_file

from benchmarks.compare import WORKLOADS, hardware
from benchmarks.serving import own_server
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.options import EngineOptions

_LINEAR = re.compile(r"(.*\.layers\.\d+\.\w+\.\w+_proj)\.weight")


def save_adapter(folder: Path, checkpoint: Checkpoint, rank: int) -> None:
    weights = {}
    for name, stored in checkpoint.tensors.items():
        if found := _LINEAR.fullmatch(name):
            (outputs, inputs), key = stored.shape, f"base_model.model.{found[1]}"
            weights[f"{key}.lora_A.weight"] = torch.randn(rank, inputs) / inputs**0.5
            weights[f"{key}.lora_B.weight"] = torch.randn(outputs, rank) / 100
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))


async def run_round(url: str, models: list[str], vocabulary: int) -> float:
    """Output tokens a second."""
    clients, requests, _, prompt, output, sampling = WORKLOADS["batch"]
    left = iter(range(requests))

    async def client(http: httpx.AsyncClient, model: str) -> None:
        for _ in left:
            body = {
                "model": model,
                "prompt": random.choices(range(100, vocabulary), k=prompt),
                "max_tokens": output,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
                **cast(dict[str, object], sampling),
            }
            reply = (await http.post("/v1/completions", json=body)).raise_for_status()
            last = json.loads(reply.text.split("data: ")[-2])
            if (last["model"], last["usage"]["completion_tokens"]) != (model, output):
                raise SystemExit(f"a request for {model} ended with {last}")

    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as http:
        began = time.perf_counter()
        await asyncio.gather(*(client(http, models[i % len(models)]) for i in range(clients)))
        return requests * output / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("flags", nargs="*", help="for the server, after --")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_intermixed_args()

    checkpoint = Checkpoint(EngineOptions(model=args.model))
    vocabulary = checkpoint.text_config["vocab_size"]
    names = [f"adapter-{index}" for index in range(args.adapters)]
    mixes = {"base": [args.model], "adapters": names}
    speeds: dict[str, list[float]] = {mix: [] for mix in mixes}
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            save_adapter(Path(folder, name), checkpoint, args.rank)
        modules = [f"{name}={Path(folder, name)}" for name in names]
        with own_server([args.model, *args.flags, "--lora-modules", *modules]) as url:
            asyncio.run(run_round(url, names, vocabulary))  # to warm up
            for index in range(args.rounds):
                for mix in sorted(mixes, reverse=index % 2 == 1):
                    speed = asyncio.run(run_round(url, mixes[mix], vocabulary))
                    speeds[mix].append(speed)
                    print(f"round {index + 1}, {mix}: {speed:.0f} tokens/s", flush=True)
    base, adapted = (statistics.median(each) for each in speeds.values())
    print(hardware())
    print(f"{args.adapters} adapters of rank {args.rank}: {adapted:.0f} tokens/s, ", end="")
    print(f"{adapted / base:.1%} of the base model's {base:.0f}")


if __name__ == "__main__":
    main()

"""What an MTP head gains or costs over HTTP, against `--speculative none`, on made-up models.

    python -m benchmarks.mtp [dense] [experts] [simulated] [--workload single] [--keep FOLDER]

Each token is followed by the next id. In one half of the vocabulary the head guesses 80% of those,
at any depth, and in the other half none. All layers run, but their results are too small to count.
"""

import argparse
import random
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import torch
import uvloop

from benchmarks.host import WORKLOADS, Workload, closed_loop
from benchmarks.made_up import RandomCheckpoint, save_checkpoint
from benchmarks.serving import HEADRACE, own_server, read_metrics
from benchmarks.simulated_head import GUESSED, UNGUESSED
from headrace.engine.models.drafters.select import head_plans
from headrace.engine.models.registry import plan_model

_COMMON = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
_COMMON |= {"max_position_embeddings": 4096, "eos_token_id": 0}
SHAPES: dict[str, dict[str, Any]] = {
    "dense": {  # Qwen3.5-2B, but that its head is not its table of embeddings
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
    },
    "experts": {  # 2.3B parameters, shared out roughly as in Qwen3.5-35B-A3B
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "num_hidden_layers": 20,
        "num_local_experts": 128,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 256,
    },
}
CLIENTS = {"single": 1, "batch": 16}
_ACCEPTED = 0.8


def make_up(folder: Path, config: dict[str, Any]) -> None:
    """An embedding is two codes: of the token that follows, and of the one that the head guesses.

    The final norms let only the first through, and the head's `fc` puts the second in its place.
    """
    decoder = plan_model(config).plan
    head = head_plans()[config["model_type"]](decoder.config).tensors().values()
    made_up = RandomCheckpoint(folder, config, torch.device("cpu"), torch.bfloat16, head)
    tables = ("model.embed_tokens.weight", "lm_head.weight")
    weights = {name: made_up[name] for name in made_up if name not in tables}

    torch.manual_seed(0)
    tokens, half = config["vocab_size"], config["hidden_size"] // 2
    codes = torch.randint(-127, 128, (tokens, half), dtype=torch.int8)
    ids = torch.arange(tokens)
    is_guessed = (torch.rand(tokens) < _ACCEPTED) & (ids < tokens // 2)
    guesses = torch.where(is_guessed, ids + 1, ids + 2) % tokens
    weights[tables[0]] = torch.cat([codes.roll(-1, 0), codes[guesses]], 1).bfloat16().mul_(16)
    weights[tables[1]] = codes.repeat(1, 2).bfloat16().div_(4096)
    for name in ("model.norm.weight", "mtp.norm.weight"):
        weights[name][half:] = -1  # a gain is one more than its weight
    weights["mtp.fc.weight"][:half, half : 2 * half] += 1000 * torch.eye(half)
    folder.mkdir(parents=True)
    save_checkpoint(folder, config, weights)


async def measure(url: str, load: Workload, tokens: range, turn: int) -> tuple[float, float]:
    """Returns output tokens a second, and the drafts that were accepted for each token."""
    before = await read_metrics(url)
    random.seed(f"{tokens} {load} {turn}")  # the same prompts for both servers
    rate, _ = await closed_loop(url, load._replace(tokens=tokens))
    name = "headrace_accepted_tokens_total"
    accepted = (await read_metrics(url))[name] - before[name]
    return rate, accepted / (load.requests * load.output)


def compare(
    name: str, command: list[str], loads: dict[str, Workload], halves: Sequence[range], rounds: int
) -> None:
    """`halves` has the tokens that the head guesses, and those that it does not."""
    with ExitStack() as stack:
        plain, drafting = (
            stack.enter_context(own_server(["--max-wait", "600", *flags], command))
            for flags in (["--speculative", "none"], [])
        )
        for url in plain, drafting:
            uvloop.run(closed_loop(url, Workload(1, 1, 16, 2)))
        # The plain server runs between the two others, since a shared machine's speed drifts.
        turns = (drafting, halves[0]), (plain, halves[0]), (drafting, halves[1])
        for workload, load in loads.items():
            rows = []
            for turn in range(rounds):
                (good, drafted), (base, _), (useless, _) = (
                    uvloop.run(measure(url, load, tokens, turn)) for url, tokens in turns
                )
                rows.append((base, good / base, drafted, useless / base))
            figures = "{:.1f} | {:.2f}× ({:.0%}) | {:.2f}×".format(
                *map(median, zip(*rows, strict=True))
            )
            print(f"| {name} | {workload} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*SHAPES, "simulated"], metavar="NAME")
    parser.add_argument("--workload", choices=CLIENTS, help="default: both")
    parser.add_argument("--keep", type=Path, help="a folder for the checkpoints, to use again")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    parser.add_argument("--tokens", type=int, default=128, help="of a prompt and a reply on a CPU")
    args = parser.parse_args()
    chosen = [args.workload] if args.workload else list(CLIENTS)
    print("| model | workload | tokens/s without drafts | 80% head (drafted) | useless head |")
    print("| --- | --- | ---: | ---: | ---: |")
    for name in args.names:
        if name == "simulated":
            command = [sys.executable, "-m", "benchmarks.simulated_head"]
            loads = {each: WORKLOADS[each] for each in chosen}
            compare(name, command, loads, (GUESSED, UNGUESSED), args.rounds)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            config = _COMMON | SHAPES[name]
            if not (folder := Path(args.keep or scratch, name)).exists():
                make_up(folder, config)
            half, lengths = config["vocab_size"] // 2, (args.tokens, args.tokens)
            loads = {each: Workload(CLIENTS[each], CLIENTS[each], *lengths) for each in chosen}
            halves = range(1, half - 256), range(half, 2 * half - 256)
            compare(name, [*HEADRACE, "serve", str(folder)], loads, halves, args.rounds)


if __name__ == "__main__":
    main()

"""Times made-up checkpoints in the layer shapes of large models, with few layers. Needs g++.

    python -m benchmarks.shapes [NAME ...] [--keep FOLDER]

`single` is given as a share of the memory's limit: a prompt reads every weight once, or runs at
the peak rate of float32 multiply-adds if that is slower, and each further token reads its own.
"""

import argparse
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.host import Workload, closed_loop
from benchmarks.limit import build_probe
from benchmarks.made_up import save_random
from benchmarks.serving import own_server
from headrace.engine.models.footprint import Footprint
from headrace.engine.models.registry import plan_model

# The vocabulary is cut too, or the head would be most of a model with so few layers.
_COMMON = {"vocab_size": 40960, "max_position_embeddings": 4096, "eos_token_id": 0}
SHAPES: dict[str, dict[str, Any]] = {
    "glm-4.7-flash": {"model_type": "glm4_moe_lite", "num_hidden_layers": 4},
    "nemotron-3-nano": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "MEM*E",
        "hidden_size": 2688,
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
    },
    # transformers' default sizes, with a quarter of the experts and a thousandth of the table.
    "qwen4": {
        "model_type": "qwen4_moe_text",
        "num_hidden_layers": 4,
        "num_experts": 128,
        "partial_rotary_factor": 0.25,
        "indexer_head_dim": 128,
        "output_gate_type": "sigmoid",
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 20_000,
    },
    # transformers' default sizes, with a quarter of the experts. Half the layers loop.
    "inkling-2-mini": {
        "model_type": "inkling2_loop_text",
        "num_hidden_layers": 4,
        "layer_types": ["hybrid_sliding"] * 2 + ["hybrid", "hybrid_sliding"],
        "n_layers_per_attn_res_block": 1,
        "loop_config": {"core_start": 1, "core_end": 3},
        "n_routed_experts": 32,
        "unpadded_vocab_size": _COMMON["vocab_size"],
    },
}
SINGLE, BATCH = Workload(1, 1, 128, 128), Workload(16, 16, 128, 128)
ROUNDS = 3


def single_limit(config: dict[str, Any], bandwidth: float, flops: float) -> float:
    """Output tokens a second, in bfloat16."""
    size, table = Footprint.of(plan := plan_model(config).plan, 2), config["vocab_size"]
    table *= plan.config.hidden_size
    arithmetic = 2 * SINGLE.prompt * plan.multiplies / flops
    prompt = max(arithmetic, 2 * (size.parameters - table) / bandwidth)
    cached = size.token_bytes * (SINGLE.prompt + SINGLE.output / 2)
    token = (2 * size.active_parameters + cached) / bandwidth
    return SINGLE.output / (prompt + (SINGLE.output - 1) * token)


def time_single(url: str, probe: Path, config: dict[str, Any]) -> tuple[float, float, float]:
    """Returns the bandwidth, the rate and its share. A shared machine's ceilings drift quickly."""
    bandwidth, flops = map(float, subprocess.check_output(probe).split())
    rate = uvloop.run(closed_loop(url, SINGLE))[0]
    return bandwidth, rate, rate / single_limit(config, bandwidth, flops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SHAPES))
    parser.add_argument("--keep", type=Path, help="a folder for the checkpoints, to use again")
    args = parser.parse_args()
    print("| shape | GB/s | single | share | batch |\n| --- | ---: | ---: | ---: | ---: |")
    for name in args.names or SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            probe, config = build_probe(Path(scratch)), _COMMON | SHAPES[name]
            if not (folder := Path(args.keep or scratch, name)).exists():
                save_random(folder, config)
            with own_server([str(folder), "--max-wait", "600"]) as url:
                uvloop.run(closed_loop(url, Workload(2, 2, 16, 4)))
                rounds = [time_single(url, probe, config) for _ in range(ROUNDS)]
                batch = uvloop.run(closed_loop(url, BATCH))[0]
        bandwidth, single, share = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {bandwidth / 1e9:.0f} | {single:.1f} | {share:.2f} | {batch:.1f} |")


if __name__ == "__main__":
    main()

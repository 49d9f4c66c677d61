"""Times the image encoder on the CPU against transformers' own, on the same made-up weights.

The encoder has the shape of Qwen3.5-0.8B's. transformers runs in whichever of float32 and bfloat16
is faster here.

    python -m benchmarks.image_encoder
"""

import argparse
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.made_up import save_checkpoint
from headrace.engine.backends.select import select_backend
from headrace.engine.backends.shard import Shard
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.media.qwen import QwenEncoder
from headrace.engine.options import EngineOptions

TEXT = {"hidden_size": 1024, "vocab_size": 8}
TOWER = {"hidden_size": 768, "intermediate_size": 3072, "num_heads": 12, "out_hidden_size": 1024}
PATCH, FRAMES = 16, 2


def load_ours(theirs: Any, tower: dict[str, int], folder: Path) -> QwenEncoder:
    weights = {f"model.visual.{name}": weight for name, weight in theirs.state_dict().items()}
    config = TEXT | {"model_type": "qwen3_5", "vision_config": tower, "image_token_id": 0}
    save_checkpoint(folder, config, weights)
    options = EngineOptions(model=str(folder), device="cpu")
    encoder = QwenEncoder(Checkpoint(options), ModelConfig(TEXT, Shard()), options)
    encoder.load(select_backend(options))
    return encoder


def best_seconds(run: Callable[[], object], rounds: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    return min(once() for _ in range(rounds))


def encode(encoder: QwenEncoder, side: int) -> None:
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    deque(encoder.encode(pixels), maxlen=0)


def time_theirs(model: Any, side: int, rounds: int, dtype: torch.dtype) -> float:
    patches = side // PATCH
    values = torch.randn(patches**2, 3 * FRAMES * PATCH**2, dtype=dtype)
    grid = torch.tensor([[1, patches, patches]])
    return best_seconds(partial(model.to(dtype), values, grid), rounds)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[512, 1024], help="in pixels")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    tower = TOWER | {"depth": arguments.layers}
    config = transformers.AutoConfig.for_model("qwen3_5_vision", **tower)
    theirs = transformers.AutoModel.from_config(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        ours = load_ours(theirs, tower, Path(folder))
    dtype = min(torch.float32, torch.bfloat16, key=partial(time_theirs, theirs, 128, 2))
    for side in arguments.sides:
        own = best_seconds(partial(encode, ours, side), arguments.rounds)
        other = time_theirs(theirs, side, arguments.rounds, dtype)
        print(
            f"{side} x {side}: {own:.2f} s, and transformers {other:.2f} s in {dtype}: "
            f"{other / own:.2f} times as fast"
        )


if __name__ == "__main__":
    main()

"""Runs published layer shapes on torch's meta device: `python -m ... MODEL_TYPE...` prints JSON."""

import json
import sys
import weakref
from pathlib import Path

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.made_up import RandomCheckpoint
from headrace.engine.backends.batch import build_batch
from headrace.engine.backends.cuda.staging import GRAPH_CONTEXT
from headrace.engine.models.registry import plan_model
from headrace.engine.options import EngineOptions
from headrace.engine.worker.caches import Caches, plan_caches
from tests.backends.cuda_offline.launches import note_launches
from tests.backends.cuda_offline.offsets import overflowing, span
from tests.gpu.support import tuned

META, BLOCK = torch.device("meta"), 16
CACHE_BLOCKS, STATES = 1 << 20, 1 << 14
# The default configurations are those of published models. Their layers repeat after so many.
DEPTHS = {"gemma4_text": 6, "gemma4_unified_text": 6, "gemma3_text": 6}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
_INDEXER |= {"partial_rotary_factor": 0.25}
SETTINGS = {
    "inkling2_loop_text": {
        "num_hidden_layers": 6,
        "loop_config": {"core_start": 2, "core_end": 4},
        "n_layers_per_attn_res_block": 2,
    },
    "qwen4_text": _INDEXER,
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 2048, "indexer_compress_ratio": 4},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
}
# Each sequence's first position and its count of tokens. Start-up measures memory on the first two:
# its trial step, and a graph of decodes.
STEPS = {
    "trial": [(0, 32)] * 256,
    "graph": [(GRAPH_CONTEXT - 1, 1)] * 256,
    "long prompt": [(GRAPH_CONTEXT - 8192, 8192)],
    "mixed": [(GRAPH_CONTEXT - 1, 1)] * 255 + [(100_000, 7900)],
    "small card": [(32_000, 1)] * 31 + [(30_000, 993)],
}


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of the tensors that are made within it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **named or {})
        given = {a.untyped_storage() for a in arguments if isinstance(a, torch.Tensor)}
        if isinstance(result, torch.Tensor) and result.untyped_storage() not in given:
            self._live[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self._live.values()))
        return result


def load(model_type):
    config = {"model_type": model_type, "num_hidden_layers": DEPTHS.get(model_type, 4)}
    config |= SETTINGS.get(model_type, {})
    ops, planned = tuned(torch.bfloat16, META, enforce_eager=True), plan_model(config)
    checkpoint = RandomCheckpoint(Path("absent"), config, META, torch.bfloat16)
    model = planned.load(planned.plan, checkpoint, ops, EngineOptions())
    layout = plan_caches(model)
    Caches(model, layout, CACHE_BLOCKS, BLOCK, STATES)
    return model, len(layout.windows)


def run(model, groups, sequences):
    firsts, counts = np.array(sequences, np.int32).T
    tables = np.zeros((groups, len(firsts), GRAPH_CONTEXT // BLOCK), np.int32)
    windows = np.zeros((3, len(firsts)), np.int32)
    batch = build_batch([0] * counts.sum(), firsts, counts, tables, windows, BLOCK)
    batch.states, batch.saves = np.zeros_like(firsts), np.full(counts.sum(), -1, np.int32)
    staged = model.backend.stage(batch)
    with PeakMemory() as memory:
        model.logits(model.forward(model.embed(staged), staged)[: len(firsts)])
    return memory.peak


@triton.jit
def _planted_kernel(rows, stride):
    tl.store(rows + tl.program_id(1) * stride, 0.0)


def examine(model_type, faults):
    faults.clear()
    if model_type == "planted":
        _planted_kernel[1, 1 << 16](torch.empty(1 << 16, 1 << 16, device=META), 1 << 16)
        with PeakMemory() as memory:
            for _ in range(3):
                torch.empty(1 << 30, dtype=torch.uint8, device=META)[1:].add_(1)
        return {"faults": sorted(faults), "peaks": {"trial": memory.peak}}
    model, groups = load(model_type)
    peaks = {name: run(model, groups, sequences) for name, sequences in STEPS.items()}
    return {"faults": sorted(faults), "peaks": peaks}


def main(*model_types):
    faults, examined = set(), {}

    def note(launch):
        name = launch.kernel.__name__
        if launch.grid[0] >= 2**31 or max(launch.grid[1:], default=0) >= 2**16:
            faults.add(f"the grid of {name}")
        spans = [span(value) >> 31 for value in launch.bound[0].values()]
        if (key := (name, launch.key, *spans)) not in examined:
            examined[key] = overflowing(launch)
        faults.update(f"the offsets of {name} into {argument}" for argument in examined[key])

    note_launches(note)
    torch.Tensor.__float__ = lambda scalar: 1.0  # Gemma 4 reads some weights as numbers
    with torch.no_grad():
        print(json.dumps({each: examine(each, faults) for each in model_types}))


if __name__ == "__main__":
    main(*sys.argv[1:])

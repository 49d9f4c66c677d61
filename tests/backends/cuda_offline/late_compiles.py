"""Finds the kernels that a request would have to wait for: `python -m ... CASE...` prints JSON."""

import json
import sys
import tempfile
from dataclasses import replace

import numpy as np
import torch

from headrace.engine.backends.cuda import capture, shape_check, tunables
from headrace.engine.backends.cuda.sampler import Sampler
from headrace.engine.frontend.engine import Engine
from headrace.engine.models.loader import load_model
from headrace.engine.options import EngineOptions
from headrace.engine.params import SamplingParams
from tests.architectures import save_case
from tests.backends.cuda_offline.launches import note_launches
from tests.gpu.support import CPU, tuned
from tests.models.checks import random_ids

LIMITS = {"max_num_seqs": 40, "max_num_batched_tokens": 2200, "max_model_len": 2400}
GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
DRAWN = replace(GREEDY, temperature=1, top_p=0.9, top_k=9, repetition_penalty=1.1, logprobs=5)
# The prompts' lengths in each batch. The longest step is past the largest graph.
BATCHES = [[1], [5], [16], [17], [70, 2], [700], [2101], [2300, 40], [3] * 33, [33] * 40]


def pass_every_check():
    """Their launches count, but have no results."""
    torch.equal = np.allclose = lambda *_, **__: True
    torch.Tensor.isclose = lambda x, *_, **__: torch.ones_like(x, dtype=torch.bool)
    shape_check.check_close = tunables.check_close = lambda *_, **__: None
    launch = Sampler.launch
    Sampler.launch = lambda *given: launch(*given) or given[-1].zero_()
    capture.RECORDERS["cpu"] = lambda device: lambda step: (step(), step)[1]


def late_kernels(case, seen):
    """The case "planted" is a Llama that compiles neither its tiles nor its graphs ahead."""
    ops = tuned(torch.bfloat16, CPU, **LIMITS)
    ops.is_gpu, ops.instruction_set, ops.checks_shapes = True, "sm_90", case != "planted"
    ops.cache_budget = lambda largest_step: (largest_step(), (1 << 28, 1 << 30))[1]
    ops._buckets = ops._buckets if ops.checks_shapes else []
    with tempfile.TemporaryDirectory() as folder:
        save_case(folder, case if ops.checks_shapes else "llama")
        seen.clear()
        model = load_model(EngineOptions(model=folder), ops)
        model.info = replace(model.info, context_length=LIMITS["max_model_len"])
        with Engine(model, kv_cache_tokens=8192, **LIMITS) as engine:
            assert not engine.warnings, engine.warnings
            compiled = set(seen)
            for seed, lengths in enumerate(BATCHES):
                prompts = [random_ids(n, 100 * seed + i) for i, n in enumerate(lengths)]
                for params in (GREEDY, replace(DRAWN, prompt_logprobs=1)):
                    engine.generate(prompts, params)
    return sorted({name for name, _ in seen - compiled})


def main(*cases):
    pass_every_check()
    seen = set()
    note_launches(lambda launch: seen.add((launch.kernel.__name__, launch.key)))
    print(json.dumps({case: late_kernels(case, seen) for case in cases}))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Prints the instruction set that start-up chooses, its warnings, and a hash of its results."""

import hashlib
import json

import torch

from headrace.engine.backends.cpu.self_check import _results
from headrace.engine.backends.cpu.startup import create_backend

if __name__ == "__main__":
    backends = [create_backend(torch.bfloat16, 2, quantization) for quantization in (None, "int8")]
    results = [result.numpy().tobytes() for ops in backends for result in _results(ops).values()]
    chosen = [[ops.instruction_set, *ops.warnings] for ops in backends]
    print(json.dumps({"chosen": chosen, "bits": hashlib.sha256(b"".join(results)).hexdigest()}))

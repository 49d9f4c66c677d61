"""Which of the backend's ways to do each job is in use. Start-up steps down from the first."""

from dataclasses import dataclass
from typing import Literal

from headrace.engine.options import EngineOptions


@dataclass(frozen=True)
class Paths:
    kernels: Literal["tuned", "one tile", "cublas"] = "tuned"
    sampler: Literal["shared", "by row"] = "shared"
    graphs: Literal["mixed", "decode", "none"] = "mixed"

    @classmethod
    def asked_for(cls, options: EngineOptions) -> "Paths":
        return cls(
            kernels="tuned" if options.batch_invariant or uses_fp8(options) else "cublas",
            graphs="none" if options.enforce_eager else "mixed",
        )


def uses_fp8(options: EngineOptions) -> bool:
    """The cuBLAS path has neither kind."""
    return "fp8" in (options.quantization, options.kv_cache_dtype)


def describe(error: Exception) -> str:
    """In one short line: a compile error quotes the kernel's source, and the log has all of it."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"

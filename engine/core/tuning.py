"""`headrace tune`: starts a model as a server would, then tunes the shapes that its steps met."""

from collections.abc import Callable
from dataclasses import replace

from headrace.engine.backends.base import Backend
from headrace.engine.backends.select import select_backend
from headrace.engine.core.startup import start_runtime
from headrace.engine.errors import StartupError
from headrace.engine.models.loader import load_model
from headrace.engine.options import EngineOptions

# Small, to leave the device's memory to the tuner. No tile depends on them.
_LIMITS = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "kv_cache_tokens": 1024}


def tune(
    options: EngineOptions,
    report: Callable[[str], None],
    select: Callable[[EngineOptions], Backend] = select_backend,
) -> None:
    if options.tensor_parallel_size > 1:
        raise StartupError("tiles are tuned on one GPU: leave out tensor_parallel_size")
    options = replace(options, batch_invariant=True, enforce_eager=True, **_LIMITS)  # type: ignore[arg-type]
    backend = select(options)
    if backend.name != "cuda":
        reason = f"only the cuda backend has tiles to tune, and this is the {backend.name} backend"
        raise StartupError("; ".join([reason, *backend.warnings]))
    from headrace.engine.backends.cuda.tuner import tune_backend  # imports Triton

    start_runtime(options, load_model(options, backend), None)
    tune_backend(backend, report)

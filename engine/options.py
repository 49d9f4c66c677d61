"""How an engine is set up. Each field is also a flag of `headrace serve`."""

from dataclasses import dataclass
from typing import Literal, get_args, get_origin, get_type_hints

from headrace.engine.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_POSITIVE = (
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_tokens",
    "block_size",
    "threads",
    "num_speculative_tokens",
    "max_image_tiles",
    "max_wait",
    "step_timeout",
    "session_ttl",
)
_NOT_NEGATIVE = ("max_queued_requests", "max_logprobs", "max_sessions")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None means: chosen from the model and the device. See docs/configuration.md."""

    model: str = DEFAULT_MODEL
    device: str = "auto"
    backend: Literal["auto", "reference", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Literal["int8"] | None = None
    threads: int | None = None
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    batch_invariant: bool = False

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    block_size: int = 16
    enable_prefix_caching: bool = True

    max_queued_requests: int = 1024
    max_wait: float = 30.0
    max_logprobs: int = 20
    step_timeout: float = 300.0

    speculative: Literal["ngram"] | None = None
    draft_model: str | None = None
    num_speculative_tokens: int = 7

    max_image_tiles: int = 5
    early_exit_threshold: float | None = None
    loop_kv: Literal["per-pass", "shared"] = "per-pass"

    max_sessions: int = 256
    session_ttl: float = 1800.0

    def __post_init__(self) -> None:
        for name in _POSITIVE:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise StartupError(f"{name} must be above 0, not {value}")
        for name in _NOT_NEGATIVE:
            if (value := getattr(self, name)) < 0:
                raise StartupError(f"{name} must be 0 or more, not {value}")
        for name in ("gpu_memory_utilization", "early_exit_threshold"):
            if (value := getattr(self, name)) is not None and not 0 < value <= 1:
                raise StartupError(f"{name} must be above 0 and at most 1, not {value}")
        for name, hint in get_type_hints(EngineOptions).items():
            for kind in (hint, *get_args(hint)):
                value, choices = getattr(self, name), get_args(kind)
                if get_origin(kind) is Literal and value is not None and value not in choices:
                    raise StartupError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if self.speculative and self.draft_model:
            raise StartupError("speculative and draft_model are two ways to draft: choose one")

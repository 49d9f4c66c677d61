"""How an engine is set up. Each field is also a flag of `headrace serve`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from headrace.engine.errors import StartupError
from headrace.engine.fields.declaration import (
    NOT_NEGATIVE,
    PORT,
    POSITIVE,
    SHARE,
    Bounds,
    check_settings,
    setting,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_GIBIBYTES = Bounds("between 0 and 1000000", most=1e6)
_TTL = Bounds("above 0 and at most 86400", most=86400, above_least=True)
_SHORTEST_SECRET = 16  # characters; anyone who sees a ticket can try guesses against it


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None means: chosen from the model and the device. See docs/configuration.md."""

    model: str = setting(DEFAULT_MODEL, "Server", "A Hugging Face hub id, a folder or a GGUF file.")
    revision: str | None = setting(None, "Server", "The model's branch, tag or commit on the hub.")
    tokenizer: str | None = setting(None, "Server", "Take the tokenizer from this id or folder.")
    tokenizer_revision: str | None = setting(None, "Server", "As --revision, for the tokenizer.")
    download_dir: Path | None = setting(None, "Server", "Keep downloaded models in this folder.")
    hf_overrides: Mapping[str, Any] | None = setting(
        None, "Server", "Values in place of those in config.json."
    )
    language_model_only: bool = setting(False, "Server", "Leave the image encoder out.")
    mmproj: str | None = setting(
        None, "Server", "A GGUF model's image encoder; else the one beside it."
    )

    device: str = setting("auto", "Device", "auto, cpu, cuda or cuda:N.")
    tensor_parallel_size: int = setting(
        1, "Device", "Share the model out among this many GPUs, or CPU processes.", POSITIVE
    )
    backend: Literal["auto", "reference", "cpu", "cuda"] = setting(
        "auto", "Device", "The kernels to run; reference is plain torch."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32", "half", "float"] = setting(
        "auto", "Device", "Precision of the weights and the cache."
    )
    quantization: Literal["int8", "fp8"] | None = setting(
        None, "Device", "Quantize the weights while loading: int8 on a CPU, fp8 on a GPU."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = setting(
        "auto", "Device", "Precision of the cache; auto follows dtype."
    )
    threads: int | None = setting(
        None, "Device", "CPU threads for kernels; else the cores available.", POSITIVE
    )
    gpu_memory_utilization: float = setting(
        0.9, "Device", "Share of the GPU's memory to use.", SHARE
    )
    n_cpu_moe: int | None = setting(
        None, "Device", "First layers whose experts stay in host memory; else chosen.", NOT_NEGATIVE
    )
    enforce_eager: bool = setting(False, "Device", "Do not use CUDA graphs.")
    batch_invariant: bool = setting(
        True, "Device", "On CUDA, give the same answer under any load; else use cuBLAS."
    )

    max_model_len: int | None = setting(
        None, "Batching", "Tokens of prompt and output; else the model's context.", POSITIVE
    )
    max_num_seqs: int | None = setting(
        None, "Batching", "Sequences in the batch; else 32 on a CPU, 256 on a GPU.", POSITIVE
    )
    max_num_batched_tokens: int | None = setting(
        None, "Batching", "Most tokens in a step; else 512 on a CPU, 8192 on a GPU.", POSITIVE
    )
    max_stall: float | None = setting(
        None, "Batching", "Seconds that prompts may stretch a step to among streams.", POSITIVE
    )
    kv_cache_tokens: int | None = setting(
        None, "Batching", "Size of the KV cache; else chosen from free memory.", POSITIVE
    )
    kv_cache_memory_bytes: int | None = setting(
        None, "Batching", "Or the most memory for it, with a hybrid model's states.", POSITIVE
    )
    block_size: int = setting(16, "Batching", "Tokens in a block of the cache.", POSITIVE)
    enable_prefix_caching: bool = setting(
        True, "Batching", "Reuse what was computed for earlier prompts."
    )
    state_cache_gib: float | None = setting(
        None, "Batching", "Memory for a hybrid model's saved states; else chosen.", NOT_NEGATIVE
    )
    max_wait: float = setting(
        30.0, "Batching", "Refuse a request whose first token would take more seconds.", POSITIVE
    )
    max_queued_requests: int = setting(
        1024, "Batching", "Sequences that may wait beyond those running.", NOT_NEGATIVE
    )
    step_timeout: float = setting(
        300.0, "Batching", "Seconds after which a step counts as stuck.", POSITIVE
    )

    kv_offload_gib: float = setting(
        0.0, "Cache", "Host memory for blocks that leave the cache.", _GIBIBYTES
    )
    kv_cache_dir: Path | None = setting(
        None, "Cache", "Keep blocks in this folder, across restarts. They reveal prompts."
    )
    kv_cache_dir_gib: float = setting(16.0, "Cache", "The most that the folder holds.", _GIBIBYTES)
    kv_role: Literal["prefill", "decode"] | None = setting(
        None, "Cache", "This worker's part, behind a router that splits prefill from decode."
    )
    kv_transfer_secret: str | None = setting(
        None, "Cache", "Signs tickets; the same on prefill and decode workers.", secret=True
    )
    kv_transfer_host: str = setting(
        "127.0.0.1", "Cache", "A prefill worker's own address, at which decode workers reach it."
    )
    kv_transfer_port: int = setting(0, "Cache", "Its port for that; 0 takes any free one.", PORT)
    kv_transfer_ttl: float = setting(
        60.0, "Cache", "Seconds after which blocks that nobody has fetched expire.", _TTL
    )

    generation_config: str = setting(
        "auto", "Decoding", "Sampling defaults: auto for the model's, vllm for none, or a folder."
    )
    override_generation_config: Mapping[str, Any] | None = setting(
        None, "Decoding", "Sampling defaults on top of those."
    )
    speculative: Literal["mtp", "ngram", "none"] | None = setting(
        None, "Decoding", "How to draft tokens; else with the model's MTP head, if it has one."
    )
    draft_model: str | None = setting(None, "Decoding", "Draft tokens with this smaller model.")
    num_speculative_tokens: int = setting(7, "Decoding", "Most tokens drafted in a step.", POSITIVE)
    early_exit_threshold: float | None = setting(
        None, "Decoding", "Let tokens leave a looped model early; below 1.", SHARE
    )
    loop_kv: Literal["per-pass", "shared"] = setting(
        "per-pass", "Decoding", "A looped model's cache; shared is smaller, and lossy."
    )

    enable_lora: bool = setting(False, "LoRA", "Make room for adapters; the next two imply it.")
    lora_modules: Mapping[str, Any] | None = setting(
        None, "LoRA", "Adapters to serve, each as NAME=FOLDER or NAME=HUB_ID."
    )
    lora_dir: Path | None = setting(
        None, "LoRA", "Let admin keys load and unload adapters, from this folder only."
    )
    bundled_adapter: Literal["ask", "apply", "ignore"] = setting(
        "ask", "LoRA", "If MODEL has an adapter and full weights: ignore one that is merged in."
    )
    max_loras: int | None = setting(
        None, "LoRA", "Adapters in one batch; else those named, up to 8.", POSITIVE
    )
    max_lora_rank: int | None = setting(
        None, "LoRA", "Largest rank; else that of those named, at least 16.", POSITIVE
    )

    max_logprobs: int = setting(20, "Limits", "Alternatives for each token.", NOT_NEGATIVE)
    max_image_tiles: int = setting(5, "Limits", "Tiles of an image whose detail is high.", POSITIVE)
    max_image_tokens: int | None = setting(
        None, "Limits", "Tokens of an image; else the model's own limit, up to 4096.", POSITIVE
    )
    max_sessions: int = setting(256, "Limits", "Open sessions.", NOT_NEGATIVE)
    session_ttl: float = setting(
        1800.0, "Limits", "Seconds after which an idle session expires.", POSITIVE
    )

    def __post_init__(self) -> None:
        check_settings(self)
        for name in ("hf_overrides", "override_generation_config", "lora_modules"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise StartupError(f"{name} must be a dict")
        if self.speculative and self.draft_model:
            raise StartupError("speculative and draft_model are two ways to draft: choose one")
        if self.n_cpu_moe and self.tensor_parallel_size > 1:
            raise StartupError("n_cpu_moe is for one GPU, and not for tensor parallelism")
        self._check_transfer()

    @property
    def names_drafter(self) -> bool:
        """Whether drafting was asked for, so that a start without it is an error."""
        return bool(self.draft_model) or self.speculative in ("mtp", "ngram")

    @property
    def moves_blocks(self) -> bool:
        """Whether there is a cache tier, or KV transfer."""
        return bool(self.kv_offload_gib or self.kv_cache_dir or self.kv_role)

    def _check_transfer(self) -> None:
        if self.moves_blocks and not self.enable_prefix_caching:
            raise StartupError("kv_offload_gib, kv_cache_dir and kv_role need prefix caching")
        if self.kv_role and len(self.kv_transfer_secret or "") < _SHORTEST_SECRET:
            raise StartupError(
                f"kv_role needs a kv_transfer_secret of at least {_SHORTEST_SECRET} characters, "
                "the same on every worker"
            )
        if self.kv_transfer_host in ("", "0.0.0.0", "::"):
            raise StartupError("kv_transfer_host goes into tickets, so it must name this machine")

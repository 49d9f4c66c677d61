"""A hash of all that a block's bytes depend on, other than what its own digest covers."""

import hashlib
import importlib.util
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from xxhash import xxh3_128

from headrace.engine import options as options_module
from headrace.engine.backends.base import Backend
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.checkpoints.gguf.naming import splits_of
from headrace.engine.checkpoints.hub import PROCESSOR_FILES, QUANTIZER_FILES, weight_files
from headrace.engine.options import EngineOptions

# Every other option counts, so a new one is safe until it is listed here.
_WITHOUT_EFFECT = {
    *("model", "revision", "draft_model", "download_dir", "mmproj"),  # their files count
    *("device", "backend", "dtype", "n_cpu_moe"),  # what they came to counts
    *("tokenizer", "tokenizer_revision", "max_image_tiles"),  # a digest covers tokens and pixels
    "max_image_tokens",
    *("enable_lora", "lora_modules", "lora_dir", "max_loras", "max_lora_rank"),  # and adapters
    *("threads", "gpu_memory_utilization", "kv_cache_tokens", "state_cache_gib"),
    "kv_cache_memory_bytes",
    *("max_num_seqs", "max_num_batched_tokens", "max_stall"),
    *("max_wait", "max_queued_requests", "step_timeout"),
    *("generation_config", "override_generation_config", "max_logprobs"),
    *("speculative", "num_speculative_tokens", "max_sessions", "session_ttl"),
    *("kv_offload_gib", "kv_cache_dir", "kv_cache_dir_gib", "kv_role"),
    *("kv_transfer_secret", "kv_transfer_host", "kv_transfer_port", "kv_transfer_ttl"),
}
_CODE = (
    "backends",
    "cache",
    "checkpoints",
    "models",
    "worker",
)  # the engine's folders that shape a block
_LIBRARIES = ("torch", "triton", "transformers")
_READERS = 8


def fingerprint(
    options: EngineOptions, backend: Backend, layout: CacheLayout, models: Sequence[Path]
) -> bytes:
    """Hashes the weights, options, code and libraries that a block's bytes depend on.

    `models` are the paths of the served model and its draft model, whose weights are read whole.
    """
    files = [file for model in models for file in _model_files(model)] + _code_files()
    with ThreadPoolExecutor(_READERS) as readers:
        contents = list(readers.map(_hash_file, files))
    names = {option.name for option in fields(EngineOptions)} - _WITHOUT_EFFECT
    facts = [
        contents,
        {name: getattr(options, name) for name in names},
        [backend.name, backend.instruction_set, backend.device.type, backend.dtype],
        backend.placement,
        backend.warnings,  # they name each faster path that was passed over
        layout,
        [_version(library) for library in _LIBRARIES],
    ]
    text = json.dumps(facts, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _model_files(model: Path) -> list[Path]:
    if model.is_dir():
        names = ("config.json", *PROCESSOR_FILES, *QUANTIZER_FILES.values(), *weight_files(model))
        return [model / name for name in names if (model / name).exists()]
    return [model.with_name(name) for name in splits_of(model.name)]  # a GGUF file


def _code_files() -> list[Path]:
    engine = Path(options_module.__file__).parent
    files = [file for folder in _CODE for file in sorted((engine / folder).rglob("*.py"))]
    # An editable install keeps the compiled kernels elsewhere.
    native = importlib.util.find_spec("headrace.engine.backends.cpu._native")
    return [*files, Path(native.origin)] if native and native.origin else files


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None

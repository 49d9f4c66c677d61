"""Every setting of the server, once. A field is a flag and a HEADRACE_* variable of its name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from headrace.engine.errors import StartupError
from headrace.engine.fields.declaration import NOT_NEGATIVE, PORT, POSITIVE, setting
from headrace.engine.options import EngineOptions

MIB = 1 << 20

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/*\sA-Z]+")  # as a browser would send it


# Those that cannot differ between the models of one server.
SERVER_WIDE = frozenset(
    {
        *("host", "port", "grpc_port", "root_path", "ssl_certfile", "ssl_keyfile", "grpc_tls"),
        *("engine_process", "drain_timeout", "log_level", "otlp_traces_endpoint"),
        *("max_memory_gib", "gpu_memory_utilization", "data_dir", "storage"),
        *("api_key", "keys", "allow_no_key", "public_metrics", "grpc_trust_router"),
        *("allowed_origins", "client_timeout", "max_body_bytes"),
        *("max_json_depth", "max_json_objects", "max_json_values"),
        *("responses_store_bytes", "max_upload_bytes", "max_batch_lines", "max_stored_bytes"),
    }
)


@dataclass(frozen=True, kw_only=True)
class Settings(EngineOptions):
    """The engine's options and the gateway's own."""

    host: str = setting("127.0.0.1", "Server", "Address to listen on.")
    port: int = setting(8000, "Server", "HTTP port; 0 takes any free one.", PORT)
    grpc_port: int | None = setting(None, "Server", "Also serve gRPC, on this port.", PORT)
    served_model_name: str | None = setting(
        None, "Server", "The model's name in the API, if not MODEL."
    )
    model_aliases: tuple[str, ...] = setting(
        (), "Server", "More names that the model answers to; repeat, or use commas."
    )
    load: Literal["at-start", "on-demand"] = setting(
        "at-start", "Server", "With `models:` in --config: when to load a model."
    )
    max_memory_gib: float | None = setting(
        None,
        "Server",
        "With `models:`: the host memory for all; else most of what is free.",
        POSITIVE,
    )
    root_path: str = setting("", "Server", "The prefix under which a proxy serves this server.")
    ssl_certfile: Path | None = setting(None, "Server", "Serve HTTPS, with this PEM certificate.")
    ssl_keyfile: Path | None = setting(None, "Server", "Its key, if that has a file of its own.")
    grpc_tls: bool = setting(True, "Server", "Use that certificate for gRPC too.")
    engine_process: bool = setting(True, "Server", "Run the engine in a process of its own.")
    drain_timeout: float = setting(
        30.0, "Server", "Seconds that running requests get after SIGTERM.", NOT_NEGATIVE
    )
    data_dir: Path | None = setting(
        None, "Server", "Folder for files, batches and stored responses; else one in your home."
    )
    storage: bool = setting(
        True, "Server", "Keep files, batches and responses. Off, requests to keep them are refused."
    )
    log_level: Literal["debug", "info", "warning", "error"] = setting(
        "info", "Server", "The least severe messages to log."
    )
    otlp_traces_endpoint: str | None = setting(
        None, "Server", "Send OpenTelemetry traces to this OTLP/HTTP URL."
    )

    chat_template: str | None = setting(
        None, "Decoding", "A Jinja file or text, in place of the model's template."
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = setting(
        None, "Decoding", "Variables for the chat template, unless a request sets them."
    )
    tool_call_parser: str = setting(
        "auto", "Decoding", "auto, a format such as hermes or qwen3_coder, or a name from vLLM."
    )
    reasoning_parser: str = setting(
        "auto", "Decoding", "auto, none, qwen3, deepseek_r1, mistral, or a name from vLLM."
    )
    reasoning_budget: int = setting(
        -1, "Decoding", "Tokens for a thought, unless a request says. 0: no thought; -1: no limit."
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = setting(
        "raw_logprobs", "Decoding", "Report the model's own logprobs, or those sampled from."
    )
    return_tokens_as_token_ids: bool = setting(
        False, "Decoding", "In logprobs, write each token as token_id:N."
    )
    truncate_embeddings: bool = setting(
        False, "Decoding", "Cut an embedding input to the context, unless its request says not to."
    )
    embed_token_ids: bool = setting(
        False, "Decoding", "Take token ids sent to /v1/embeddings to be this model's."
    )

    api_key: str | None = setting(None, "Access", "Require this key.", secret=True)
    keys: Path | None = setting(
        None, "Access", "Require a key from this TOML file of keys and quotas."
    )
    allow_no_key: bool = setting(
        False, "Access", "Serve other machines without a key: anyone who can reach the port."
    )
    public_metrics: bool = setting(False, "Access", "Serve /metrics without a key.")
    grpc_trust_router: bool = setting(
        False, "Access", "Serve the gRPC worker protocol without keys."
    )
    allowed_origins: tuple[str, ...] = setting(
        (), "Access", "Foreign origins whose pages may call; repeat, or use commas."
    )
    allowed_media_domains: tuple[str, ...] = setting(
        (), "Access", "Hosts that images may be fetched from; repeat, or use commas."
    )

    max_body_bytes: int = setting(32 * MIB, "Limits", "Size of a request body.", POSITIVE)
    max_json_depth: int = setting(64, "Limits", "Nesting of a request body.", POSITIVE)
    max_json_objects: int = setting(
        32_768, "Limits", "Objects and arrays in a request body.", POSITIVE
    )
    max_json_values: int = setting(
        1_000_000, "Limits", "Commas and opening brackets in a request body.", POSITIVE
    )
    max_prompt_chars: int = setting(
        8_000_000, "Limits", "Characters of text in a request.", POSITIVE
    )
    max_prompts: int = setting(2048, "Limits", "Prompts in a request, times n.", POSITIVE)
    max_n: int = setting(128, "Limits", "n and best_of.", POSITIVE)
    max_reply_bytes: int = setting(
        128 * MIB, "Limits", "Size that a reply may reach, as estimated beforehand.", POSITIVE
    )
    max_stops: int = setting(64, "Limits", "Stop strings in a request.", NOT_NEGATIVE)
    max_stop_chars: int = setting(1024, "Limits", "Characters in a stop string.", POSITIVE)
    max_logit_bias: int = setting(
        1024, "Limits", "Entries in logit_bias, and in stop_token_ids.", NOT_NEGATIVE
    )
    max_images: int = setting(16, "Limits", "Images in a request.", NOT_NEGATIVE)
    max_image_bytes: int = setting(20 * MIB, "Limits", "Size of an image file.", POSITIVE)
    max_image_pixels: int = setting(50_000_000, "Limits", "Pixels in an image.", POSITIVE)
    responses_store_bytes: int = setting(
        256 * MIB, "Limits", "Disk for stored responses.", NOT_NEGATIVE
    )
    max_upload_bytes: int = setting(200 * MIB, "Limits", "Size of an uploaded file.", POSITIVE)
    max_batch_lines: int = setting(50_000, "Limits", "Requests in a batch.", POSITIVE)
    max_stored_bytes: int = setting(
        10_240 * MIB,
        "Limits",
        "Disk for each key's files, batches and conversations.",
        NOT_NEGATIVE,
    )
    client_timeout: float = setting(
        60.0, "Limits", "Seconds that a client may take to send, or go without reading.", POSITIVE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.root_path[:1] not in ("", "/") or self.root_path.startswith("//"):
            raise StartupError(f"root_path must be a path like /llm, not {self.root_path!r}")
        for name in (self.name, *self.model_aliases):
            if name in (self.lora_modules or {}):
                raise StartupError(f"{name} names both the model and one of lora_modules")
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                form = "* or like https://example.com:8443, in lower case and with no path"
                raise StartupError(f"allowed_origins must each be {form}, not {origin!r}")

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    def engine_options(self) -> dict[str, Any]:
        """The keyword arguments of `Engine`."""
        return {option.name: getattr(self, option.name) for option in fields(EngineOptions)}

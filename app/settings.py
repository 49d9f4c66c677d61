"""Every setting of the server, once. A field is a flag and a HEADRACE_* variable of its name."""

import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions

MIB = 1 << 20

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/*\sA-Z]+")  # as a browser would send it

_POSITIVE = (
    "max_body_bytes",
    "max_json_depth",
    "max_json_objects",
    "max_json_values",
    "max_prompt_chars",
    "max_prompts",
    "max_n",
    "max_stop_chars",
    "max_image_bytes",
    "max_image_pixels",
    "client_timeout",
)
_NOT_NEGATIVE = (
    "max_stops",
    "max_logit_bias",
    "max_images",
    "responses_store_bytes",
    "drain_timeout",
)


@dataclass(frozen=True, kw_only=True)
class Settings(EngineOptions):
    """The engine's options and the gateway's own. `app.flags` says what each is for."""

    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    served_model_name: str | None = None
    drain_timeout: float = 30.0

    chat_template: str | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    responses_store_bytes: int = 256 * MIB

    api_key: str | None = field(default=None, repr=False)
    keys: Path | None = None
    public_metrics: bool = False
    grpc_trust_router: bool = False
    allowed_origins: tuple[str, ...] = ()
    allowed_media_domains: tuple[str, ...] = ()

    max_body_bytes: int = 32 * MIB
    max_json_depth: int = 64
    max_json_objects: int = 32_768
    max_json_values: int = 1_000_000
    max_prompt_chars: int = 8_000_000
    max_prompts: int = 2048
    max_n: int = 128
    max_stops: int = 64
    max_stop_chars: int = 1024
    max_logit_bias: int = 1024
    max_images: int = 16
    max_image_bytes: int = 20 * MIB
    max_image_pixels: int = 50_000_000
    client_timeout: float = 60.0

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    otlp_traces_endpoint: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _POSITIVE:
            if not (value := getattr(self, name)) > 0:
                raise StartupError(f"{name} must be above 0, not {value}")
        for name in _NOT_NEGATIVE:
            if not (value := getattr(self, name)) >= 0:
                raise StartupError(f"{name} must be 0 or more, not {value}")
        for name in ("port", "grpc_port"):
            if not 0 <= (value := getattr(self, name) or 0) <= 65535:
                raise StartupError(f"{name} must be between 0 and 65535, not {value}")
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                form = "* or like https://example.com:8443, in lower case and with no path"
                raise StartupError(f"allowed_origins must each be {form}, not {origin!r}")

    def engine_options(self) -> dict[str, Any]:
        """The keyword arguments of `Engine`."""
        return {option.name: getattr(self, option.name) for option in fields(EngineOptions)}

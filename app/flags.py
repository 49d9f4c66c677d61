"""Turns the fields of `Settings` into the flags and variables of `headrace serve`."""

import inspect
from dataclasses import Field, fields
from typing import Annotated, Any, get_origin, get_type_hints

import typer

from headrace.app.settings import Settings

# By section of --help. docs/configuration.md says more.
_HELP = {
    "Server": {
        "host": "Address to listen on.",
        "port": "HTTP port; 0 takes any free one.",
        "grpc_port": "Also serve gRPC, on this port.",
        "served_model_name": "The model's name in the API, if not MODEL.",
        "drain_timeout": "Seconds that running requests get after SIGTERM.",
        "log_level": "The least severe messages to log.",
        "otlp_traces_endpoint": "Send OpenTelemetry traces to this OTLP/HTTP URL.",
    },
    "Device": {
        "device": "auto, cpu, cuda or cuda:N.",
        "backend": "The kernels to run; reference is plain torch.",
        "dtype": "Precision of the weights and the cache.",
        "quantization": "Quantize the weights while loading.",
        "threads": "CPU threads for kernels; else the cores available.",
        "gpu_memory_utilization": "Share of the GPU's memory to use.",
        "enforce_eager": "Do not use CUDA graphs.",
        "batch_invariant": "On CUDA, give the same answer under any load.",
    },
    "Batching": {
        "max_model_len": "Tokens of prompt and output; else the model's context.",
        "max_num_seqs": "Sequences in the batch; else 32 on a CPU, 256 on a GPU.",
        "max_num_batched_tokens": "Most tokens in a step; else 512 on a CPU, 8192 on a GPU.",
        "kv_cache_tokens": "Size of the KV cache; else chosen from free memory.",
        "block_size": "Tokens in a block of the cache.",
        "enable_prefix_caching": "Reuse what was computed for earlier prompts.",
        "max_wait": "Refuse a request whose first token would take more seconds.",
        "max_queued_requests": "Sequences that may wait beyond those running.",
        "step_timeout": "Seconds after which a step counts as stuck.",
    },
    "Decoding": {
        "chat_template": "A Jinja file or text, in place of the model's template.",
        "tool_call_parser": "auto, hermes, llama3_json or mistral.",
        "reasoning_parser": "auto, none, qwen3, deepseek_r1 or mistral.",
        "speculative": "Draft tokens by looking them up in the context.",
        "draft_model": "Draft tokens with this smaller model.",
        "num_speculative_tokens": "Most tokens drafted in a step.",
        "early_exit_threshold": "Let tokens leave a looped model early; below 1.",
        "loop_kv": "A looped model's cache; shared is smaller, and lossy.",
    },
    "Access": {
        "api_key": "Require this key.",
        "keys": "Require a key from this TOML file of keys and quotas.",
        "public_metrics": "Serve /metrics without a key.",
        "grpc_trust_router": "Serve the gRPC worker protocol without keys.",
        "allowed_origins": "Foreign origins whose pages may call; repeat, or use commas.",
        "allowed_media_domains": "Hosts that images may be fetched from; repeat, or use commas.",
    },
    "Limits": {
        "max_body_bytes": "Size of a request body.",
        "max_json_depth": "Nesting of a request body.",
        "max_json_objects": "Objects and arrays in a request body.",
        "max_json_values": "Commas and opening brackets in a request body.",
        "max_prompt_chars": "Characters of text in a request.",
        "max_prompts": "Prompts in a request, times n.",
        "max_n": "n and best_of.",
        "max_stops": "Stop strings in a request.",
        "max_stop_chars": "Characters in a stop string.",
        "max_logit_bias": "Entries in logit_bias, and in stop_token_ids.",
        "max_logprobs": "Alternatives for each token.",
        "max_images": "Images in a request.",
        "max_image_bytes": "Size of an image file.",
        "max_image_pixels": "Pixels in an image.",
        "max_image_tiles": "Tiles of an image whose detail is high.",
        "max_sessions": "Open sessions.",
        "session_ttl": "Seconds after which an idle session expires.",
        "responses_store_bytes": "Memory for stored responses.",
        "client_timeout": "Seconds that a client may take to send, or go without reading.",
    },
}
_MODEL_HELP = "A Hugging Face hub id, or a folder."


def signature() -> inspect.Signature:
    """For typer, which reads a command's flags from its signature."""
    hints, settings = get_type_hints(Settings), {field.name: field for field in fields(Settings)}
    model = typer.Argument(envvar="HEADRACE_MODEL", help=_MODEL_HELP)
    parameters = [_parameter(settings["model"], str, model)]
    for section, described in _HELP.items():
        for name, text in described.items():
            option = typer.Option(
                envvar=f"HEADRACE_{name.upper()}",
                help=text,
                rich_help_panel=section,
                show_envvar=False,
            )
            parameters.append(_parameter(settings[name], hints[name], option))
    return inspect.Signature(parameters)


def to_settings(flags: dict[str, Any]) -> Settings:
    for field in fields(Settings):
        if field.default == ():
            items = ",".join(flags[field.name] or ()).split(",")
            flags[field.name] = tuple(filter(None, map(str.strip, items)))
    return Settings(**flags)


def _parameter(field: Field[Any], hint: Any, flag: Any) -> inspect.Parameter:
    default = field.default
    if get_origin(hint) is tuple:
        hint, default = list[str] | None, None
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(field.name, kind, default=default, annotation=Annotated[hint, flag])

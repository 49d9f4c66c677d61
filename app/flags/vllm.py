"""What each flag of `vllm serve` means here. docs/switching.md lists them for users."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, get_args, get_type_hints

from headrace.app.flags.declared import read_setting
from headrace.app.flags.flag import Flag, Note, Takes, Values
from headrace.app.flags.values import read_json_or_text, read_object
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions

SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-O": "--optimization-level",
}

_QUANTIZATIONS = get_args(get_args(get_type_hints(EngineOptions)["quantization"])[0])
# vLLM's names for the formats that a checkpoint's own files name.
_STORED_FORMATS = (
    "awq",
    "awq_marlin",
    "compressed-tensors",
    "gguf",
    "gptq",
    "gptq_marlin",
    "modelopt",
    "modelopt_fp4",
    "moe_wna16",
    "mxfp4",
)
_OWN_KERNELS = "the engine chooses its own kernels"
_CHUNKED = "prompts always run in chunks, which --max-stall bounds"
_FROM_FILES = "the model's files decide whether it generates or embeds"
_TRANSFORMERS = "use the model's files in transformers' format, with safetensors"
_STATES = "prefixes resume from saved states, as many as --state-cache-gib holds"
_PROXY = "put a proxy in front"

# Switches that ask for what is done anyway.
_ALWAYS = (
    "--async-scheduling",
    "--disable-cascade-attn",
    "--disable-custom-all-reduce",
    "--disable-fastapi-docs",
    "--disable-log-requests",
    "--disable-log-stats",
    "--disable-uvicorn-access-log",
    "--enable-auto-tool-choice",
    "--enable-chunked-prefill",
    "--enable-prompt-tokens-details",
    "--enable-reasoning",
    "--enable-request-id-headers",
    "--enable-server-load-tracking",
    "--use-v2-block-manager",
)
# Switches, and then flags with a value, that can be passed over without harm to a request.
_NOTED_SWITCHES = {
    "--trust-remote-code": "a model's own code is never run",
    "--fully-sharded-loras": "each rank holds what its share of a layer needs",
    "--enable-log-requests": "every request is logged, and never its text",
    "--enable-per-request-metrics": "each request's times are in its log line and its trace",
    "--enable-expert-parallel": "each rank holds a share of every expert",
    "--disable-frontend-multiprocessing": "--no-engine-process gives one process",
    "--enable-flashinfer-autotune": _OWN_KERNELS,
    "--skip-mm-profiling": "images are bounded by --max-images and --max-image-tokens",
    "--no-enable-chunked-prefill": _CHUNKED,
    "--no-async-scheduling": "scheduling overlaps the step wherever it can",
    "--no-enable-auto-tool-choice": "tool calls are always parsed",
}
_NOTED = {
    "--seed": "give each request its own seed",
    "--swap-space": "--kv-offload-gib keeps blocks in host memory",
    "--max-cpu-loras": "every adapter stays in the host's memory",
    "--lora-dtype": "adapters follow --dtype",
    "--lora-extra-vocab-size": "an adapter with tokens of its own is refused",
    "--max-log-len": "a request's text is never logged",
    "--code-revision": "a model's own code is never run",
    "--api-server-count": "one process serves HTTP",
    "--distributed-executor-backend": "ranks are processes on this machine",
    "--mm-encoder-tp-mode": "each rank holds the whole vision tower",
    "--mm-processor-cache-gb": "images are cached with their prompts",
    "--chat-template-content-format": "it is found from the template",
    "--prefix-caching-hash-algo": "blocks are hashed with BLAKE2",
    "--scheduling-policy": "keys take turns, and priority orders a key's own requests",
    "--guided-decoding-backend": "grammars are always llguidance's",
    "--structured-outputs-config": "grammars are always llguidance's",
    "--long-prefill-token-threshold": _CHUNKED,
    "--max-num-partial-prefills": _CHUNKED,
    "--num-scheduler-steps": "scheduling overlaps the step wherever it can",
    "--attention-backend": _OWN_KERNELS,
    "--compilation-config": _OWN_KERNELS,
    "--max-seq-len-to-capture": _OWN_KERNELS,
    "--max-cudagraph-capture-size": _OWN_KERNELS,
    "--optimization-level": _OWN_KERNELS,
    "--model-impl": _OWN_KERNELS,
    "--moe-backend": _OWN_KERNELS,
    "--mamba-backend": _OWN_KERNELS,
    "--gdn-prefill-backend": _OWN_KERNELS,
    "--mm-encoder-attn-backend": _OWN_KERNELS,
    "--mamba-cache-mode": _STATES,
    "--mamba-block-size": _STATES,
    "--mamba-cache-dtype": "recurrent states are float32",
    "--mamba-ssm-cache-dtype": "recurrent states are float32",
    "--mm-processor-cache-type": "images are cached with their prompts",
    "--safetensors-load-strategy": "the engine chooses how to read the weights",
    "--stream-interval": "tokens are merged into one chunk whenever the gateway is busy",
    "--ngram-prompt-lookup-max": "the engine chooses the length of a match",
}
# Flags that are accepted with these values only, and what to do about another.
_ONLY = {
    "--pipeline-parallel-size": (("1",), "use --tensor-parallel-size"),
    "--data-parallel-size": (("1",), "start a server for each replica, behind a router"),
    "--cpu-offload-gb": (
        ("0", "0.0"),
        "experts stay on the host as needed; see --n-cpu-moe",
    ),
    "--kv-offloading-backend": (("native",), "use native, or --kv-cache-dir for a disk"),
    "--load-format": (("auto", "safetensors", "gguf"), "use safetensors or a GGUF file"),
    "--config-format": (("auto", "hf"), _TRANSFORMERS),
    "--tokenizer-mode": (("auto", "hf", "slow"), "use a tokenizer.json, with --tokenizer"),
    "--task": (("auto", "generate", "embed", "embedding", "score"), _FROM_FILES),
    "--runner": (("auto", "generate", "pooling"), _FROM_FILES),
    "--convert": (("auto", "none", "embed"), _FROM_FILES),
    "--response-role": (("assistant",), "replies have the role assistant"),
}
_LACKING = {
    "--default-mm-loras": "name the adapter as each request's model",
    "--kv-events-config": "--grpc-port serves cache events to a router",
    "--num-gpu-blocks-override": "use --kv-cache-tokens",
    "--hf-token": "set HF_TOKEN",
    "--logits-processors": "use logit_bias or a grammar in the request",
    "--tool-parser-plugin": "use one of the formats of --tool-call-parser",
    "--mm-processor-kwargs": "use --max-image-tokens or --max-image-tiles",
    "--allowed-local-media-path": "send images as data URLs",
    "--pooler-config": "pooling follows the model's modules.json",
    "--override-pooler-config": "pooling follows the model's modules.json",
    "--skip-tokenizer-init": "name one with --tokenizer; prompts may still be token ids",
    "--disable-sliding-window": "a model keeps its own window",
    "--enable-sleep-mode": "stop the server to free its device",
    "--weight-transfer-config": "restart the server to load new weights",
    "--uds": "use --host and --port",
    "--middleware": _PROXY,
    "--ssl-ca-certs": f"for client certificates, {_PROXY}",
    "--ssl-cert-reqs": f"for client certificates, {_PROXY}",
    "--enable-ssl-refresh": "restart the server to load a new certificate",
    "--allow-credentials": "pages send their key in a header, given --allowed-origins",
    "--allowed-methods": "--allowed-origins allows every method",
    "--allowed-headers": "--allowed-origins allows every header",
}


def _speculation(texts: list[str]) -> Values:
    config = read_object(texts, "--speculative-config")
    model, count = config.get("model"), config.get("num_speculative_tokens")
    implied = "ngram" if model in ("ngram", "[ngram]") else "draft_model" if model else "mtp"
    method = str(config.get("method") or implied)
    values = read_setting("num_speculative_tokens", [str(count)]) if count else {}
    is_mtp = method.rpartition("_")[2] == "mtp"  # older names have the family first
    if method == "ngram" or (is_mtp and not model):
        return values | {"speculative": "mtp" if is_mtp else "ngram"}
    if not (is_mtp or method in ("draft_model", "dflash")) or not model or config.get("revision"):
        advice = "use mtp, ngram, dflash, or a draft model by its name or folder"
        raise _lacking(f"--speculative-config with the method {method}", advice)
    return values | {"draft_model": str(model)}


def _image_limit(texts: list[str]) -> Values:
    if texts[0].lstrip().startswith("{"):
        limits = read_object(texts, "--limit-mm-per-prompt")
    else:  # the older image=4,video=0
        limits = dict(part.partition("=")[::2] for part in ",".join(texts).split(","))
    images = limits.get("image")
    images = images.get("count") if isinstance(images, dict) else images
    return {} if images is None else read_setting("max_images", [str(images)])


def _transfer(texts: list[str]) -> Values:
    """The role is kept. The connector is always our own, so all workers must be Headrace."""
    roles = {"kv_producer": "prefill", "kv_consumer": "decode"}
    role = str(read_object(texts, "--kv-transfer-config").get("kv_role"))
    if role not in roles:
        advice = (
            "use --kv-role prefill or decode, or --kv-offload-gib and --kv-cache-dir to offload"
        )
        raise _lacking(f"--kv-transfer-config with the kv_role {role}", advice)
    return {"kv_role": roles[role]}


def _log_level(words: list[str]) -> Values:
    level = {"trace": "debug", "critical": "error"}.get(words[-1], words[-1])
    return read_setting("log_level", [level], "--uvicorn-log-level")


def _served_names(words: list[str]) -> Values:
    aliases = read_setting("model_aliases", words[1:]) if words[1:] else {}
    return {"served_model_name": words[0], **aliases}


def _api_key(words: list[str]) -> Values:
    if len(words) > 1:
        raise _lacking("--api-key with several keys", "list them in a file for --keys")
    return {"api_key": words[0]}


def _origins(words: list[str]) -> Values:
    """vLLM takes a JSON list."""
    lists = [read_json_or_text(word) if word.startswith("[") else word for word in words]
    origins = [each for given in lists for each in (given if isinstance(given, list) else [given])]
    return read_setting("allowed_origins", [str(origin) for origin in origins])


def _quantization(words: list[str]) -> Values | Note:
    method = words[0]
    if method in _STORED_FORMATS:
        return _no_effect(
            f"--quantization {method}", "a checkpoint's files say how it is quantized"
        )
    if method not in (*_QUANTIZATIONS, "None", "none"):
        advice = f"use {' or '.join(_QUANTIZATIONS)}, or a checkpoint in AWQ, GPTQ, FP8 or GGUF"
        raise _lacking(f"--quantization {method}", advice)
    return {"quantization": method} if method in _QUANTIZATIONS else {}


def _cache_dtype(words: list[str]) -> Values:
    if words[0] not in ("auto", "fp8", "fp8_e4m3"):
        raise _lacking(f"--kv-cache-dtype {words[0]}", "use fp8, or auto to follow --dtype")
    return {"kv_cache_dtype": words[0].removesuffix("_e4m3")}


def _logprobs_mode(words: list[str]) -> Values:
    if words[0].endswith("_logits"):
        raise _lacking(f"--logprobs-mode {words[0]}", "use raw_logprobs or processed_logprobs")
    return read_setting("logprobs_mode", words)


# Flags that set one of ours under another name.
_RENAMED: dict[str, Callable[[list[str]], Values]] = {
    "--speculative-config": _speculation,
    "--speculative-model": lambda words: _speculation([json.dumps({"model": words[-1]})]),
    "--limit-mm-per-prompt": _image_limit,
    "--uvicorn-log-level": _log_level,
    "--kv-transfer-config": _transfer,
    "--kv-offloading-size": partial(read_setting, "kv_offload_gib", source="--kv-offloading-size"),
    "--rope-scaling": lambda texts: {
        "hf_overrides": {"rope_scaling": read_object(texts, "--rope-scaling")}
    },
    "--rope-theta": lambda words: {"hf_overrides": {"rope_theta": read_json_or_text(words[-1])}},
}
# Flags that both have, and to which vLLM gives other values: the fields that change in our `Flag`.
_RESPELLED: dict[str, dict[str, Any]] = {
    "--served-model-name": {"read": _served_names, "takes": Takes.SEVERAL},
    "--api-key": {"read": _api_key, "takes": Takes.SEVERAL},
    "--allowed-media-domains": {"takes": Takes.SEVERAL},
    "--allowed-origins": {"read": _origins},
    "--quantization": {"read": _quantization},
    "--kv-cache-dtype": {"read": _cache_dtype},
    "--logprobs-mode": {"read": _logprobs_mode},
}


def respelled(flag: Flag) -> Flag:
    """Returns one of our flags, widened to take vLLM's values too."""
    return replace(flag, **_RESPELLED.get(flag.name, {}))


def foreign_flags() -> list[Flag]:
    """Returns the flags that only vLLM has. The `--no-` form of each turns off what we lack."""
    switches: dict[str, Values] = {name: {} for name in _ALWAYS}
    flags = [
        *(_fixed(name, values, Takes.NOTHING) for name, values in switches.items()),
        *(_fixed(n, _no_effect(n, why), Takes.NOTHING) for n, why in _NOTED_SWITCHES.items()),
        *(_fixed(name, _no_effect(name, why), Takes.ONE) for name, why in _NOTED.items()),
        *(Flag(name, partial(_accept_only, name, *rule)) for name, rule in _ONLY.items()),
        *(
            Flag(name, partial(_refuse, name, advice), Takes.ANY)
            for name, advice in _LACKING.items()
        ),
        *(Flag(name, read, adds_up=True) for name, read in _RENAMED.items()),
    ]
    return [*(_fixed(f"--no-{flag.name[2:]}", {}, Takes.NOTHING) for flag in flags), *flags]


def _fixed(name: str, reading: Values | Note, takes: Takes) -> Flag:
    return Flag(name, lambda _: reading, takes, adds_up=takes is Takes.ONE)


def _accept_only(name: str, accepted: tuple[str, ...], advice: str, words: list[str]) -> Values:
    if words[0] not in accepted:
        raise _lacking(f"{name} {words[0]}", advice)
    return {}


def _refuse(name: str, advice: str, words: list[str]) -> NoReturn:
    raise _lacking(name, advice)


def _no_effect(what: str, reason: str) -> Note:
    return Note(f"{what} has no effect: {reason}")


def _lacking(what: str, advice: str) -> StartupError:
    return StartupError(f"{what} is not supported: {advice}")

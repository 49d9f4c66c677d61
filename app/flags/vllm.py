"""What each flag of `vllm serve` means here. docs/switching.md lists them for users."""

import json
from collections.abc import Callable
from typing import get_args, get_type_hints

from headrace.app.flags import lora
from headrace.app.flags.values import read_object
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions

Flags = dict[str, list[str]]

SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-O": "--optimization-level",
    **{f"-O{level}": "--optimization-level" for level in range(4)},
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
    "moe_wna16",
    "mxfp4",
)
_OWN_KERNELS = "the engine chooses its own kernels"
_CHUNKED = "prompts always run in chunks, which --max-stall bounds"
_FROM_FILES = "the model's files decide whether it generates or embeds"
_TRANSFORMERS = "use the model's files in transformers' format, with safetensors"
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
    "--ngram-prompt-lookup-max": "the engine chooses the length of a match",
}
# Flags that are accepted with these values only, and what to do about another.
_ONLY = {
    "--pipeline-parallel-size": (("1",), "use --tensor-parallel-size"),
    "--data-parallel-size": (("1",), "start a server for each replica, behind a router"),
    "--cpu-offload-gb": (("0", "0.0"), "the weights must fit on the device"),
    "--kv-offloading-backend": (("native",), "use native, or --kv-cache-dir for a disk"),
    "--load-format": (("auto", "safetensors", "gguf"), "use safetensors or a GGUF file"),
    "--config-format": (("auto", "hf"), _TRANSFORMERS),
    "--tokenizer-mode": (("auto", "hf", "slow"), "use a tokenizer.json, with --tokenizer"),
    "--task": (("auto", "generate", "embed", "embedding", "score"), _FROM_FILES),
    "--runner": (("auto", "generate", "pooling"), _FROM_FILES),
    "--convert": (("auto", "none", "embed"), _FROM_FILES),
    "--response-role": (("assistant",), "replies have the role assistant"),
    "--logprobs-mode": (("raw_logprobs",), "send logprobs_mode with each request"),
}
_LACKING = {
    "--default-mm-loras": "name the adapter as each request's model",
    "--kv-events-config": "--grpc-port serves cache events to a router",
    "--kv-cache-memory-bytes": "use --kv-cache-tokens",
    "--num-gpu-blocks-override": "use --kv-cache-tokens",
    "--hf-token": "set HF_TOKEN",
    "--logits-processors": "use logit_bias or a grammar in the request",
    "--tool-parser-plugin": "use one of the formats of --tool-call-parser",
    "--default-chat-template-kwargs": "send chat_template_kwargs with each request",
    "--return-tokens-as-token-ids": "send return_token_ids with each request",
    "--mm-processor-kwargs": "use --max-image-tiles",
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


def _speculation(text: str) -> Flags:
    config = read_object(text, "--speculative-config")
    model, count = config.get("model"), config.get("num_speculative_tokens")
    method = config.get("method") or ("ngram" if model in ("ngram", "[ngram]") else "draft_model")
    flags = {"--num-speculative-tokens": [str(count)]} if count else {}
    if method == "ngram":
        return flags | {"--speculative": ["ngram"]}
    if method != "draft_model" or not model or config.get("revision"):
        advice = "use ngram, or a draft model by its name or folder"
        raise _lacking(f"--speculative-config with the method {method}", advice)
    return flags | {"--draft-model": [str(model)]}


def _image_limit(text: str) -> Flags:
    if text.lstrip().startswith("{"):
        limits = read_object(text, "--limit-mm-per-prompt")
    else:  # the older image=4,video=0
        limits = dict(part.partition("=")[::2] for part in text.split(","))
    images = limits.get("image")
    images = images.get("count") if isinstance(images, dict) else images
    return {} if images is None else {"--max-images": [str(images)]}


def _transfer(text: str) -> Flags:
    """The role is kept. The connector is always our own, so all workers must be Headrace."""
    roles = {"kv_producer": "prefill", "kv_consumer": "decode"}
    role = str(read_object(text, "--kv-transfer-config").get("kv_role"))
    if role not in roles:
        advice = (
            "use --kv-role prefill or decode, or --kv-offload-gib and --kv-cache-dir to offload"
        )
        raise _lacking(f"--kv-transfer-config with the kv_role {role}", advice)
    return {"--kv-role": [roles[role]]}


def _log_level(level: str) -> Flags:
    return {"--log-level": [{"trace": "debug", "critical": "error"}.get(level, level)]}


_RENAMED: dict[str, Callable[[str], Flags]] = {
    "--speculative-config": _speculation,
    "--speculative-model": lambda model: _speculation(json.dumps({"model": model})),
    "--limit-mm-per-prompt": _image_limit,
    "--uvicorn-log-level": _log_level,
    "--kv-transfer-config": _transfer,
    "--kv-offloading-size": lambda gib: {"--kv-offload-gib": [gib]},
    "--rope-scaling": lambda text: {
        "--hf-overrides.rope_scaling": [json.dumps(read_object(text, "--rope-scaling"))]
    },
    "--rope-theta": lambda text: {"--hf-overrides.rope_theta": [text]},
}
KNOWN = {*_ALWAYS, *_NOTED_SWITCHES, *_NOTED, *_ONLY, *_LACKING, *_RENAMED}


def is_known(flag: str) -> bool:
    return flag in KNOWN or flag.replace("--no-", "--", 1) in KNOWN


def most_values(flag: str) -> float:
    """A flag that will be refused takes all the words that follow it."""
    if flag in _ALWAYS or flag in _NOTED_SWITCHES or flag.startswith("--no-"):
        return 0
    return 1 if flag in KNOWN and flag not in _LACKING else float("inf")


def translate(flag: str, values: list[str], *, is_ours: bool) -> tuple[Flags, str | None]:
    """Our flags that do the same, and a note if there is cause for one."""
    if flag == "--quantization" and values and values[0] in _STORED_FORMATS:
        return {}, f"{flag} {values[0]} has no effect: a checkpoint's files say how it is quantized"
    if is_ours:
        return _respell(flag, values), None
    if reason := _NOTED_SWITCHES.get(flag) or _NOTED.get(flag):
        return {}, f"{flag} has no effect: {reason}"
    if flag in _LACKING:
        raise _lacking(flag, _LACKING[flag])
    if flag not in _ONLY and flag not in _RENAMED:  # done anyway, or turns off what we lack
        return {}, None
    if not values:
        raise StartupError(f"{flag} needs a value")
    if flag in _RENAMED:
        return _RENAMED[flag](values[0]), None
    accepted, advice = _ONLY[flag]
    if values[0] not in accepted:
        raise _lacking(f"{flag} {values[0]}", advice)
    return {}, None


def _respell(flag: str, values: list[str]) -> Flags:
    """A flag that both have, and to which vLLM gives other values."""
    match flag, values:
        case "--served-model-name", [name, *aliases] if aliases:
            return {flag: [name], "--model-aliases": aliases}
        case lora.FLAG, [_, *_]:
            return {flag: [lora.modules_as_object(values)]}
        case "--api-key", [_, _, *_]:
            raise _lacking("--api-key with several keys", "list them in a file for --keys")
        case "--allowed-origins", [text] if text.startswith("["):
            origins = read_object(f'{{"origins": {text}}}', flag)["origins"]
            return {flag: [",".join(map(str, origins))]}
        case "--quantization", ["None" | "none"]:
            return {}
        case "--quantization", [method] if method not in _QUANTIZATIONS:
            advice = f"use {' or '.join(_QUANTIZATIONS)}, or a checkpoint in AWQ, GPTQ, FP8 or GGUF"
            raise _lacking(f"{flag} {method}", advice)
        case "--kv-cache-dtype", ["fp8_e4m3"]:
            return {flag: ["fp8"]}
        case "--kv-cache-dtype", [kind] if kind not in ("auto", "fp8"):
            raise _lacking(f"{flag} {kind}", "use fp8, or auto to follow --dtype")
    return {flag: values}


def _lacking(what: str, advice: str) -> StartupError:
    return StartupError(f"{what} is not supported: {advice}")

"""Both protocols' sampling messages, as the engine's `SamplingParams`."""

import json
from typing import Any

import numpy as np
from google.protobuf.message import Message
from smg_grpc_proto.generated import vllm_engine_pb2

from headrace.app.gateway.limits import check_limit
from headrace.app.gateway.served_model import ServedModel
from headrace.app.rpc.proto import sessions_pb2
from headrace.app.settings import Settings
from headrace.engine.params import Grammar, SamplingParams

_LIMITED_LISTS = {
    "stop": "max_stops",
    "stop_token_ids": "max_logit_bias",
    "logit_bias": "max_logit_bias",
}


def worker_params(message: vllm_engine_pb2.SamplingParams, model: ServedModel) -> SamplingParams:
    """Most of this message's fields cannot be absent, so zero stands for the neutral value."""

    def alternatives(name: str) -> int | None:
        count: int | None = _optional(message, name)
        return model.engine.info.vocab_size if count == -1 else count

    temperature = _optional(message, "temperature")
    return SamplingParams(
        n=message.n or 1,
        temperature=None if temperature is None else _as_written(temperature),
        top_p=_as_written(message.top_p) or 1.0,
        top_k=message.top_k,
        min_p=_as_written(message.min_p),
        presence_penalty=_as_written(message.presence_penalty),
        frequency_penalty=_as_written(message.frequency_penalty),
        repetition_penalty=_as_written(message.repetition_penalty) or 1.0,
        skip_special_tokens=message.skip_special_tokens,
        spaces_between_special_tokens=message.spaces_between_special_tokens,
        truncate_prompt_tokens=_optional(message, "truncate_prompt_tokens"),
        logprobs=alternatives("logprobs"),
        prompt_logprobs=alternatives("prompt_logprobs"),
        **_common_fields(message, model.settings),
    )


def session_params(message: sessions_pb2.SamplingParams, model: ServedModel) -> SamplingParams:
    return SamplingParams(
        temperature=_optional(message, "temperature"),
        top_p=_optional(message, "top_p"),
        top_k=_optional(message, "top_k"),
        min_p=_optional(message, "min_p"),
        presence_penalty=message.presence_penalty,
        frequency_penalty=message.frequency_penalty,
        repetition_penalty=_optional(message, "repetition_penalty"),
        skip_special_tokens=_optional(message, "skip_special_tokens") is not False,
        spaces_between_special_tokens=(
            _optional(message, "spaces_between_special_tokens") is not False
        ),
        logprobs=_optional(message, "logprobs"),
        **_common_fields(message, model.settings),
    )


def _common_fields(message: Any, settings: Settings) -> dict[str, Any]:
    # Checked before they are copied, which for millions of entries would stall other streams.
    for name, limit in _LIMITED_LISTS.items():
        check_limit(settings, limit, len(getattr(message, name)), f"entries in {name}", name)
    return {
        "max_tokens": _optional(message, "max_tokens"),
        "min_tokens": message.min_tokens,
        "logit_bias": dict(message.logit_bias),
        "seed": _optional(message, "seed"),
        "stop": tuple(message.stop),
        "stop_token_ids": tuple(message.stop_token_ids),
        "ignore_eos": message.ignore_eos,
        "include_stop_str_in_output": message.include_stop_str_in_output,
        "grammar": _grammar(message),
    }


def _grammar(message: Any) -> Grammar | None:
    match field := message.WhichOneof("constraint"):
        case "json_schema":
            return Grammar("json", message.json_schema, field)
        case "json_object" if message.json_object:
            return Grammar("json_object", param=field)
        case "choice":
            return Grammar("choice", json.dumps(list(message.choice.choices)), field)
        case "regex" | "grammar" | "structural_tag":
            return Grammar(field, getattr(message, field), field)
    return None


def _optional(message: Message, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def _as_written(value: float) -> float:
    """0.9 arrives as the float32 0.89999998. Undo that, so that HTTP gives the same answer."""
    return float(str(np.float32(value)))

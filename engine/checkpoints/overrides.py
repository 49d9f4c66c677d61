"""config.json and generation_config.json, as the options change them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.engine.checkpoints.hub import read_json
from headrace.engine.errors import InvalidRequestError, StartupError
from headrace.engine.options import EngineOptions
from headrace.engine.params import SamplingParams

SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
GENERATION_KEYS = (*SAMPLING_KEYS, "suppress_tokens")  # read from a model's own file

_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # transformers' old name, and its new one
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")
_ORIGINAL = "original_max_position_embeddings"


def settle_config(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override replaces its key, but reaches into a nested configuration like text_config."""
    config = {**stored, **overrides}
    for key, inner in stored.items():
        changes = overrides.get(key, {})
        if key.endswith("_config") and isinstance(inner, dict) and isinstance(changes, dict):
            config[key] = settle_config(inner, changes)
    _settle_rope(config, stored, overrides)
    return config


def _settle_rope(
    config: dict[str, Any], stored: Mapping[str, Any], overrides: Mapping[str, Any]
) -> None:
    """Model cards say to add a `rope_scaling`, which names neither the base nor the new context."""
    source = overrides if overrides.keys() & _ROPE_KEYS else stored
    if not (stated := [source[key] or {} for key in _ROPE_KEYS if key in source]):
        return
    base = stored.get("rope_parameters") or {}
    rope = {key: base[key] for key in _NOT_SCALING if key in base} | next(filter(None, stated), {})
    rope |= {key: overrides[key] for key in _NOT_SCALING if key in overrides}
    longest = config.get("max_position_embeddings")
    is_yarn = (rope.get("rope_type") or rope.get("type")) == "yarn" and "long_factor" not in rope
    if is_yarn and longest and rope.get("factor"):
        rope[_ORIGINAL] = config.get(_ORIGINAL) or rope.get(_ORIGINAL) or longest
        config["max_position_embeddings"] = max(longest, int(rope[_ORIGINAL] * rope["factor"]))
    if rope or source is overrides:
        config.pop("rope_scaling", None)
        config.pop("rope_parameters", None)
        config["rope_parameters" if base else "rope_scaling"] = rope or None


def chosen_generation_config(options: EngineOptions) -> dict[str, Any]:
    """The values that the options set, in a folder's file or one by one."""
    keys, values = (*GENERATION_KEYS, "max_new_tokens"), {}
    if options.generation_config not in ("auto", "vllm"):
        path = Path(options.generation_config, "generation_config.json")
        if not path.is_file() or not isinstance(stored := read_json(path), dict):
            raise StartupError(
                "generation_config must be auto, vllm or a folder with a generation_config.json, "
                f"not {options.generation_config}"
            )
        values = {key: stored[key] for key in keys if key in stored}
    values |= options.override_generation_config or {}
    values = {key: value for key, value in values.items() if value is not None}
    for key, value in values.items():
        if key not in keys:
            raise StartupError(f"override_generation_config takes {', '.join(keys)}, not {key}")
        if not has_right_type(key, value):
            raise StartupError(f"{key} in the generation config cannot be {value!r}")
    if values.get("max_new_tokens", 1) < 1:
        raise StartupError("max_new_tokens in the generation config must be above 0")
    try:
        SamplingParams(**{key: values[key] for key in SAMPLING_KEYS if key in values})
    except InvalidRequestError as error:
        raise StartupError(f"in the generation config, {error}") from error
    return values


def has_right_type(key: str, value: Any) -> bool:
    """Tells whether a key of a generation config can have this value."""
    if key == "suppress_tokens":
        return isinstance(value, list) and all(type(token_id) is int for token_id in value)
    return type(value) in ((int,) if key in ("top_k", "max_new_tokens") else (int, float))

"""Reads adapter_config.json. Each field is honoured, has no say in inference, or is refused."""

import json
import math
from collections.abc import Callable
from typing import Any

import regex

from headrace.engine.checkpoints.hub import one_line
from headrace.engine.errors import AdapterError

_PATTERN_SECONDS = 0.05  # for one match: a pattern in a file can backtrack for years


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _one_or_more(kind: type) -> Callable[[Any], bool]:
    return lambda value: all(type(each) is kind for each in _listed(value))


def _by_pattern(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


_NAMES = (_one_or_more(str), "a string or a list of strings")
_HONOURED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "r": (_is_rank, "a whole number above 0"),
    "lora_alpha": (_is_number, "a number"),
    "use_rslora": (lambda value: isinstance(value, bool), "true or false"),
    "rank_pattern": (_by_pattern(_is_rank), "an object of whole numbers above 0"),
    "alpha_pattern": (_by_pattern(_is_number), "an object of numbers"),
    "target_modules": _NAMES,
    "exclude_modules": _NAMES,
    "layers_to_transform": (_one_or_more(int), "a whole number or a list of them"),
    "layers_pattern": _NAMES,
    "base_model_name_or_path": (_is_text, "a string"),
    "revision": (_is_text, "a string"),
}
# For training or for PEFT's own bookkeeping, or details of a feature that another field turns on.
_NO_SAY = {
    *("auto_mapping", "inference_mode", "peft_version", "runtime_config", "lora_dropout"),
    *("megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    "fan_in_fan_out",  # says how the base stores its weight, and PEFT overrules it for a linear
}
_ONLY: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    # These change no weight. Training scripts often leave the last on a decoder.
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_2_SEQ_LM"),
    "bias": ("none",),
    # The others change the base's weights, and the adapter is right only on top of those.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_MERGE = "merge the adapter into its base, and serve that"


class AdapterConfig:
    """Any other field must be empty or off, so one that a later PEFT adds is refused by name."""

    def __init__(self, text: bytes) -> None:
        try:
            stored = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise AdapterError(f"adapter_config.json is not JSON: {one_line(error)}") from None
        if not isinstance(stored, dict):
            raise AdapterError("adapter_config.json must hold a JSON object")
        self._values = {
            name: value
            for name, value in stored.items()
            if value is not None or name in ("r", "lora_alpha")  # a default would change the scale
        }
        if refused := [pair for pair in self._values.items() if not _is_supported(*pair)]:
            asked = ", ".join(f"{name!s:.60}={json.dumps(value):.60}" for name, value in refused)
            raise AdapterError(f"adapter_config.json has {asked}, which is not supported: {_MERGE}")
        for name, (check, wording) in _HONOURED.items():
            if name in self._values and not check(self._values[name]):
                raise AdapterError(f"{name} in adapter_config.json must be {wording}")
        self.base: str | None = self._values.get("base_model_name_or_path")
        self.base_revision: str | None = self._values.get("revision")
        ranks = [self._values.get("r", 8), *self._values.get("rank_pattern", {}).values()]
        self.largest_rank: int = max(ranks)

    def rank(self, module: str) -> int:
        return int(self._for_module("rank_pattern", module, self._values.get("r", 8)))

    def scale(self, module: str) -> float:
        alpha = self._for_module("alpha_pattern", module, self._values.get("lora_alpha", 8))
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT would use the weights that the file has for this module."""
        targets = self._values.get("target_modules", "all-linear")
        if self._names("exclude_modules", module):
            return False
        if targets == "all-linear":
            return True
        if not self._names("target_modules", module):
            return False
        return isinstance(targets, str) or module in targets or self._is_in_layers(module)

    def _names(self, field: str, module: str) -> bool:
        """A string is a pattern for the whole name, and a list holds the ends of names."""
        names = self._values.get(field, [])
        if isinstance(names, str):
            return bool(_match(field, names, module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    def _is_in_layers(self, module: str) -> bool:
        layers = _listed(self._values.get("layers_to_transform", []))
        lists = _listed(self._values.get("layers_pattern") or "[^.]*")
        patterns = (rf"(?:.*?\.)??{name}\.(?P<layer>\d+)\..*" for name in lists)
        found = next(filter(None, (_match("layers_pattern", p, module) for p in patterns)), None)
        return not layers or bool(found and int(found["layer"]) in layers)

    def _for_module(self, field: str, module: str, otherwise: float) -> float:
        """The first pattern that matches an end of the name wins."""
        patterns: dict[str, float] = self._values.get(field, {})
        matching = (key for key in patterns if _match(field, rf"(.*\.)?({key})", module))
        return patterns.get(next(matching, module), otherwise)


def _is_supported(name: str, value: Any) -> bool:
    if name in _ONLY:
        return value in _ONLY[name]
    return name in _HONOURED or name in _NO_SAY or not value


def _match(field: str, pattern: str, module: str) -> Any:
    try:
        return regex.fullmatch(pattern, module, timeout=_PATTERN_SECONDS)
    except (regex.error, TimeoutError) as error:
        cause = one_line(error)
        raise AdapterError(f"{field} in adapter_config.json has a bad pattern: {cause}") from None

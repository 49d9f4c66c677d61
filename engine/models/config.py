"""A checkpoint's config.json, as an architecture reads it to build its blocks.

It is read here rather than by transformers, whose configuration classes take longer to import
than a small model takes to load. A test holds each architecture's defaults to transformers' own.
"""

from collections.abc import Mapping
from typing import Any

from headrace.engine.backends.layers import Activation, Rope
from headrace.engine.backends.shard import Shard
from headrace.engine.models.rope import build_rope, with_interleaved_axes

Config = Mapping[str, Any]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "sliding_window": None,
    "rope_theta": 1e4,
}


class UnsupportedError(Exception):
    """The blocks cannot compute this configuration. The message completes "because ..."."""


class ModelConfig:
    """The values, over their defaults, and the rank and the context that they are built for."""

    def __init__(self, values: Config, shard: Shard, max_model_len: int | None = None) -> None:
        self.values: Config = {**_LLAMA_DEFAULTS, **values}
        self.shard = shard
        self.vocab_size = self.size("vocab_size")
        self.hidden_size = self.size("hidden_size")
        self.layers = self.size("num_hidden_layers")
        self.heads = self.size("num_attention_heads")
        self.kv_heads = self.size("num_key_value_heads", self.heads)
        self.head_dim = self.size("head_dim", self.hidden_size // self.heads)
        self.context_length = self._context_length(max_model_len)
        self._ropes: dict[tuple[bool, int], Rope] = {}

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def get(self, key: str, unset: Any = None) -> Any:
        return unset if self.values.get(key) is None else self.values[key]

    def size(self, key: str, unset: int | None = None) -> int:
        value = self.get(key, unset)
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{key} must be a whole number above 0, not {value!r}")
        return value

    def multiplier(self, key: str) -> float:
        value = self.values.get(key, 1.0)
        if not isinstance(value, int | float) or not value > 0:
            raise ValueError(f"{key} must be a number above 0, not {value!r}")
        return float(value)

    def layer_type(self, layer: int, unlisted: str) -> str:
        """As `layer_types` has it. Older configurations have no such list."""
        return str(types[layer]) if (types := self.get("layer_types")) else unlisted

    def require_layer_types(self, *built: str) -> None:
        """Raises if `layer_types` has any other, which would be taken for one of these."""
        if other := next((t for t in self.get("layer_types", ()) if t not in built), None):
            raise UnsupportedError(f"it has a layer of the type {other}")

    def require(self, key: str, built: object) -> None:
        """Refuses any other value of a setting that transformers' modules would ignore too."""
        if (value := self.get(key, built)) != built:
            raise ValueError(f"{key} must be {built!r}, not {value!r}")

    def window(self, layer: int, *, slides: bool) -> int:
        """The layer's sliding window, or 0. `slides` holds if the layers' types are not listed."""
        kind = self.layer_type(layer, "sliding_attention" if slides else "full_attention")
        return int(self.get("sliding_window", 0)) if kind == "sliding_attention" else 0

    @property
    def activation(self) -> Activation:
        """Of the gates of MLPs."""
        if (named := self.get("hidden_activation") or self["hidden_act"]) not in _ACTIVATIONS:
            raise UnsupportedError(f"its activation is {named}")
        return _ACTIVATIONS[named]

    def rope(self, *, sliding: bool = False, head_dim: int | None = None) -> Rope:
        """On the host."""
        key = (sliding, head_dim or self.head_dim)
        if key not in self._ropes:
            parameters = self.rope_parameters(sliding=sliding)
            rope = build_rope(parameters, key[1], self.context_length)
            sections = self.get("interleaved_rope_sections")  # set by an image encoder
            self._ropes[key] = with_interleaved_axes(rope, sections) if sections else rope
        return self._ropes[key]

    def rope_parameters(self, *, sliding: bool = False) -> dict[str, Any]:
        """In transformers' present spelling, from that or any earlier one."""
        config = self.values
        stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
        local = sliding and "rope_local_base_freq" in config
        if "full_attention" in stated or "sliding_attention" in stated:
            stated = stated.get("sliding_attention" if sliding else "full_attention") or {}
        elif local:
            stated = {}
        kind = stated.get("rope_type") or stated.get("type") or "default"
        if kind == "mrope":  # which has three positions for a token, all equal in text
            kind = "default"
        longest = config["max_position_embeddings"]
        original = config.get("original_max_position_embeddings")
        original = original or stated.get("original_max_position_embeddings") or longest
        return {
            "rope_theta": config["rope_local_base_freq" if local else "rope_theta"],
            "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
            **stated,
            "rope_type": "longrope" if "long_factor" in stated else kind,  # once "su" or "yarn"
            "factor": stated.get("factor") or longest / original,
            "original_max_position_embeddings": original,
        }

    def _context_length(self, wanted: int | None) -> int:
        """LongRoPE has other factors for a long context, which are used only when asked for."""
        longest, rope = self.size("max_position_embeddings"), self.rope_parameters()
        original: int = rope["original_max_position_embeddings"]
        return (
            original if rope["rope_type"] == "longrope" and (wanted or 0) <= original else longest
        )

"""The families on the tuned path, each as its differences from Llama.

config.json is read here rather than by transformers, whose configuration classes take longer to
import than a small model takes to load. A test holds the defaults to transformers' own.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.engine.backends.base import Activation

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


def _never(config: Config, layer: int) -> bool:
    return False


def _always(config: Config, layer: int) -> bool:
    return True


def _from_max_window_layers(config: Config, layer: int) -> bool:
    if not config.get("use_sliding_window"):
        return False
    return _listed(config, layer, otherwise=layer >= config["max_window_layers"])


def _all_but_every_nth(config: Config, layer: int) -> bool:
    return _listed(config, layer, otherwise=(layer + 1) % config["sliding_window_pattern"] > 0)


def _listed(config: Config, layer: int, *, otherwise: bool) -> bool:
    types = config.get("layer_types")
    return types[layer] == "sliding_attention" if types else otherwise


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    defaults: Config = field(default_factory=dict)  # of config.json, where they are not Llama's
    slides: Callable[[Config, int], bool] = _never  # whether a layer has the sliding window
    fused: bool = False  # Q, K and V are stored as one weight, and so are gate and up
    head_norms: bool = False  # on queries and keys
    mlp_norm: str = "post_attention_layernorm"
    branch_norms: tuple[str, str] | None = None  # on attention's output, and on the MLP's
    norm_offset: float = 0.0  # added to every norm's stored weight
    scales_embedding: bool = False  # by the root of the hidden size


_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

FAMILIES = {
    "llama": Family(architecture="LlamaForCausalLM"),
    "mistral": Family(
        architecture="MistralForCausalLM",
        defaults={
            "intermediate_size": 14336,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "sliding_window": 4096,
        },
        slides=_always,
    ),
    "qwen2": Family(
        architecture="Qwen2ForCausalLM", defaults=_QWEN_DEFAULTS, slides=_from_max_window_layers
    ),
    "qwen3": Family(
        architecture="Qwen3ForCausalLM",
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        slides=_from_max_window_layers,
        head_norms=True,
    ),
    "gemma3_text": Family(
        architecture="Gemma3ForCausalLM",
        defaults={
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        slides=_all_but_every_nth,
        head_norms=True,
        mlp_norm="pre_feedforward_layernorm",
        branch_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        norm_offset=1.0,
        scales_embedding=True,
    ),
    "phi3": Family(
        architecture="Phi3ForCausalLM",
        defaults={
            "vocab_size": 32064,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        slides=_always,
        fused=True,
    ),
    "ouro": Family(
        architecture="OuroForCausalLM",
        defaults={"total_ut_steps": 4, "early_exit_threshold": 1.0, "max_window_layers": 28},
        slides=_from_max_window_layers,
        branch_norms=("input_layernorm_2", "post_attention_layernorm_2"),
    ),
}

# Checkpoints that keep a decoder under `text_config`, and its type if they do not name one.
_WRAPPERS = {"idefics3": "llama", "gemma3": "gemma3_text"}


class ModelConfig:
    """A family and one checkpoint's sizes."""

    def __init__(self, family: Family, config: Config) -> None:
        self.family = family
        self.values: Config = {**_LLAMA_DEFAULTS, **family.defaults, **config}
        self.vocab_size = self.size("vocab_size")
        self.hidden_size = self.size("hidden_size")
        self.mlp_size = self.size("intermediate_size")
        self.layers = self.size("num_hidden_layers")
        self.heads = self.size("num_attention_heads")
        self.kv_heads = self.size("num_key_value_heads", self.heads)
        self.head_dim = self.size("head_dim", self.hidden_size // self.heads)
        if self.heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")

    def size(self, key: str, unset: int | None = None) -> int:
        value = self.values[key] if self.values[key] is not None else unset
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{key} must be a whole number above 0, not {value!r}")
        return value

    @property
    def activation(self) -> Activation | None:
        return _ACTIVATIONS.get(self.values.get("hidden_activation") or self.values["hidden_act"])

    @property
    def attention_scale(self) -> float:
        return float(self.values.get("query_pre_attn_scalar", self.head_dim) ** -0.5)

    def window(self, layer: int) -> int:
        return self.values["sliding_window"] or 0 if self.family.slides(self.values, layer) else 0

    def context_length(self, wanted: int | None) -> int:
        """LongRoPE has other factors for a long context, which are used only when asked for."""
        rope = self.rope_parameters(sliding=False)
        original: int = rope["original_max_position_embeddings"]
        if rope["rope_type"] == "longrope" and (wanted or 0) <= original:
            return original
        return self.size("max_position_embeddings")

    def rope_parameters(self, *, sliding: bool) -> dict[str, Any]:
        """In transformers' present spelling, from that or any earlier one."""
        config = self.values
        stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
        local = sliding and "rope_local_base_freq" in self.family.defaults
        if "full_attention" in stated or "sliding_attention" in stated:
            stated = stated.get("sliding_attention" if sliding else "full_attention") or {}
        elif local:
            stated = {}
        kind = stated.get("rope_type") or stated.get("type") or "default"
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


def find_model_config(config: Config) -> ModelConfig | None:
    """None for a model that needs more than the one decoder does."""
    if config["model_type"] in _WRAPPERS:
        text = {"model_type": _WRAPPERS[config["model_type"]], **config["text_config"]}
        config = text | {key: config[key] for key in ("tie_word_embeddings",) if key in config}
    family = FAMILIES.get(config["model_type"])
    if family is None or config.get("final_logit_softcapping"):
        return None
    if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
        return None
    if family is FAMILIES["mistral"] and config.get("layer_types"):  # a Ministral by another name
        return None
    found = ModelConfig(family, config)
    return found if found.activation else None

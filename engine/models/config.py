"""What a checkpoint's config.json says of the one decoder.

config.json is read here rather than by transformers, whose configuration classes take longer to
import than a small model takes to load. A test holds the defaults to transformers' own.
"""

from typing import Any

from headrace.engine.backends.layers import CONVOLUTION_TAPS, Activation
from headrace.engine.models.families import FAMILIES, Config, Family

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

# Checkpoints that keep a decoder under `text_config`, and its type if they do not name one.
_WRAPPERS = {"idefics3": "llama", "gemma3": "gemma3_text", "mistral3": "mistral"}
_WRAPPERS |= {
    name: f"{name}_text"
    for name in ("gemma4", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
}
_WRAPPERS |= {"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}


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
        self.experts = self.chosen_experts = self.expert_size = 0
        if "num_local_experts" in family.defaults:
            self.experts = self.size(
                "num_experts" if "num_experts" in config else "num_local_experts"
            )
            self.chosen_experts = self.size("num_experts_per_tok")
            own_size = "moe_intermediate_size" in family.defaults
            self.expert_size = self.size("moe_intermediate_size") if own_size else self.mlp_size
        shared = "shared_expert_intermediate_size"
        self.shared_expert_size = self.size(shared) if shared in family.defaults else 0
        if self.chosen_experts > self.experts:
            raise ValueError(f"num_experts_per_tok is more than the {self.experts} experts")

    def size(self, key: str, unset: int | None = None) -> int:
        value = self.values[key] if self.values[key] is not None else unset
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{key} must be a whole number above 0, not {value!r}")
        return value

    @property
    def activation(self) -> Activation | None:
        if (
            self.values.get("swiglu_limit", 7) != 7
            or self.values.get("swiglu_alpha", 1.702) != 1.702
        ):
            return None  # the kernels have these built in
        named = self.values.get("hidden_activation") or self.values["hidden_act"]
        return self.family.activation or _ACTIVATIONS.get(named)

    @property
    def attention_scale(self) -> float:
        if self.family.multipliers:
            return self.multiplier("attention_multiplier")
        return float(self.values.get("query_pre_attn_scalar", self.head_dim) ** -0.5)

    @property
    def embedding_scale(self) -> float:
        """Rather than multiply every branch, the residual stream is held divided by that factor."""
        root = self.hidden_size**0.5 if self.family.scales_embedding else 1.0
        stated = self.multiplier("embedding_multiplier")
        return float(root * stated / self.multiplier("residual_multiplier"))

    @property
    def norm_eps(self) -> float:
        """On the scale at which the residual stream is held, so that its norms are unchanged."""
        return float(self.values["rms_norm_eps"]) / self.multiplier("residual_multiplier") ** 2

    def multiplier(self, key: str) -> float:
        value = self.values.get(key, 1.0) if self.family.multipliers else 1.0
        if not isinstance(value, int | float) or not value > 0:
            raise ValueError(f"{key} must be a number above 0, not {value!r}")
        return float(value)

    @property
    def renormalizes(self) -> bool:
        """Whether the weights of a token's experts add up to 1."""
        return "norm_topk_prob" not in self.family.defaults or bool(self.values["norm_topk_prob"])

    def has_experts(self, layer: int) -> bool:
        return self.family.sparse(self.values, layer)

    def active_mlp_size(self, layer: int) -> int:
        """The width that one token passes through."""
        experts = self.chosen_experts * self.expert_size + self.shared_expert_size
        return experts if self.has_experts(layer) else self.mlp_size

    def is_recurrent(self, layer: int) -> bool:
        return self.family.recurrent(self.values, layer)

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


def _text_config(wrapper: Config) -> Config:
    kind = wrapper["model_type"]
    text = dict(wrapper.get("text_config") or wrapper)  # Qwen2-VL was once written flat
    if text.get("model_type", kind) == kind:
        text["model_type"] = _WRAPPERS[kind]
    if kind in ("qwen2_vl", "qwen2_5_vl") and text.get("tie_word_embeddings"):
        return text
    tied = wrapper.get("tie_word_embeddings", True if kind == "mistral3" else None)
    return text if tied is None else text | {"tie_word_embeddings": tied}


def find_model_config(config: Config) -> ModelConfig | None:
    """None for a model that needs more than the one decoder does."""
    if config["model_type"] in _WRAPPERS:
        config = _text_config(config)
    family = FAMILIES.get(config["model_type"])
    if family is None or (config.get("final_logit_softcapping") and not family.caps_logits):
        return None
    both_ways = config.get("use_bidirectional_attention")
    if (both_ways and both_ways != "vision") or config.get("is_causal") is False:
        return None
    if family is FAMILIES["mistral"] and config.get("layer_types"):  # a Ministral by another name
        return None
    found = ModelConfig(family, config)
    if any(recurrent := [found.is_recurrent(layer) for layer in range(found.layers)]):
        taps = found.size("linear_conv_kernel_dim")
        if all(recurrent) or taps != CONVOLUTION_TAPS or found.activation != "silu":
            return None
    return found if found.activation else None

"""A GGUF file's metadata, as the config.json that transformers would have had."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import PoolingType, quants

from headrace.engine.checkpoints.gguf.container import Header

Config = dict[str, Any]

_REQUIRED: Any = object()
_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Settings that change nothing for text, or that repeat what the tensors' shapes say.
_WITHOUT_EFFECT = {
    *("vocab_size", "attention.value_length", "attention.value_length_swa"),
    *("rope.dimension_sections", "rope.section_order", "n_deepstack_layers", "deepstack_mapping"),
    *("rope.dimension_count_swa", "rope.scaling.finetuned", "expert_feed_forward_length"),
    *("expert_count", "expert_used_count", "rope.freq_base_swa", "rope.scaling.factor"),
    "rope.scaling.original_context_length",
}
# Settings that we lack, with the value at which each is switched off.
_LACKED = {
    "attention.causal": True,
    "attention.temperature_scale": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "expert_gating_func": 1,
    "num_loops": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


class Metadata:
    """The keys under the architecture's name. It notes which have been read."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.header, self.architecture = header, architecture
        prefix = f"{architecture}."
        own = (key for key in header.metadata if key.startswith(prefix))
        self._values = {key.removeprefix(prefix): header.metadata[key] for key in own}
        self.unread = self._values.keys() - _WITHOUT_EFFECT

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        if (value := self._values.get(key, default)) is _REQUIRED:
            raise self.header.error(f"has no {self.architecture}.{key}")
        return _shortest(value)

    def size(self, key: str, default: Any = _REQUIRED, *, least: int = 1) -> int:
        """Some converters write one for each layer."""
        value = self.get(key, default)
        value = value[0] if isinstance(value, list) and len(set(value)) == 1 else value
        if type(value) is not int or value < least:
            raise self.unusable(key)
        return value

    def by_layer(self, key: str, layers: int, default: Any = _REQUIRED) -> list[Any]:
        value = self.get(key, default)
        if isinstance(value, list) and len(value) < layers:
            raise self.unusable(key)
        return value[:layers] if isinstance(value, list) else [value] * layers

    def factors(self, name: str, count: int) -> list[float] | None:
        """RoPE's divisors are kept as tensors."""
        if (tensor := self.header.tensors.get(f"{name}.weight")) is None:
            return None
        if tensor.shape != (count,):
            raise self.header.error(f"has {tensor.shape[-1]} values in {name}, and not {count}")
        values: list[float] = quants.dequantize(self.header.read(tensor), tensor.type)[0].tolist()
        return values

    def unusable(self, key: str) -> Exception:
        shown = repr(self._values.get(key))[:80]
        return self.header.error(f"has {self.architecture}.{key} = {shown}, which is not supported")


def _shortest(value: Any) -> Any:
    """A float32's shortest decimal is what the converter read: 1e-05, not 9.999999747e-06."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _llama(meta: Metadata, config: Config) -> None:
    """Mistral and Mixtral are written as this too."""
    if window := meta.size("attention.sliding_window", 0, least=0):
        config |= {"model_type": "mistral", "sliding_window": window}
    if "num_local_experts" in config:
        config |= {"model_type": "mixtral", "sliding_window": window or None}


def _qwen_moe(meta: Metadata, config: Config) -> None:
    config["moe_intermediate_size"] = meta.size("expert_feed_forward_length")
    config["norm_topk_prob"] = meta.get("expert_weights_norm", meta.architecture != "qwen2moe")
    if "blk.0.ffn_up_shexp.weight" in meta.header.tensors:
        shared = meta.size("expert_shared_feed_forward_length", config["intermediate_size"])
        config["shared_expert_intermediate_size"] = shared


def _hybrid(meta: Metadata, config: Config) -> None:
    layers, interval = config["num_hidden_layers"], meta.size("full_attention_interval", 4)
    usual = [(layer + 1) % interval > 0 for layer in range(layers)]
    recurrent = meta.by_layer("attention.recurrent_layers", layers, usual)
    key_heads, heads = meta.size("ssm.group_count"), meta.size("ssm.time_step_rank")
    if heads % key_heads:
        raise meta.unusable("ssm.group_count")
    config |= {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": meta.size("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": meta.size("ssm.state_size"),
        "linear_value_head_dim": meta.size("ssm.inner_size") // heads,
    }
    if "num_local_experts" in config:
        _qwen_moe(meta, config)


def _granite(meta: Metadata, config: Config) -> None:
    if not meta.get("rope.scaling.finetuned", True):  # which here switches RoPE off
        raise meta.unusable("rope.scaling.finetuned")
    config["attention_multiplier"] = meta.get("attention.scale", 0) or config["head_dim"] ** -0.5
    config["embedding_multiplier"] = meta.get("embedding_scale", 0) or 1.0
    config["residual_multiplier"] = meta.get("residual_scale", 0) or 1.0
    config["logits_scaling"] = meta.get("logit_scale", 0) or 1.0


def _smollm3(meta: Metadata, config: Config) -> None:
    layers = config["num_hidden_layers"]
    usual = [(layer + 1) % 4 > 0 for layer in range(layers)]
    config["no_rope_layers"] = [*map(int, meta.by_layer("attention.rope_pattern", layers, usual))]


def _phi3(meta: Metadata, config: Config) -> None:
    config["sliding_window"] = meta.size("attention.sliding_window", 0, least=0) or None
    original = meta.size("rope.scaling.original_context_length", config["max_position_embeddings"])
    config["original_max_position_embeddings"] = original


def _windows(meta: Metadata, config: Config, period: int) -> list[bool]:
    """Whether each layer slides. The pattern is a flag for each, or the period of the others."""
    key, layers = "attention.sliding_window_pattern", config["num_hidden_layers"]
    window = meta.size("attention.sliding_window", 0, least=0)
    if isinstance(meta.get(key, period), list):
        slides = meta.by_layer(key, layers)
    else:
        slides = [(layer + 1) % meta.size(key, period) > 0 for layer in range(layers)]
    slides = [bool(window and each) for each in slides]
    config["sliding_window"] = window or None
    config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
    return slides


def _gpt_oss(meta: Metadata, config: Config) -> None:
    _windows(meta, config, 2)
    config["intermediate_size"] = meta.size("expert_feed_forward_length")
    if config["rope_parameters"]["rope_type"] == "yarn":  # earlier files could not say so
        config["rope_parameters"].setdefault("truncate", False)


def _gemma(meta: Metadata, config: Config) -> list[bool]:
    local = {"rope_type": "default", "rope_theta": meta.get("rope.freq_base_swa", 1e4)}
    full = config["rope_parameters"]
    config["rope_parameters"] = {"full_attention": full, "sliding_attention": local}
    return _windows(meta, config, 6)


def _gemma3(meta: Metadata, config: Config) -> None:
    """The file lacks the attention's scale. Only the 27B model, with 62 layers, has its own."""
    _gemma(meta, config)
    per_head = config["hidden_size"] // config["num_attention_heads"]
    is_27b = config["num_hidden_layers"] == 62
    config["query_pre_attn_scalar"] = per_head if is_27b else config["head_dim"]


def _gemma4(meta: Metadata, config: Config) -> None:
    layers, tensors, full_size = (
        config["num_hidden_layers"],
        meta.header.tensors,
        config["head_dim"],
    )
    factors = config["rope_parameters"].get("long_factor") or [1]  # 1e30 where it stands still
    config["rope_parameters"] = {
        "rope_type": "proportional",
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "partial_rotary_factor": factors.count(1) / len(factors),
        "factor": 1.0,
    }
    slides, size = _gemma(meta, config), meta.size("attention.key_length_swa")
    kv_heads = meta.by_layer("attention.head_count_kv", layers)
    widths = meta.by_layer("feed_forward_length", layers)
    shared = meta.size("attention.shared_kv_layers", 0, least=0)
    full = [layer for layer in range(layers) if not slides[layer]]
    fused_or_values = {f"blk.{i}.attn_{part}.weight" for i in full for part in ("v", "qkv")}
    config |= {
        "head_dim": size,
        "per_layer_config": {
            str(layer): {"head_dim": full_size, "num_key_value_heads": kv_heads[layer]}
            for layer in full
        },
        "attention_k_eq_v": not fused_or_values & tensors.keys(),
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "hidden_size_per_layer_input": meta.size("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": meta.get("final_logit_softcapping", 0) or None,
    }
    if "num_local_experts" in config:
        config["enable_moe_block"] = True
        config["num_experts"] = config.pop("num_local_experts")
        config["top_k_experts"] = config.pop("num_experts_per_tok")
        config["moe_intermediate_size"] = meta.size("expert_feed_forward_length")


class Architecture(NamedTuple):
    model_type: str
    finish: Callable[[Metadata, Config], object] = lambda meta, config: None
    pairs_neighbours: bool = False  # RoPE turns rows 2i and 2i + 1 of a head, not i and i + D/2
    rope_theta: float = 1e4  # if the file has none


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, pairs_neighbours=True),
    "mistral3": Architecture("llama", _llama, pairs_neighbours=True),
    "smollm3": Architecture("smollm3", _smollm3, pairs_neighbours=True),
    "granite": Architecture("granite", _granite, pairs_neighbours=True),
    "granitemoe": Architecture("granitemoe", _granite, pairs_neighbours=True),
    "qwen2": Architecture("qwen2"),
    "qwen2vl": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", _qwen_moe),
    "qwen3": Architecture("qwen3"),
    "qwen3vl": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen_moe),
    "qwen3vlmoe": Architecture("qwen3_moe", _qwen_moe),
    "qwen3next": Architecture("qwen3_next", _hybrid),
    "qwen35": Architecture("qwen3_5_text", _hybrid),
    "qwen35moe": Architecture("qwen3_5_moe_text", _hybrid),
    "phi3": Architecture("phi3", _phi3),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "gemma3": Architecture("gemma3_text", _gemma3, rope_theta=1e6),
    "gemma4": Architecture("gemma4_text", _gemma4, rope_theta=1e6),
}


def find_architecture(header: Header) -> tuple[Architecture, Metadata]:
    """Raises for a file that is known not to run, from its header alone."""
    name = header.metadata.get("general.architecture")
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise header.error(f"is not a language model: its general.type is {kind!r}")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        known = ", ".join(sorted(ARCHITECTURES))
        raise header.error(f"has the architecture {name!r}, and GGUF is read only for {known}")
    if any(key.startswith("prism.hadamard.") for key in header.metadata):
        raise header.error("has weights under a Hadamard transform, which is not supported")
    meta = Metadata(header, name)
    for key, off in _LACKED.items():
        if meta.get(key, off) != off and (name, key) != ("gemma4", "final_logit_softcapping"):
            raise meta.unusable(key)
    if meta.get("pooling_type", PoolingType.NONE) not in (PoolingType.NONE, PoolingType.LAST):
        raise meta.unusable("pooling_type")
    return ARCHITECTURES[name], meta


def read_config(architecture: Architecture, meta: Metadata) -> Config:
    tensors = meta.header.tensors
    if (embedding := tensors.get("token_embd.weight")) is None:
        raise meta.header.error("has no tensor named token_embd.weight")
    hidden, heads = meta.size("embedding_length"), meta.size("attention.head_count")
    # The last blocks may be heads that draft further tokens, which we do not run.
    layers = meta.size("block_count") - meta.size("nextn_predict_layers", 0, least=0)
    if not 0 < layers <= len(tensors):
        raise meta.header.error(f"has {len(tensors)} tensors for {layers} layers")

    def of_a_layer(key: str, default: Any = _REQUIRED) -> Any:
        varies = architecture.model_type == "gemma4_text"
        return meta.by_layer(key, layers, default)[0] if varies else meta.size(key, default)

    expert_size = meta.size("expert_feed_forward_length", 0, least=0)
    config: Config = {
        "model_type": architecture.model_type,
        "vocab_size": embedding.rows,
        "hidden_size": hidden,
        "intermediate_size": of_a_layer("feed_forward_length", expert_size or _REQUIRED),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": of_a_layer("attention.head_count_kv", heads),
        "head_dim": meta.size("attention.key_length", hidden // heads),
        "max_position_embeddings": meta.size("context_length"),
        "rms_norm_eps": meta.get("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    if experts := meta.size("expert_count", 0, least=0):
        config["num_local_experts"] = experts
        config["num_experts_per_tok"] = meta.size("expert_used_count")
    config["rope_parameters"] = _rope(architecture, meta, config)
    architecture.finish(meta, config)
    return config


def _rope(architecture: Architecture, meta: Metadata, config: Config) -> Config:
    size, context = config["head_dim"], config["max_position_embeddings"]
    width = meta.size("rope.dimension_count", size)
    if width > size or width % 2 or (width < size and architecture.pairs_neighbours):
        raise meta.unusable("rope.dimension_count")
    original = meta.size("rope.scaling.original_context_length", 0, least=0) or context
    factor = meta.get("rope.scaling.factor", 0) or meta.get("rope.scale_linear", 0) or 1.0
    rope = {
        "rope_type": "default",
        "rope_theta": meta.get("rope.freq_base", architecture.rope_theta),
    }
    # With half to spare, because the width is rounded down when it is worked out again.
    rope["partial_rotary_factor"] = min((width + 0.5) / size, 1.0)
    kind = meta.get("rope.scaling.type", "linear")
    # Llama 3's scaling is stored as a divisor for each frequency, which is what LongRoPE has.
    divisors = meta.factors("rope_freqs", width // 2)
    short = divisors or meta.factors("rope_factors_short", width // 2)
    long = divisors or meta.factors("rope_factors_long", width // 2)
    if short and long:
        return rope | {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "attention_factor": meta.get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": context if divisors else original,
        }
    if kind == "yarn":
        names = ("attn_factor", "beta_fast", "beta_slow", "truncate")
        stated = {name: meta.get(f"rope.scaling.yarn_{name}", None) for name in names}
        stated["attention_factor"] = stated.pop("attn_factor")
        stated |= {"factor": factor, "original_max_position_embeddings": original}
        return rope | {k: v for k, v in stated.items() if v is not None} | {"rope_type": "yarn"}
    if kind not in ("linear", "none"):
        raise meta.unusable("rope.scaling.type")
    is_scaled = kind == "linear" and factor != 1
    return rope | {"rope_type": "linear", "factor": factor} if is_scaled else rope


def sampling_defaults(header: Header) -> dict[str, float]:
    stated = {name: header.metadata.get(f"general.sampling.{k}") for k, name in _SAMPLING.items()}
    return {name: _shortest(value) for name, value in stated.items() if value is not None}

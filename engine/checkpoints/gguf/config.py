"""A GGUF file's metadata, as the config.json that transformers would have had."""

from typing import Any

from gguf import PoolingType

from headrace.engine.checkpoints.gguf.container import Header
from headrace.engine.checkpoints.gguf.metadata import REQUIRED, Metadata, shortest
from headrace.engine.checkpoints.gguf.translation import GgufCatalog, GgufConfig, GgufTranslation
from headrace.engine.checkpoints.gguf.vocabulary import Vocabulary
from headrace.engine.checkpoints.overrides import has_right_type

_SAMPLING = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_p": "top_p",
    "general.sampling.top_k": "top_k",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
    "tokenizer.ggml.suppress_tokens": "suppress_tokens",
}


def find_architecture(header: Header, catalog: GgufCatalog) -> str:
    """Raises for a file that is known not to run, from its header alone."""
    name = header.metadata.get("general.architecture")
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise header.error(f"is not a language model: its general.type is {kind!r}")
    if not isinstance(name, str) or name not in catalog.translations:
        known = ", ".join(sorted(catalog.translations))
        raise header.error(f"has the architecture {name!r}, and GGUF is read only for {known}")
    if any(key.startswith("prism.hadamard.") for key in header.metadata):
        raise header.error("has weights under a Hadamard transform, which is not supported")
    return name


def read_config(model_type: str, translation: GgufTranslation, meta: Metadata) -> GgufConfig:
    if meta.get("pooling_type", PoolingType.NONE) not in (PoolingType.NONE, PoolingType.LAST):
        raise meta.unusable("pooling_type")
    tensors = meta.header.tensors
    if (embedding := tensors.get("token_embd.weight")) is None and not translation.only_drafts:
        raise meta.header.error("has no tensor named token_embd.weight")
    hidden = meta.size("embedding_length")
    # The last blocks may be heads that draft further tokens.
    drafting = meta.size("nextn_predict_layers", 0, least=0)
    layers = meta.size("block_count") - (0 if translation.only_drafts else drafting)
    if not 0 < layers <= len(tensors):
        raise meta.header.error(f"has {len(tensors)} tensors for {layers} layers")

    def of_a_layer(key: str, default: Any = REQUIRED) -> Any:
        if not translation.varies_by_layer:
            return meta.size(key, default)
        return next(filter(None, meta.by_layer(key, layers, default)), 0)

    plain_eps = meta.get("attention.layer_norm_epsilon", None)  # all that Nemotron-H may state
    heads = of_a_layer("attention.head_count")
    expert_size = meta.size("expert_feed_forward_length", 0, least=0)
    config: GgufConfig = {
        "model_type": model_type,
        "vocab_size": embedding.rows if embedding else len(Vocabulary(meta.header).tokens),
        "hidden_size": hidden,
        "intermediate_size": of_a_layer("feed_forward_length", expert_size or REQUIRED),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": of_a_layer("attention.head_count_kv", heads),
        "head_dim": meta.size("attention.key_length", hidden // heads),
        "max_position_embeddings": meta.size("context_length"),
        "rms_norm_eps": meta.get("attention.layer_norm_rms_epsilon", plain_eps or REQUIRED),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    if experts := meta.size("expert_count", 0, least=0):
        config["num_local_experts"] = experts
        config["num_experts_per_tok"] = meta.size("expert_used_count")
    if translation.rotates:
        config["rope_parameters"] = _rope(translation, meta, config)
    else:
        meta.ignore("rope.*")
    translation.read_config(meta, config)
    meta.refuse_unread()
    return config


def _rope(translation: GgufTranslation, meta: Metadata, config: GgufConfig) -> GgufConfig:
    size, context = config["head_dim"], config["max_position_embeddings"]
    width = meta.size("rope.dimension_count", size)
    if width > size or width % 2 or (width < size and translation.pairs_neighbours):
        raise meta.unusable("rope.dimension_count")
    original = meta.size("rope.scaling.original_context_length", 0, least=0) or context
    factor = meta.get("rope.scaling.factor", 0) or meta.get("rope.scale_linear", 0) or 1.0
    rope = {
        "rope_type": "default",
        "rope_theta": meta.get("rope.freq_base", translation.rope_theta),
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


def sampling_defaults(header: Header) -> dict[str, Any]:
    """What generation_config.json would hold."""
    stated = {name: header.metadata.get(key) for key, name in _SAMPLING.items()}
    for key, name in _SAMPLING.items():
        if stated[name] is not None and not has_right_type(name, stated[name]):
            raise header.error(f"has {key} = {stated[name]!r:.80}, which is of the wrong type")
    return {name: shortest(value) for name, value in stated.items() if value is not None}

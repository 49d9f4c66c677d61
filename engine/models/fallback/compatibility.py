"""What transformers' compatibility flag does not rule out, and paged attention would get wrong."""

from typing import Any

from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from headrace.engine.backends.layers import Attention

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_UNSUPPORTED_ARGUMENTS = {
    "attention_mask": "it builds an attention mask of its own",
    "softcap": "it soft-caps attention scores",
    "s_aux": "it has learned attention sinks",
    "position_bias": "it adds a position bias to attention scores",
}


class IncompatibleError(Exception):
    """The message is the reason."""


def check_class(kind: Any, config: Any) -> None:
    """Before any weight is read."""
    if not kind.is_backend_compatible():
        raise IncompatibleError("its modules do not let another attention be plugged in")
    if kind.__name__ not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        raise IncompatibleError("its text model is wrapped in one for images or sound")
    if getattr(config, "attention_chunk_size", None):
        raise IncompatibleError("it masks attention in chunks")
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES):
        raise IncompatibleError(f"it has {others[0]} layers, which a KV cache cannot stand for")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if (scaling := parameters.get("rope_type")) in ("dynamic", "longrope"):
            raise IncompatibleError(f"its {scaling} RoPE changes with the batch's longest sequence")


def describe_call(
    module: Any, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]
) -> Attention:
    """The attention that a layer asks for. Its tensors are [1, heads, T, head_dim]."""
    for name, reason in _UNSUPPORTED_ARGUMENTS.items():
        if arguments.get(name) is not None:
            raise IncompatibleError(reason)
    if arguments.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise IncompatibleError("its attention is not causal")
    if key.shape != value.shape:
        raise IncompatibleError("its keys and values differ in size")
    head_dim = query.shape[3]
    scale = float(arguments.get("scaling") or head_dim**-0.5)
    window = arguments.get("sliding_window") or 0
    return Attention(query.shape[1], key.shape[1], head_dim, scale, window=window)


def check_layers(layers: list[Attention], config: Any, context: int) -> None:
    if not layers:
        raise IncompatibleError("it has no attention layers")
    types = getattr(config, "layer_types", None)
    sliding = types.count("sliding_attention") if types else len(layers)
    window = getattr(config, "sliding_window", None) or context
    if window < context and sum(layer.window > 0 for layer in layers) < sliding:
        raise IncompatibleError("it keeps its sliding window only in the attention mask")


def check_agreement(ours: Tensor, stock: Tensor) -> None:
    """Hidden states [T, H]. By the median, as rounding may send one token to another expert."""
    errors = (ours - stock).norm(dim=1) / stock.norm(dim=1)
    if not errors.median() < 0.1:
        raise IncompatibleError(
            "in a trial on paged attention it disagreed with transformers, so it keeps state "
            "outside attention or ignores positions"
        )

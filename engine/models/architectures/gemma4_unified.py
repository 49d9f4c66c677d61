"""Gemma 4 Unified: Gemma 4 without embeddings for each layer. Its GGUF is Gemma 4's."""

from headrace.engine.models.architecture import Architecture, Wrapper
from headrace.engine.models.architectures import gemma4
from headrace.engine.models.media.gemma4_unified import UNIFIED_VISION

DEFAULTS = gemma4.DEFAULTS | {
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}

ARCHITECTURES = [
    Architecture("gemma4_unified_text", "Gemma4UnifiedForCausalLM", gemma4.build, DEFAULTS),
    Wrapper(
        "gemma4_unified", "gemma4_unified_text", vision=UNIFIED_VISION, gguf_text_type="gemma4_text"
    ),
]

"""A `bert` GGUF file as a checkpoint of transformers' BertModel.

llama.cpp's converter also stores RoBERTa and XLM-RoBERTa so, with their positions counted from 0.
"""

from collections.abc import Iterator

from headrace.engine.checkpoints.gguf.container import Header
from headrace.engine.checkpoints.gguf.metadata import Metadata
from headrace.engine.checkpoints.gguf.pieces import Piece
from headrace.engine.checkpoints.gguf.tensors import TensorMap
from headrace.engine.checkpoints.gguf.translation import ExpectedTensor, GgufConfig, GgufTranslation

_WIDTH, _INNER = "hidden_size", "intermediate_size"
# Each module's name in the file, and the settings that give its weight's shape.
_TABLES = {
    "embeddings.word_embeddings": ("token_embd", ("vocab_size", _WIDTH)),
    "embeddings.position_embeddings": ("position_embd", ("max_position_embeddings", _WIDTH)),
    "embeddings.token_type_embeddings": ("token_types", ("type_vocab_size", _WIDTH)),
}
_WITH_BIASES = {
    "embeddings.LayerNorm": ("token_embd_norm", (_WIDTH,)),
    "layers.attention.self.query": ("attn_q", (_WIDTH, _WIDTH)),
    "layers.attention.self.key": ("attn_k", (_WIDTH, _WIDTH)),
    "layers.attention.self.value": ("attn_v", (_WIDTH, _WIDTH)),
    "layers.attention.output.dense": ("attn_output", (_WIDTH, _WIDTH)),
    "layers.attention.output.LayerNorm": ("attn_output_norm", (_WIDTH,)),
    "layers.intermediate.dense": ("ffn_up", (_INNER, _WIDTH)),
    "layers.output.dense": ("ffn_down", (_WIDTH, _INNER)),
    "layers.output.LayerNorm": ("layer_output_norm", (_WIDTH,)),
}
_MODULES = _TABLES | _WITH_BIASES

TRANSLATION = GgufTranslation("bert", {ours: theirs for ours, (theirs, _) in _MODULES.items()})


def read_config(meta: Metadata) -> GgufConfig:
    tensors = meta.header.tensors
    for table, _ in _TABLES.values():
        if f"{table}.weight" not in tensors:
            raise meta.header.error(f"has no tensor named {table}.weight")
    if (layers := meta.size("block_count")) > len(tensors):
        raise meta.header.error(f"has {len(tensors)} tensors for {layers} layers")
    if meta.get("attention.causal", False):
        raise meta.unusable("attention.causal")
    # The tensors' shapes have the last word on these. Some embedders name a label for nothing.
    meta.ignore("context_length", "attention.key_length", "classifier.output_labels")
    config = {
        "model_type": "bert",
        "architectures": ["BertModel"],
        **{rows: tensors[f"{table}.weight"].rows for table, (rows, _) in _TABLES.values()},
        "hidden_size": meta.size("embedding_length"),
        "intermediate_size": meta.size("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": meta.size("attention.head_count"),
        "layer_norm_eps": meta.get("attention.layer_norm_epsilon"),
    }
    meta.refuse_unread()
    return config


def find_pieces(header: Header, config: GgufConfig) -> dict[str, Piece]:
    pieces = TensorMap(header, TRANSLATION, config, list(_expected(config))).build(range(0))
    return {name.replace("layers.", "encoder.layer."): piece for name, piece in pieces.items()}


def _expected(config: GgufConfig) -> Iterator[ExpectedTensor]:
    layers = range(config["num_hidden_layers"])
    for module, (_, sizes) in _MODULES.items():
        shape = tuple(config[size] for size in sizes)
        for name in dict.fromkeys(module.replace("layers.", f"layers.{n}.") for n in layers):
            yield ExpectedTensor(f"{name}.weight", shape)
            if module in _WITH_BIASES:
                yield ExpectedTensor(f"{name}.bias", shape[:1])

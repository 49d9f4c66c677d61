"""Qwen4: Qwen3.5's layers on several residual streams, with sparse attention and n-gram tables."""

from collections.abc import Callable
from functools import partial

from headrace.engine.checkpoints.gguf.translation import (
    GgufConfig,
    GgufTranslation,
    Metadata,
    Source,
    TensorNames,
)
from headrace.engine.models.architecture import Architecture, Wrapper
from headrace.engine.models.architectures import qwen, qwen3_5
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.gated_delta import GatedDeltaNet
from headrace.engine.models.blocks.ngram_embedding import NgramInput, NgramTable, StreamEmbedding
from headrace.engine.models.blocks.residual import Residual
from headrace.engine.models.blocks.sparse_attention import SparseAttention
from headrace.engine.models.blocks.streams import GatedResidual, StreamMixer
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.media.qwen import QWEN_VISION
from headrace.engine.models.plan import DecoderPlan

_GGUF_TABLE = "per_layer_token_embd"


class GatedSparseAttention(qwen3_5.GatedAttention, SparseAttention):
    """Sparse attention, whose heads' results have Qwen3.5's gates."""


def _build(config: ModelConfig, mlp: Callable[[ModelConfig, int], Block]) -> DecoderPlan:
    with_table = sorted({number - 1 for number in config.get("ple_layer_ids", ())})
    if not set(with_table) <= set(range(config.layers)):
        raise ValueError(f"ple_layer_ids must be from 1 to {config.layers}")
    tables = {index: NgramTable(config, number) for number, index in enumerate(with_table)}
    if (gate := config.get("output_gate_type", "silu")) not in ("silu", "sigmoid"):
        raise ValueError(f"output_gate_type must be silu or sigmoid, not {gate!r}")

    def layer(index: int) -> list[Block]:
        recurs = qwen3_5.is_recurrent(config, index)
        mixer = GatedDeltaNet(config, gate=gate) if recurs else GatedSparseAttention(config)
        return [
            *([Residual(NgramInput(config, tables[index]))] if index in tables else []),
            GatedResidual(config, "attn_hyper_connection", mixer),
            GatedResidual(config, "mlp_hyper_connection", mlp(config, index)),
        ]

    return DecoderPlan(
        config,
        [layer(index) for index in range(config.layers)],
        embedding=StreamEmbedding(config, list(tables.values())),
        final_norm=StreamMixer(config, "hyper_connection_mixer"),
    )


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    qwen3_5.read_gguf(meta, config)
    ratios = meta.by_layer("attention.compress_ratios", config["num_hidden_layers"])
    if len(set(ratios) - {0}) != 1:
        raise meta.unusable("attention.compress_ratios")
    config |= {
        "layer_types": ["full_attention" if each else "linear_attention" for each in ratios],
        "output_gate_type": "sigmoid",  # which the format has no key for
        "hc_count": meta.size("hyper_connection.count"),
        "hc_lowrank": meta.size("hyper_connection.low_rank"),
        "indexer_n_heads": meta.size("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": meta.size("attention.indexer.key_length"),
        "indexer_budget": meta.size("attention.indexer.top_k"),
        "indexer_compress_ratio": max(ratios),
        "split_indexer": True,
        "joined_mtp_inputs": True,
    }
    if meta.get("ple.layers", None):
        _read_gguf_table(meta, config)


def _read_gguf_table(meta: Metadata, config: GgufConfig) -> None:
    if len(layers := meta.get("ple.layers")) > 1:  # the format has room for one table
        raise meta.unusable("ple.layers")
    if (table := meta.header.tensors.get(f"{_GGUF_TABLE}.weight")) is None:
        raise meta.header.error(f"has no tensor named {_GGUF_TABLE}.weight")
    length, heads = meta.size("ple.ngram_size"), meta.size("ple.heads_per_ngram")
    width = meta.size("embedding_length_per_layer_input", table.shape[-1])
    constants = ("layer_multipliers", "head_vocab_sizes", "head_offsets")
    meta.get("ple.image_token_id", None)  # an image's tokens have that id here anyway
    config |= {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": width * heads * (length - 1),
        "ple_conv_kernel_size": meta.size("ple.conv_kernel"),
        "ngram_size": length,
        "heads_per_ngram": heads,
        "ngram_eos_token_id": meta.size("ple.eos_token_id", least=0),
        "ngram_table": {"rows": table.rows, "hash": [meta.get(f"ple.{k}") for k in constants]},
    }


def _gguf_names(config: GgufConfig) -> TensorNames:
    mixers = {
        "layers.attn_hyper_connection": "hc_attn",
        "layers.mlp_hyper_connection": "hc_ffn",
        "hyper_connection_mixer": "output_hc",
    }
    parts = {
        "hc_norm": "norm",
        "input_mix_weight_down": "down",
        "input_mix_weight_up": "up",
        "block_inject_weight": "inject",
    }
    return {
        **qwen3_5.gguf_names(config),
        **{f"{m}.{p}": f"{mixers[m]}_{parts[p]}" for m in mixers for p in parts},
        **{f"layers.self_attn.indexer.{p}_proj": f"indexer.{p}_proj" for p in "qk"},
        **{f"layers.self_attn.indexer.{p}_layernorm": f"indexer.{p}_norm" for p in "qk"},
        **{f"layers.ple.{p}_proj": f"ple_{p}" for p in ("key", "value")},
        **{
            f"layers.ple.{p}": f"ple_{p}" for p in ("norm_key", "norm_query", "norm_conv", "conv1d")
        },
        "layers.ple.ple_embedding.ngram_embedding": Source(_GGUF_TABLE, in_block=False),
    }


_COMMON = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "norm_offset": 1.0,
    "hc_count": 4,
    "hc_lowrank": 320,
}
_INDEXER = {
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_EXPERTS = _COMMON | {
    "num_local_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "seed": 1234,
}
_build_experts = partial(_build, mlp=partial(qwen.sparse, shared=True))

ARCHITECTURES = [
    Architecture(
        "qwen4_text",
        "Qwen4ForCausalLM",
        partial(_build, mlp=qwen.dense),
        _COMMON | _INDEXER | {"intermediate_size": 12288, "indexer_n_heads": 16},
    ),
    Architecture(
        "qwen4_exp_text",
        "Qwen4ExpForCausalLM",
        _build_experts,
        _EXPERTS,
        [GgufTranslation("qwen4exp", _gguf_names, _read_gguf)],
    ),
    Architecture(
        "qwen4_moe_text",
        "Qwen4MoeForCausalLM",
        _build_experts,
        _EXPERTS | _INDEXER | {"indexer_n_heads": 4},
    ),
    *(
        Wrapper(name, f"{name}_text", vision=QWEN_VISION)
        for name in ("qwen4", "qwen4_exp", "qwen4_moe")
    ),
]

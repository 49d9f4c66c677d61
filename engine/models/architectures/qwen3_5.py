"""Qwen3.5 and Qwen3-Next: gated delta layers, and now and then a layer of gated attention."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headrace.engine.checkpoints.gguf.translation import (
    GgufConfig,
    GgufTranslation,
    Metadata,
    Source,
    TensorNames,
)
from headrace.engine.models.architecture import Architecture, Wrapper
from headrace.engine.models.architectures import qwen
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.gated_delta import GatedDeltaNet
from headrace.engine.models.blocks.residual import pre_norm_layer
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.media.qwen import QWEN_VISION
from headrace.engine.models.parameters import Matrix, by_part
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.models.weights import Weights


class GatedAttention(SelfAttention):
    """`q_proj` has a gate behind each head's query, whose sigmoid scales that head's result."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, head_norms=("q_norm", "k_norm"))
        heads, width = config.heads, 2 * config.head_dim
        own = config.shard.heads(heads, width)
        self.parameters["q_proj"] = Matrix(heads * width, config.hidden_size, (own,))

    def load_inputs(self, weights: Weights) -> None:
        own, size = self.attention, self.attention.head_dim
        rows = torch.arange(2 * (own.heads + own.kv_heads) * size)
        queries, gates = by_part(rows[: 2 * own.heads * size], [size, size])
        self.qkv = weights.linear(*self.inputs, rows=torch.cat([queries, rows[2 * len(gates) :]]))
        self._gate = weights.linear("q_proj", rows=gates)

    def attend(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops = context.ops
        attended, gates = super().attend(x, context), ops.linear(x, self._gate)
        return ops.multiply(attended, ops.activate(gates, "sigmoid"))


def is_recurrent(config: ModelConfig, layer: int) -> bool:
    recurs = (layer + 1) % config.get("full_attention_interval", 4)
    return config.layer_type(layer, "linear_attention" if recurs else "") == "linear_attention"


def _build(config: ModelConfig, mlp: Callable[[ModelConfig, int], Block]) -> DecoderPlan:
    def mixer(layer: int) -> Block:
        if not is_recurrent(config, layer):
            return GatedAttention(config)
        return GatedDeltaNet(
            config, joined_qkvz=config["joined_qkvz"], joined_ba=config["joined_ba"]
        )

    layers = [pre_norm_layer(config, mixer(i), mlp(config, i)) for i in range(config.layers)]
    return DecoderPlan(config, layers)


def read_gguf(meta: Metadata, config: GgufConfig) -> None:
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
        "joined_qkvz": meta.has_tensor("blk.0.ssm_in.weight"),  # early files of Qwen3-Next
        "joined_ba": meta.has_tensor("blk.0.ssm_ba.weight"),
        "norm_offset": 0.0,  # the converter has added it
    }
    if sections := meta.get("rope.dimension_sections", None):
        config["rope_parameters"]["mrope_section"] = sections[:3]
    if "num_local_experts" in config:
        qwen.read_gguf_experts(meta, config)


def gguf_names(config: GgufConfig) -> TensorNames:
    """Qwen3.5's files have the first value head of every key head, then every second, and so on."""
    key_heads, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
    heads = np.arange(config["linear_num_value_heads"])
    if config["model_type"] != "qwen3_next":
        heads = heads.reshape(-1, key_heads).T.ravel()
    values = (heads[:, None] * size + np.arange(size)).ravel()
    keys = 2 * key_heads * config["linear_key_head_dim"]
    channels = np.concatenate([np.arange(keys), keys + values])
    delta = {
        "in_proj_qkvz": Source("ssm_in"),
        "in_proj_ba": Source("ssm_ba"),
        "in_proj_qkv": Source("attn_qkv", rows=channels),
        "in_proj_z": Source("attn_gate", rows=values),
        "in_proj_b": Source("ssm_beta", rows=heads),
        "in_proj_a": Source("ssm_alpha", rows=heads),
        "conv1d": Source("ssm_conv1d", rows=channels),
        "A_log": Source("ssm_a", rows=heads, adjust=lambda a: (-a).log()),
        "dt_bias": Source("ssm_dt.bias", rows=heads),
        "norm": Source("ssm_norm"),
        "out_proj": Source("ssm_out", columns=values),
    }
    return {**qwen.GGUF_NAMES, **{f"layers.linear_attn.{name}": s for name, s in delta.items()}}


_DENSE = {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "norm_offset": 1.0,
    "joined_qkvz": False,
    "joined_ba": False,
}
_SPARSE = _DENSE | {
    "hidden_size": 2048,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

ARCHITECTURES = [
    Architecture(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        partial(_build, mlp=qwen.dense),
        _DENSE,
        [GgufTranslation("qwen35", gguf_names, read_gguf)],
    ),
    Architecture(
        "qwen3_5_moe_text",
        "Qwen3_5MoeForCausalLM",
        partial(_build, mlp=partial(qwen.sparse, shared=True, renormalize=True)),
        _SPARSE | {"num_hidden_layers": 40, "num_local_experts": 256, "num_experts_per_tok": 8},
        [GgufTranslation("qwen35moe", gguf_names, read_gguf)],
    ),
    Architecture(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        partial(_build, mlp=partial(qwen.sparse, shared=True)),
        {
            **_SPARSE,
            "vocab_size": 151936,
            "intermediate_size": 5632,
            "num_hidden_layers": 48,
            "num_local_experts": 512,
            "num_experts_per_tok": 10,
            "norm_topk_prob": True,
            "joined_qkvz": True,
            "joined_ba": True,
        },
        [GgufTranslation("qwen3next", gguf_names, read_gguf)],
    ),
    *(Wrapper(name, f"{name}_text", vision=QWEN_VISION) for name in ("qwen3_5", "qwen3_5_moe")),
]

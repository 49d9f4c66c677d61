"""The MTP head of Qwen3.5 and Qwen3-Next: one layer of gated attention, with the model's MLP."""

from collections.abc import Callable
from functools import partial

from headrace.engine.models.architectures import qwen
from headrace.engine.models.architectures.qwen3_5 import GatedAttention
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.blocks.residual import pre_norm_layer
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.drafters.mtp import Join, MtpPlan

_GGUF_NAMES = {
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "fc": "nextn.eh_proj",
    "norm": "nextn.shared_head_norm",
}


def _plan(config: ModelConfig, mlp: Callable[[ModelConfig, int], Block]) -> MtpPlan:
    return MtpPlan(
        "mtp",
        Join(config, "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"),
        pre_norm_layer(config, GatedAttention(config), mlp(config, config.layers - 1)),
        RMSNorm(config, "norm"),
        _GGUF_NAMES,
        layer_name="layers.0",
    )


HEADS = {
    "qwen3_5_text": partial(_plan, mlp=qwen.dense),
    "qwen3_5_moe_text": partial(_plan, mlp=partial(qwen.sparse, shared=True, renormalize=True)),
    "qwen3_next": partial(_plan, mlp=partial(qwen.sparse, shared=True)),
}

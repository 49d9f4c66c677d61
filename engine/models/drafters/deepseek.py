"""The MTP head of DeepSeek-V3 and GLM: one more of the model's layers, stored after its last."""

from collections.abc import Callable
from functools import partial

from headrace.engine.models.architectures import deepseek, glm4_moe
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.drafters.mtp import Join, MtpPlan

_GGUF_NAMES = {
    **{name: f"nextn.{name}" for name in ("enorm", "hnorm", "eh_proj")},
    "shared_head.norm": "nextn.shared_head_norm",
}


def _plan(config: ModelConfig, layer: Callable[[ModelConfig, int], list[Block]]) -> MtpPlan:
    """Checkpoints repeat the model's token table and head in this layer. Those are not read."""
    return MtpPlan(
        f"model.layers.{config.layers}",
        Join(config, "enorm", "hnorm", "eh_proj"),
        layer(config, config.layers - 1),
        RMSNorm(config, "shared_head.norm"),
        _GGUF_NAMES,
    )


HEADS = {
    "deepseek_v3": partial(_plan, layer=deepseek.layer),
    "glm4_moe_lite": partial(_plan, layer=deepseek.layer),
    "glm4_moe": partial(_plan, layer=glm4_moe.layer),
}

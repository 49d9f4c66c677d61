"""Granite, dense and with experts: Llama with multipliers in four places."""

from collections.abc import Iterable
from functools import partial

from headrace.engine.checkpoints.gguf.translation import GgufConfig, GgufTranslation, Metadata
from headrace.engine.models.architecture import Architecture
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.embedding import Embedding
from headrace.engine.models.blocks.experts import Experts, Routing
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.blocks.residual import pre_norm_layer
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.gguf_names import USUAL_NAMES
from headrace.engine.models.plan import DecoderPlan


def scaled_plan(config: ModelConfig, layers: Iterable[tuple[Block, Block]]) -> DecoderPlan:
    """From each layer's mixer and MLP.

    Rather than multiply every branch, the residual stream is held divided by that factor, and the
    epsilon of its norms by the square.
    """
    branches = config.multiplier("residual_multiplier")
    eps = float(config["rms_norm_eps"]) / branches**2
    return DecoderPlan(
        config,
        [pre_norm_layer(config, mixer, mlp, eps) for mixer, mlp in layers],
        embedding=Embedding(config, scale=config.multiplier("embedding_multiplier") / branches),
        final_norm=RMSNorm(config, "norm", eps=eps, divisor=config.multiplier("logits_scaling")),
    )


def _build(config: ModelConfig, *, sparse: bool = False) -> DecoderPlan:
    def layer() -> tuple[Block, Block]:
        attention = SelfAttention(config, scale=config.multiplier("attention_multiplier"))
        width = config.size("intermediate_size")
        return attention, Experts(config, Routing.softmax(config), width) if sparse else MLP(config)

    return scaled_plan(config, (layer() for _ in range(config.layers)))


def read_gguf_multipliers(meta: Metadata, config: GgufConfig) -> None:
    config["attention_multiplier"] = meta.get("attention.scale", 0) or config["head_dim"] ** -0.5
    config["embedding_multiplier"] = meta.get("embedding_scale", 0) or 1.0
    config["residual_multiplier"] = meta.get("residual_scale", 0) or 1.0
    config["logits_scaling"] = meta.get("logit_scale", 0) or 1.0


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    if not meta.get("rope.scaling.finetuned", True):  # which here switches RoPE off
        raise meta.unusable("rope.scaling.finetuned")
    read_gguf_multipliers(meta, config)
    meta.ignore("ssm.*")  # a Granite 4 that has only attention is written as this
    if "num_local_experts" not in config:
        usual = config["intermediate_size"]
        config["intermediate_size"] = (
            meta.size("expert_shared_feed_forward_length", 0, least=0) or usual
        )


ARCHITECTURES = [
    Architecture(
        "granite",
        "GraniteForCausalLM",
        _build,
        gguf=[GgufTranslation("granite", USUAL_NAMES, _read_gguf, pairs_neighbours=True)],
    ),
    Architecture(
        "granitemoe",
        "GraniteMoeForCausalLM",
        partial(_build, sparse=True),
        {"num_local_experts": 8, "num_experts_per_tok": 2},
        [GgufTranslation("granitemoe", USUAL_NAMES, _read_gguf, pairs_neighbours=True)],
    ),
]

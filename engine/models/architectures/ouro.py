"""Ouro: one stack of layers that runs several times, with a norm on both sides of each branch."""

from functools import partial

from headrace.engine.models.architecture import Architecture
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.blocks.residual import Residual
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.looped import LoopedDecoder
from headrace.engine.models.plan import DecoderPlan


def _build(config: ModelConfig) -> DecoderPlan:
    norm = partial(RMSNorm, config)

    def layer(index: int) -> list[Block]:
        window = config.window(index, slides=index >= config["max_window_layers"])
        attention = SelfAttention(config, window=window if config.get("use_sliding_window") else 0)
        return [
            Residual(norm("input_layernorm"), attention, norm("input_layernorm_2")),
            Residual(
                norm("post_attention_layernorm"), MLP(config), norm("post_attention_layernorm_2")
            ),
        ]

    return DecoderPlan(config, [layer(index) for index in range(config.layers)])


ARCHITECTURES = [
    Architecture(
        "ouro",
        "OuroForCausalLM",
        _build,
        {"total_ut_steps": 4, "early_exit_threshold": 1.0, "max_window_layers": 28},
        load=LoopedDecoder,
    )
]

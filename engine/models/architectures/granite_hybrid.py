"""Granite 4: Mamba-2 in most layers, and an MLP that every token takes, perhaps beside experts."""

from dataclasses import replace

from headrace.engine.checkpoints.gguf.translation import (
    GgufConfig,
    GgufTranslation,
    Metadata,
    TensorNames,
)
from headrace.engine.models.architecture import Architecture
from headrace.engine.models.architectures import granite
from headrace.engine.models.blocks import mamba2
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.experts import Experts, Routing
from headrace.engine.models.blocks.mamba2 import Mamba2, Mamba2Sizes
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.blocks.residual import Sum
from headrace.engine.models.config import ModelConfig, UnsupportedError
from headrace.engine.models.gguf_names import USUAL_NAMES
from headrace.engine.models.parameters import dotted
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.models.weights import Weights


class SplitMLP(MLP):
    """A GGUF file has the two halves of `input_linear` apart, while adapters know it whole."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__(config, "shared_mlp", width, output="output_linear")
        self._whole_shape = 2 * width, config.hidden_size

    def load(self, weights: Weights) -> None:
        own = replace(weights, lora_targets=[])
        super().load(own)
        gate_up, down = own.lora_targets
        module = dotted(weights.block, "input_linear")
        halves = [
            half._replace(
                module=module, shape=self._whole_shape, rows=half.rows + i * half.shape[0]
            )
            for i, half in enumerate(gate_up.parts)
        ]
        weights.lora_targets.extend([gate_up._replace(parts=halves), down])


def _mixer(config: ModelConfig, layer: int) -> Block:
    if config.layer_type(layer, "mamba") in ("attention", "full_attention"):
        rotates = config.get("position_embedding_type") == "rope"
        return SelfAttention(
            config, rotates=rotates, scale=config.multiplier("attention_multiplier")
        )
    if config.activation != "silu":
        raise UnsupportedError("its Mamba layers have another activation than SiLU")
    heads, size = config.size("mamba_n_heads"), config["mamba_d_head"]
    size = config.size("mamba_expand") * config.hidden_size // heads if size == "auto" else size
    others = map(config.size, ("mamba_n_groups", "mamba_d_state", "mamba_d_conv"))
    return Mamba2(config, "mamba", Mamba2Sizes(heads, size, *others))


def _feed_forward(config: ModelConfig) -> Block:
    width = config.size("shared_intermediate_size")
    shared: MLP
    if config.get("gate_and_up_apart"):
        shared = SplitMLP(config, width)
    else:
        shared = MLP(config, "shared_mlp", width, inputs=["input_linear"], output="output_linear")
    if not config.get("num_local_experts"):
        return shared
    return Sum(shared, Experts(config, Routing.softmax(config), config.size("intermediate_size")))


def _build(config: ModelConfig) -> DecoderPlan:
    config.require_layer_types("mamba", "linear_attention", "attention", "full_attention")
    layers = ((_mixer(config, index), _feed_forward(config)) for index in range(config.layers))
    return granite.scaled_plan(config, layers)


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    granite.read_gguf_multipliers(meta, config)
    kv_heads = meta.by_layer("attention.head_count_kv", config["num_hidden_layers"])
    sizes, usual = Mamba2Sizes.from_gguf(meta), config["intermediate_size"]
    config |= {
        "layer_types": ["attention" if heads else "mamba" for heads in kv_heads],
        "position_embedding_type": "rope" if meta.get("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": config.get("num_local_experts", 0),
        "shared_intermediate_size": meta.size("expert_shared_feed_forward_length", usual),
        "gate_and_up_apart": True,
        "mamba_n_heads": sizes.heads,
        "mamba_d_head": sizes.head_dim,
        "mamba_n_groups": sizes.groups,
        "mamba_d_state": sizes.state_dim,
        "mamba_d_conv": sizes.taps,
    }


_GGUF_NAMES: TensorNames = {
    **USUAL_NAMES,
    **mamba2.gguf_names("mamba"),
    **{
        f"layers.shared_mlp.{ours}": (f"ffn_{theirs}_shexp", f"ffn_{theirs}")
        for ours, theirs in (("gate_proj", "gate"), ("up_proj", "up"), ("output_linear", "down"))
    },
}

ARCHITECTURES = [
    Architecture(
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        _build,
        {
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 1024,
            "mamba_n_heads": 128,
            "mamba_d_head": "auto",
            "mamba_expand": 2,
            "mamba_n_groups": 1,
            "mamba_d_state": 256,
            "mamba_d_conv": 4,
        },
        [
            GgufTranslation(
                "granitehybrid",
                _GGUF_NAMES,
                _read_gguf,
                pairs_neighbours=True,
                varies_by_layer=True,
            )
        ],
        synonyms={"layers_block_type": "layer_types"},
    )
]

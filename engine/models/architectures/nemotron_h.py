"""Nemotron-H and Nemotron 3: each layer is one block of Mamba-2, attention, an MLP or experts."""

from dataclasses import astuple

from torch import Tensor

from headrace.engine.checkpoints.gguf.translation import (
    GgufConfig,
    GgufTranslation,
    Metadata,
    TensorNames,
)
from headrace.engine.models.architecture import Architecture
from headrace.engine.models.architectures import deepseek
from headrace.engine.models.blocks import mamba2
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.embedding import Embedding
from headrace.engine.models.blocks.experts import Experts, Routing
from headrace.engine.models.blocks.mamba2 import Mamba2, Mamba2Sizes
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.blocks.residual import Residual
from headrace.engine.models.config import ModelConfig, UnsupportedError
from headrace.engine.models.gguf_names import USUAL_NAMES
from headrace.engine.models.parameters import Matrix
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.models.weights import Weights

# The letters of `hybrid_override_pattern`, by what `layers_block_type` calls them.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*"}
_LETTERS |= {"mlp": "-", "moe": "E"}
_MAMBA_KEYS = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")


class NemotronExperts(Experts):
    """With `moe_latent_size`, the routed ones work in a narrower space than the stream."""

    def __init__(self, config: ModelConfig) -> None:
        shared = _mlp(config, "shared_experts", config.size("moe_shared_expert_intermediate_size"))
        routing, width = Routing.grouped_sigmoid(config), config.size("moe_intermediate_size")
        self._latent = latent = config.get("moe_latent_size")
        super().__init__(
            config, routing, width, "mixer", shared=shared, activation="relu2", inputs=latent
        )
        if latent:  # the second takes each rank's partial sum, and so gives one
            self.parameters["fc1_latent_proj"] = Matrix(latent, config.hidden_size)
            self.parameters["fc2_latent_proj"] = Matrix(
                config.hidden_size, latent, columns=slice(0, latent)
            )

    def load(self, weights: Weights) -> None:
        super().load(weights)
        if self._latent:
            self._narrow, self._widen = map(weights.linear, ("fc1_latent_proj", "fc2_latent_proj"))

    def mix(self, x: Tensor, routes: Tensor, context: ForwardContext) -> Tensor:
        if not self._latent:
            return super().mix(x, routes, context)
        ops = context.ops
        return ops.linear(super().mix(ops.linear(x, self._narrow), routes, context), self._widen)


def _mlp(config: ModelConfig, name: str, width: int) -> MLP:
    return MLP(config, name, width, inputs=["up_proj"], activation="relu2")


def _build(config: ModelConfig) -> DecoderPlan:
    if (config["mlp_hidden_act"], config["mamba_hidden_act"]) != ("relu2", "silu"):
        raise UnsupportedError("it has other activations than a squared ReLU and SiLU")

    def mixer(letter: str) -> Block:
        match letter:
            case "M":
                return Mamba2(config, "mixer", Mamba2Sizes(*map(config.size, _MAMBA_KEYS)))
            case "*":
                return SelfAttention(config, "mixer", rotates=False)
            case "-":
                return _mlp(config, "mixer", config.size("intermediate_size"))
            case "E":
                return NemotronExperts(config)
        raise ValueError(f"a layer cannot be of the kind {letter!r}")

    listed = [_LETTERS.get(kind, kind) for kind in config.get("layers_block_type", ())]
    pattern = listed or config["hybrid_override_pattern"]
    return DecoderPlan(
        config,
        [[Residual(RMSNorm(config, "norm"), mixer(letter))] for letter in pattern],
        embedding=Embedding(config, "embeddings"),
        final_norm=RMSNorm(config, "norm_f"),
    )


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    """A layer's kind shows in whether it has KV heads, or an MLP's width, or neither."""
    layers, sparse = config["num_hidden_layers"], "num_local_experts" in config
    kv_heads = meta.by_layer("attention.head_count_kv", layers)
    widths = meta.by_layer("feed_forward_length", layers)
    mlp = "E" if sparse else "-"
    kinds = (
        mlp if width else "*" if heads else "M"
        for heads, width in zip(kv_heads, widths, strict=True)
    )
    config["hybrid_override_pattern"] = "".join(kinds)
    config |= zip(_MAMBA_KEYS, astuple(Mamba2Sizes.from_gguf(meta)), strict=True)
    if sparse:
        deepseek.read_gguf_experts(meta, config)
        shared = meta.size("expert_shared_feed_forward_length")
        config["moe_shared_expert_intermediate_size"] = shared
        config["moe_latent_size"] = meta.size("moe_latent_size", 0, least=0) or None


_GGUF_NAMES: TensorNames = {
    # Attention, MLPs and experts are all called `mixer`, and their modules' names differ.
    **{
        ours.replace(".self_attn.", ".mixer.").replace(".mlp.", ".mixer."): theirs
        for ours, theirs in USUAL_NAMES.items()
    },
    **mamba2.gguf_names("mixer"),
    "embeddings": "token_embd",
    "norm_f": "output_norm",
    "layers.norm": "attn_norm",
    "layers.mixer.fc1_latent_proj": "ffn_latent_down",
    "layers.mixer.fc2_latent_proj": "ffn_latent_up",
}

ARCHITECTURES = [
    Architecture(
        "nemotron_h",
        "NemotronHForCausalLM",
        _build,
        {
            "vocab_size": 131072,
            "intermediate_size": 21504,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "hybrid_override_pattern": "ME*-",
            "mlp_hidden_act": "relu2",
            "mamba_hidden_act": "silu",
            **dict(zip(_MAMBA_KEYS, (128, 64, 8, 128, 4), strict=True)),
            "n_routed_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 7688,
            "moe_shared_expert_intermediate_size": 7688,
            "norm_topk_prob": True,
        },
        [
            GgufTranslation(
                name,
                _GGUF_NAMES,
                _read_gguf,
                pairs_neighbours=True,  # the converter reorders them though nothing turns
                rotates=False,
                varies_by_layer=True,
            )
            for name in ("nemotron_h", "nemotron_h_moe")
        ],
        synonyms={
            "layer_norm_epsilon": "rms_norm_eps",
            "layer_types": "layers_block_type",
            "mamba_n_groups": "n_groups",
            "mamba_d_conv": "conv_kernel",
            "mamba_dt_limit": "time_step_limit",
        },
    )
]

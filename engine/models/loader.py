"""Builds the model that a checkpoint describes."""

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.backends.base import Attention, Backend, Linear, Norm, Rope
from engine.errors import StartupError
from engine.info import ModelInfo
from engine.models.base import Model
from engine.models.checkpoint import Checkpoint
from engine.models.decoder import Decoder, Layer
from engine.options import EngineOptions


def load_model(options: EngineOptions, backend: Backend) -> Model:
    checkpoint = Checkpoint(options.model)
    if checkpoint.config.get("model_type") != "llama":
        raise StartupError(f"{options.model} is not a Llama model")
    config = AutoConfig.from_pretrained(checkpoint.folder)

    def norm(name: str) -> Norm:
        weight = checkpoint[f"{name}.weight"].to(backend.device, torch.float32, copy=True)
        return Norm(weight, config.rms_norm_eps)

    def linear(*names: str) -> Linear:
        return backend.pack(torch.cat([checkpoint[f"{name}.weight"] for name in names]))

    heads, size = config.num_attention_heads, config.head_dim
    if (kind := config.rope_parameters["rope_type"]) == "default":
        exponents = torch.arange(0, size, 2, dtype=torch.float64) / size
        frequencies, scale = config.rope_parameters["rope_theta"] ** -exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    rope = Rope(frequencies.to(backend.device, torch.float64), scale)
    attention = Attention(heads, config.num_key_value_heads, size, size**-0.5, rope)
    layers = [
        Layer(
            input_norm=norm(f"{at}.input_layernorm"),
            qkv=linear(*(f"{at}.self_attn.{part}_proj" for part in "qkv")),
            attention=attention,
            attention_out=linear(f"{at}.self_attn.o_proj"),
            mlp_norm=norm(f"{at}.post_attention_layernorm"),
            gate_up=backend.pack_gated(
                checkpoint[f"{at}.mlp.gate_proj.weight"],
                checkpoint[f"{at}.mlp.up_proj.weight"],
                "silu",
            ),
            down=linear(f"{at}.mlp.down_proj"),
        )
        for at in (f"model.layers.{index}" for index in range(config.num_hidden_layers))
    ]
    embedding = backend.pack(checkpoint["model.embed_tokens.weight"], lookup=True)
    head = embedding if config.tie_word_embeddings else linear("lm_head")
    per_layer = layers[0].qkv.outputs + heads * size + 3 * config.intermediate_size
    info = ModelInfo(
        folder=checkpoint.folder,
        architecture="LlamaForCausalLM",
        model_type="llama",
        vocab_size=head.outputs,
        hidden_size=config.hidden_size,
        context_length=config.max_position_embeddings,
        body_parameters=len(layers) * config.hidden_size * per_layer,
        attention_width=len(layers) * heads * size,
        eos_token_ids=checkpoint.eos_token_ids(),
        sampling_defaults=checkpoint.sampling_defaults(),
    )
    return Decoder(info, backend, embedding, layers, norm("model.norm"), head)

"""Gemma 4's image encoder, and what Gemma 4 Unified shares of it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.layers import Attention, Norm, Rope
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.translation import GgufConfig, Metadata, ProjectorTranslation
from headrace.engine.info import EncoderCost, GridLayout, VisionInfo
from headrace.engine.models.config import Config, ModelConfig, UnsupportedError
from headrace.engine.models.image_encoder import Vision
from headrace.engine.models.media.modules import Module, Modules, find_prefix
from headrace.engine.models.media.tower import (
    COLUMN,
    ROW,
    Patches,
    Tower,
    TowerLayer,
    axial_rope,
    check_tokens,
)
from headrace.engine.options import EngineOptions

# The keys in config.json, with their defaults and their tokens.
_TOKENS = {
    "boi_token_id": (255999, "<|image>"),
    "image_token_id": (258880, "<|image|>"),
    "eoi_token_id": (258882, "<image|>"),
}
_PREPROCESSING = {"do_normalize": False, "max_soft_tokens": 280}
_LOW_DETAIL_TOKENS = 70  # the smallest budget that it was trained with
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10240,
}


class Gemma4Images(Tower):
    """How Gemma 4 and Unified size an image, and how their decoders see it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        text: ModelConfig,
        options: EngineOptions,
        patch: int,
        merge: int,
    ) -> None:
        stated = _PREPROCESSING | checkpoint.image_preprocessing()
        super().__init__(patch, merge, stated)
        self.checkpoint, self.text = checkpoint, text
        self._token_ids = [checkpoint.config.get(key, usual) for key, (usual, _) in _TOKENS.items()]
        check_tokens(text, *self._token_ids)
        self.most_tokens: int = options.max_image_tokens or stated["max_soft_tokens"]
        self._two_way = text.get("use_bidirectional_attention") == "vision"
        self.text_settings = {"two_way_windows": self._two_way}

    def describe(self, cost: EncoderCost, positions: int) -> VisionInfo:
        """`positions` is how many patches a side have learned positions."""
        (before, token_id, after), cell = self._token_ids, self.patch * self.merge
        layout = GridLayout(
            cell=cell,
            least_pixels=None,
            most_pixels=self.most_tokens * cell**2,
            low_detail_tokens=_LOW_DETAIL_TOKENS,
            longest_side=positions // self.merge,
            before=(before,),
            after=(after,),
        )
        return VisionInfo(
            image_token_id=token_id,
            layout=layout,
            cost=cost,
            two_way=self._two_way,
            looked_up_id=self.text.get("pad_token_id", 0),
        )


class _Layer(TowerLayer):
    def __init__(self, modules: Modules, config: Config, rope: Rope) -> None:
        hidden, width, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        eps, self._ops = config["rms_norm_eps"], modules.backend
        self.multiplies = hidden * (2 * (heads + kv_heads) * size + 3 * width)
        # It pairs dimensions within each half of a head, and our rotation across the halves.
        order = torch.arange(size).view(2, 2, -1).transpose(0, 1).flatten()

        def linear(name: str, outputs: int, inputs: int, *, turns: bool = False) -> Module:
            rows = torch.arange(outputs).view(-1, size)[:, order].flatten() if turns else None
            stored = f"{name}.linear" if f"{name}.linear.weight" in modules else name
            plain = modules.linear(stored, outputs, inputs, rows)
            return _clipped(plain, modules.at(name)) if config.get("use_clipped_linears") else plain

        def head_norm(name: str) -> Norm:
            return Norm(modules.on_device(modules.stored(f"{name}.weight", size)[order]), eps)

        query_norm, key_norm = head_norm("self_attn.q_norm"), head_norm("self_attn.k_norm")
        self.attention = Attention(
            heads, kv_heads, size, 1.0, rope, query_norm=query_norm, key_norm=key_norm, two_way=True
        )
        self._query = linear("self_attn.q_proj", heads * size, hidden, turns=True)
        self._key = linear("self_attn.k_proj", kv_heads * size, hidden, turns=True)
        self._value = linear("self_attn.v_proj", kv_heads * size, hidden)
        self._value_norm = modules.unweighted_norm(size, eps, kv_heads)
        self._output = linear("self_attn.o_proj", hidden, heads * size)
        self._gate, self._up = (linear(f"mlp.{n}_proj", width, hidden) for n in ("gate", "up"))
        self._down = linear("mlp.down_proj", hidden, width)
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            modules.rms_norm(f"{name}_layernorm", hidden, eps)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def project(self, x: Tensor) -> Sequence[Tensor]:
        x = self._before_attention(x)
        return self._query(x), self._key(x), self._value_norm(self._value(x))

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self._after_attention(self._output(attended))
        normed = self._before_mlp(x)
        inner = self._ops.activate(self._gate(normed), "gelu_tanh") * self._up(normed)
        return x + self._after_mlp(self._down(inner))


def _clipped(linear: Module, modules: Modules) -> Module:
    """The small models keep each linear's inputs and outputs within learned bounds."""
    inputs, outputs = (
        (modules.number(f"{side}_min"), modules.number(f"{side}_max"))
        for side in ("input", "output")
    )
    return lambda x: linear(x.clamp(*inputs)).clamp_(*outputs)


class Gemma4Encoder(Gemma4Images):
    def __init__(self, checkpoint: Checkpoint, text: ModelConfig, options: EngineOptions) -> None:
        self._config = config = _DEFAULTS | checkpoint.config["vision_config"]
        self._prefix = find_prefix(checkpoint, "vision_tower.patch_embedder.input_proj.weight")
        if (activation := config["hidden_activation"]) != _DEFAULTS["hidden_activation"]:
            raise UnsupportedError(f"its image encoder's activation is {activation}")
        super().__init__(
            checkpoint, text, options, config["patch_size"], config["pooling_kernel_size"]
        )

    def load(self, backend: Backend) -> VisionInfo:
        self.backend, config = backend, self._config
        outer = Modules(self.checkpoint, backend, self._prefix)
        tower, hidden, inputs = outer.at("vision_tower"), config["hidden_size"], 3 * self.patch**2
        self._patch_linear = tower.linear("patch_embedder.input_proj", hidden, inputs)
        positions = config["position_embedding_size"]
        table = tower.stored("patch_embedder.position_embedding_table", 2, positions, hidden)
        self._by_column, self._by_row = tower.on_device(table[:, : self.most_tokens * self.merge])

        theta = (config.get("rope_parameters") or {}).get("rope_theta", 100.0)
        rope = axial_rope(config["head_dim"], theta, (COLUMN, ROW), backend.device)
        self.layers = [
            _Layer(tower.at(f"encoder.layers.{i}"), config, rope)
            for i in range(config["num_hidden_layers"])
        ]
        standard = ("std_bias", "std_scale") if config.get("standardize") else ()
        self._standard = [tower.floats(name, hidden) for name in standard]
        self._norm = outer.unweighted_norm(hidden, config["rms_norm_eps"])
        outputs = self.text.hidden_size
        self._projection = outer.linear("embed_vision.embedding_projection", outputs, hidden)
        return self.describe(self.cost(hidden * (self.merge**2 * inputs + outputs)), positions)

    def embed(self, patches: Patches) -> Tensor:
        rows, columns = patches.places.T
        positions = self._by_column[columns] + self._by_row[rows]
        return self._patch_linear(2 * patches.values - 1).add(positions)

    def project(self, x: Tensor) -> Tensor:
        pooled = x.unflatten(0, (-1, self.merge**2)).mean(1) * x.shape[1] ** 0.5
        if self._standard:
            pooled = (pooled - self._standard[0]) * self._standard[1]
        return self._projection(self._norm(pooled))


def gguf_token_ids(token_id: Callable[[str], int | None]) -> GgufConfig:
    return {key: token_id(token) for key, (_, token) in _TOKENS.items()}


def _read_gguf(meta: Metadata, token_id: Callable[[str], int | None]) -> GgufConfig:
    (size,) = meta.shape("v.blk.0.attn_q_norm.weight")
    vision = {
        "hidden_size": meta.size("embedding_length"),
        "intermediate_size": meta.size("feed_forward_length"),
        "num_hidden_layers": meta.size("block_count"),
        "num_attention_heads": meta.size("attention.head_count"),
        "num_key_value_heads": meta.shape("v.blk.0.attn_k.weight")[0] // size,
        "head_dim": size,
        "rms_norm_eps": meta.get("attention.layer_norm_epsilon", 1e-6),
        "patch_size": meta.size("patch_size"),
        "pooling_kernel_size": meta.size("projector.scale_factor", 3),
        "position_embedding_size": meta.shape("v.position_embd.weight")[1],
        "use_clipped_linears": meta.has_tensor("v.blk.0.attn_q.input_min"),
        "standardize": meta.has_tensor("v.std_bias"),
    }
    return {"vision_config": vision, **gguf_token_ids(token_id)}


_GGUF_LAYER = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    "attn_out": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_GGUF_NAMES = {
    "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
    "v.std_bias": "vision_tower.std_bias",
    "v.std_scale": "vision_tower.std_scale",
    "mm.input_projection": "embed_vision.embedding_projection",
    **{
        f"v.blk.{{}}.{theirs}": f"vision_tower.encoder.layers.{{}}.{ours}"
        for theirs, ours in _GGUF_LAYER.items()
    },
}


def _channels_last(read: Callable[[str], Tensor]) -> Tensor:
    return read("v.patch_embd.weight").permute(0, 2, 3, 1).flatten(1)


GEMMA4_VISION = Vision(
    Gemma4Encoder,
    ProjectorTranslation(
        "gemma4v",
        _GGUF_NAMES,
        _read_gguf,
        {"vision_tower.patch_embedder.input_proj.weight": _channels_last},
    ),
)

"""The image encoder of Qwen3.5 and later."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.layers import Attention
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.translation import GgufConfig, Metadata, ProjectorTranslation
from headrace.engine.info import GridLayout, VisionInfo
from headrace.engine.models.config import Config, ModelConfig, UnsupportedError
from headrace.engine.models.image_encoder import Vision
from headrace.engine.models.media.modules import Modules, find_prefix
from headrace.engine.models.media.tower import (
    COLUMN,
    ROW,
    USUAL_MOST_TOKENS,
    Patches,
    Tower,
    TowerLayer,
    axial_rope,
    check_tokens,
)
from headrace.engine.options import EngineOptions

_EPS = 1e-6
_IMAGE_TOKEN_ID = 248056
_LOW_DETAIL_TOKENS = 256
_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}
# As published with the weights. transformers' class has those of Qwen2-VL.
_PREPROCESSING = {"image_mean": 0.5, "image_std": 0.5}
_PIXELS = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}  # areas, despite their names


class _Layer(TowerLayer):
    def __init__(self, modules: Modules, config: Config, attention: Attention) -> None:
        hidden, width = config["hidden_size"], config["intermediate_size"]
        self.attention, self.multiplies = attention, hidden * (4 * hidden + 2 * width)
        self._ops = modules.backend
        self._norms = [modules.layer_norm(name, hidden, _EPS) for name in ("norm1", "norm2")]
        self._qkv = modules.linear("attn.qkv", 3 * hidden, hidden)
        self._output = modules.linear("attn.proj", hidden, hidden)
        self._up = modules.linear("mlp.linear_fc1", width, hidden)
        self._down = modules.linear("mlp.linear_fc2", hidden, width)

    def project(self, x: Tensor) -> Sequence[Tensor]:
        return self._qkv(self._norms[0](x)).chunk(3, dim=1)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self._output(attended)
        return x + self._down(self._ops.activate(self._up(self._norms[1](x)), "gelu_tanh"))


class QwenEncoder(Tower):
    def __init__(self, checkpoint: Checkpoint, text: ModelConfig, options: EngineOptions) -> None:
        self._config = config = _DEFAULTS | checkpoint.config["vision_config"]
        self._checkpoint, self._outputs = checkpoint, text.hidden_size
        self._prefix = find_prefix(checkpoint, "visual.pos_embed.weight") + "visual."
        self._token_id = checkpoint.config.get("image_token_id", _IMAGE_TOKEN_ID)
        check_tokens(text, self._token_id)
        if config.get("deepstack_visual_indexes"):
            raise UnsupportedError("its image encoder feeds several of the decoder's layers")
        if config["hidden_act"] != _DEFAULTS["hidden_act"]:
            raise UnsupportedError(f"its image encoder's activation is {config['hidden_act']}")
        stated = _PREPROCESSING | checkpoint.image_preprocessing()
        super().__init__(config["patch_size"], config["spatial_merge_size"], stated)
        self._layout = _layout(stated, self.patch * self.merge, options.max_image_tokens)
        sections = text.rope_parameters().get("mrope_section", [11, 11, 10])
        self.text_settings = {"interleaved_rope_sections": sections}

    def load(self, backend: Backend) -> VisionInfo:
        self.backend, config, patch = backend, self._config, self.patch
        modules = Modules(self._checkpoint, backend, self._prefix)
        hidden, heads = config["hidden_size"], config["num_heads"]
        size, merged = hidden // heads, hidden * self.merge**2

        # A still image is the same in each frame, so the frames' kernels add up.
        shape = (hidden, 3, config["temporal_patch_size"], patch, patch)
        kernel = modules.stored("patch_embed.proj.weight", *shape).float().sum(2)
        bias = modules.stored("patch_embed.proj.bias", hidden)
        self._patch_linear = modules.linear_of(kernel.permute(0, 2, 3, 1).flatten(1), bias)
        side = math.isqrt(config["num_position_embeddings"])
        table = modules.floats("pos_embed.weight", side * side, hidden)
        self._position_table = table.T.reshape(1, hidden, side, side)

        theta = (config.get("rope_parameters") or {}).get("rope_theta", 1e4)
        rope = axial_rope(size, theta, (ROW, COLUMN), backend.device)
        attention = Attention(heads, heads, size, size**-0.5, rope, two_way=True)
        self.layers = [
            _Layer(modules.at(f"blocks.{i}"), config, attention) for i in range(config["depth"])
        ]
        self._norm = modules.layer_norm("merger.norm", hidden, _EPS)
        self._up = modules.linear("merger.linear_fc1", merged, merged)
        self._down = modules.linear("merger.linear_fc2", self._outputs, merged)
        cost = self.cost(merged * (3 * patch**2 + merged + self._outputs))
        return VisionInfo(
            image_token_id=self._token_id, layout=self._layout, cost=cost, grid_positions=True
        )

    def embed(self, patches: Patches) -> Tensor:
        """The learned positions are a square, which is stretched over the image."""
        last = patches.places.new_tensor(patches.grid).sub(1).clamp(min=1)
        points = (2 * patches.places / last - 1).flip(1)[None, None]  # [1, 1, N, 2], x before y
        positions = F.grid_sample(self._position_table, points, "bilinear", "border", True)
        return self._patch_linear(patches.values) + positions[0, :, 0].T.contiguous()

    def project(self, x: Tensor) -> Tensor:
        merged = self._norm(x).reshape(len(x) // self.merge**2, -1)
        return self._down(F.gelu(self._up(merged)))


def _layout(preprocessing: Config, cell: int, most_tokens: int | None) -> GridLayout:
    size = _PIXELS | {key: n for key, n in (preprocessing.get("size") or {}).items() if n}
    least = preprocessing.get("min_pixels") or size["shortest_edge"]
    most = min(preprocessing.get("max_pixels") or size["longest_edge"], USUAL_MOST_TOKENS * cell**2)
    return GridLayout(
        cell=cell,
        least_pixels=least,
        most_pixels=most_tokens * cell**2 if most_tokens else most,
        low_detail_tokens=_LOW_DETAIL_TOKENS,
    )


def _read_gguf(meta: Metadata, token_id: Callable[[str], int | None]) -> GgufConfig:
    deepstack = meta.get("is_deepstack_layers", [])
    vision = {
        "depth": meta.size("block_count"),
        "hidden_size": meta.size("embedding_length"),
        "intermediate_size": meta.size("feed_forward_length"),
        "num_heads": meta.size("attention.head_count"),
        "patch_size": meta.size("patch_size"),
        "spatial_merge_size": meta.size("spatial_merge_size", 2),
        "num_position_embeddings": meta.shape("v.position_embd.weight")[0],
        "deepstack_visual_indexes": [layer for layer, feeds in enumerate(deepstack) if feeds],
    }
    return {"vision_config": vision, "image_token_id": token_id("<|image_pad|>")}


def _join_frames(read: Callable[[str], Tensor]) -> Tensor:
    return torch.stack([read("v.patch_embd.weight"), read("v.patch_embd.weight.1")], dim=2)


_GGUF_LAYER = {
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_GGUF_NAMES = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.position_embd": "visual.pos_embed",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
    **{
        f"v.blk.{{}}.{theirs}": f"visual.blocks.{{}}.{ours}" for theirs, ours in _GGUF_LAYER.items()
    },
}

QWEN_VISION = Vision(
    QwenEncoder,
    ProjectorTranslation(
        "qwen3vl_merger", _GGUF_NAMES, _read_gguf, {"visual.patch_embed.proj.weight": _join_frames}
    ),
)

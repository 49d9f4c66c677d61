"""Gemma 4 Unified's image encoder, which has no layers: it projects each token's own pixels."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.translation import GgufConfig, Metadata, ProjectorTranslation
from headrace.engine.info import VisionInfo
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.image_encoder import Vision
from headrace.engine.models.media.gemma4 import Gemma4Images, gguf_token_ids
from headrace.engine.models.media.modules import Modules, find_prefix
from headrace.engine.models.media.tower import Patches
from headrace.engine.options import EngineOptions

_LAYER_NORM_EPS = 1e-5
_PROJECTION = "embedding_projection"
_DEFAULTS = {
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "mm_embed_dim": 3840,
    "mm_posemb_size": 1120,
    "rms_norm_eps": 1e-6,
}


class UnifiedEncoder(Gemma4Images):
    def __init__(self, checkpoint: Checkpoint, text: ModelConfig, options: EngineOptions) -> None:
        self._config = config = _DEFAULTS | checkpoint.config["vision_config"]
        self._prefix = find_prefix(checkpoint, "patch_dense.weight")
        patch = config["patch_size"] * config["pooling_kernel_size"]
        super().__init__(checkpoint, text, options, patch, merge=1)

    def load(self, backend: Backend) -> VisionInfo:
        self.backend, config = backend, self._config
        modules = Modules(self.checkpoint, backend, self._prefix)
        inputs, hidden, outputs = 3 * self.patch**2, config["mm_embed_dim"], self.text.hidden_size
        self._pixel_norm = modules.layer_norm("patch_ln1", inputs, _LAYER_NORM_EPS)
        self._patch_linear = modules.linear("patch_dense", hidden, inputs)
        self._patch_norm = modules.layer_norm("patch_ln2", hidden, _LAYER_NORM_EPS)
        positions = config["mm_posemb_size"]
        table = modules.stored("pos_embedding", positions, 2, hidden)
        self._by_column, self._by_row = modules.on_device(table[: self.most_tokens]).unbind(1)
        self._position_norm = modules.layer_norm("pos_norm", hidden, _LAYER_NORM_EPS)
        self._norm = modules.unweighted_norm(hidden, config["rms_norm_eps"])
        if f"multimodal_embedder.{_PROJECTION}.weight" in modules:  # as transformers holds it
            outer = modules.at("multimodal_embedder")
        else:
            prefix = find_prefix(self.checkpoint, f"embed_vision.{_PROJECTION}.weight")
            outer = Modules(self.checkpoint, backend, prefix).at("embed_vision")
        self._projection = outer.linear(_PROJECTION, outputs, hidden)
        return self.describe(self.cost(hidden * (inputs + outputs)), positions)

    def embed(self, patches: Patches) -> Tensor:
        rows, columns = patches.places.T
        x = self._patch_norm(self._patch_linear(self._pixel_norm(patches.values)))
        return self._position_norm(x + self._by_column[columns] + self._by_row[rows])

    def project(self, x: Tensor) -> Tensor:
        return self._projection(self._norm(x))


def _read_gguf(meta: Metadata, token_id: Callable[[str], int | None]) -> GgufConfig:
    hidden, inputs = meta.shape("v.patch_embd.weight")
    vision = {
        "patch_size": math.isqrt(inputs // 3),
        "pooling_kernel_size": 1,
        "mm_embed_dim": hidden,
        "mm_posemb_size": meta.shape("v.position_embd.weight")[1],
        "rms_norm_eps": meta.get("attention.layer_norm_epsilon", 1e-6),
    }
    return {"vision_config": vision, **gguf_token_ids(token_id)}


def _channels_last(name: str, read: Callable[[str], Tensor]) -> Tensor:
    return torch.unflatten(read(name), -1, (3, -1)).mT.flatten(-2)


_GGUF_NAMES = {
    "v.patch_embd": "patch_dense",
    "v.patch_norm.2": "patch_ln2",
    "v.patch_norm.3": "pos_norm",
    "mm.input_projection": f"embed_vision.{_PROJECTION}",
}
_GGUF_RESTORED: dict[str, Callable[[Callable[[str], Tensor]], Tensor]] = {
    "patch_dense.weight": partial(_channels_last, "v.patch_embd.weight"),
    "patch_ln1.weight": partial(_channels_last, "v.patch_norm.1.weight"),
    "patch_ln1.bias": partial(_channels_last, "v.patch_norm.1.bias"),
    "pos_embedding": lambda read: read("v.position_embd.weight").transpose(0, 1),
}

UNIFIED_VISION = Vision(
    UnifiedEncoder, ProjectorTranslation("gemma4uv", _GGUF_NAMES, _read_gguf, _GGUF_RESTORED)
)

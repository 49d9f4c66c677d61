"""Idefics3 (SmolVLM): transformers' vision tower, which takes square tiles."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.idefics3 import modeling_idefics3

from headrace.engine.backends.base import Backend
from headrace.engine.backends.batch import Floats
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.errors import StartupError
from headrace.engine.info import EncoderCost, TileLayout, VisionInfo
from headrace.engine.models.fallback.packing import pack_layers
from headrace.engine.models.image_encoder import Encoding, ImageEncoder
from headrace.engine.models.media.processor import load_processor


class Idefics3Encoder(ImageEncoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def load(self, backend: Backend) -> VisionInfo:
        checkpoint, self.backend = self._checkpoint, backend
        config = checkpoint.pretrained_config(attn_implementation="sdpa")
        with torch.device("meta"):
            tower = modeling_idefics3.Idefics3VisionTransformer(config.vision_config)
            connector = modeling_idefics3.Idefics3Connector(config)
        sizes = config.vision_config
        patches = (sizes.image_size // sizes.patch_size) ** 2
        tokens = patches // config.scale_factor**2
        multiplies = patches * _fill(tower, "model.vision_model", checkpoint, backend)
        multiplies += tokens * _fill(connector, "model.connector", checkpoint, backend)
        multiplies += 2 * sizes.num_hidden_layers * patches**2 * sizes.hidden_size
        vision = VisionInfo(
            image_token_id=config.image_token_id,
            layout=TileLayout(
                tokens=tokens, shape=(sizes.num_channels, sizes.image_size, sizes.image_size)
            ),
            cost=EncoderCost(
                token_flops=2 * multiplies // tokens,
                pair_flops=0,
                stages=sizes.num_hidden_layers,
                slice_tokens=tokens,
            ),
        )
        processor = load_processor(checkpoint.folder)
        edge = processor.image_processor.max_image_size["longest_edge"]
        stated = (processor.image_token_id, processor.image_seq_len, edge)
        if stated != (vision.image_token_id, tokens, sizes.image_size):
            raise StartupError(
                "the processor and config.json disagree on the image token or tile size"
            )
        self.tower, self.connector = tower, connector
        return vision

    def encode(self, pixels: Floats) -> Encoding:
        """A layer of the tower is a slice. Tiles are never padded, so no patch is masked."""
        tower, device = self.tower, self.backend.device
        side = tower.embeddings.num_patches_per_side
        every_patch = torch.ones((1, side, side), dtype=torch.bool, device=device)
        hidden = tower.embeddings(torch.tensor(pixels, device=device)[None].float(), every_patch)
        for index, layer in enumerate(tower.encoder.layers):
            if index:
                yield
            hidden = layer(hidden, None)
        embeddings: Tensor = self.connector(tower.post_layernorm(hidden))[0]
        return embeddings


def _fill(module: Any, prefix: str, checkpoint: Checkpoint, backend: Backend) -> int:
    """Give a module on the meta device its weights. Returns how many a token is multiplied by."""
    shapes = {name: empty.shape for name, empty in module.state_dict().items()}
    module.load_state_dict(
        {name: checkpoint.weight(f"{prefix}.{name}", *shapes[name]) for name in shapes},
        assign=True,
    )
    return pack_layers(module, backend)

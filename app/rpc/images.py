"""Image tensors that a router has preprocessed, as the tiles of a prompt."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from headrace.app.gateway.limits import check_limit
from headrace.app.gateway.served_model import ServedModel
from headrace.app.rpc.interceptor import UnimplementedError
from headrace.engine.errors import ContextLengthError, InvalidRequestError
from headrace.engine.info import ModelInfo, TileLayout
from headrace.engine.inputs import PromptImage

_PARAM = "mm_inputs"
_PIXEL_DTYPES = {"float32": "<f4", "float16": "<f2", "bfloat16": "<u2"}
_MASK_DTYPES = _PIXEL_DTYPES | {"int64": "<i8", "uint32": "<u4", "uint8": "u1", "bool": "u1"}


def takes_tiles(info: ModelInfo) -> bool:
    return info.vision is not None and isinstance(info.vision.layout, TileLayout)


def read_images(
    model: ServedModel, token_ids: Sequence[int], batches: list[pb.MultimodalInputs]
) -> list[PromptImage]:
    if (vision := model.engine.info.vision) is None:
        raise InvalidRequestError("this model takes no images", _PARAM)
    if not isinstance(layout := vision.layout, TileLayout):
        raise InvalidRequestError("this model takes images only over HTTP", _PARAM)
    if len(token_ids) > (context := model.engine.limits.max_model_len):
        raise ContextLengthError(context, f"but the prompt needs {len(token_ids)}", "prompt")
    images = sum(len(batch.mm_placeholders) for batch in batches)
    check_limit(model.settings, "max_images", images, "images", _PARAM)
    ids = np.array(token_ids)
    tiles = [
        tile for batch in batches for tile in _tiles(batch, ids, layout, vision.image_token_id)
    ]
    return sorted(tiles, key=lambda tile: tile.start)


def _tiles(
    batch: pb.MultimodalInputs, ids: NDArray[Any], layout: TileLayout, token_id: int
) -> list[PromptImage]:
    if batch.modality not in (common_pb2.MODALITY_UNSPECIFIED, common_pb2.IMAGE):
        raise InvalidRequestError("this model takes images, but no audio or video", _PARAM)
    starts = _tile_starts(batch, ids, layout, token_id)
    pixels = _array(batch.pixel_values, "pixel_values", _PIXEL_DTYPES)
    if pixels.shape[-3:] != layout.shape:
        message = f"pixel_values must end in the shape {layout.shape}, not {pixels.shape}"
        raise InvalidRequestError(message, _PARAM)
    pixels = pixels.reshape(-1, *layout.shape).astype(np.float32)
    if not np.isfinite(pixels).all():
        raise InvalidRequestError("pixel_values must be finite", _PARAM)
    # Processors pad with all-zero tiles, so that every image has as many as the largest.
    real = np.asarray(pixels.any(axis=(1, 2, 3))) | (len(pixels) == len(starts))
    if real.sum() != len(starts):
        message = f"the placeholders have room for {len(starts)} tiles, not {real.sum()}"
        raise InvalidRequestError(message, _PARAM)
    _check_unmasked(batch, real)
    # The sender's mm_hashes are not trusted: a wrong one would answer about another image.
    return [
        PromptImage.of(start, layout.tokens, tile)
        for start, tile in zip(starts, pixels[real], strict=True)
    ]


def _tile_starts(
    batch: pb.MultimodalInputs, ids: NDArray[Any], layout: TileLayout, token_id: int
) -> list[int]:
    """A placeholder may also hold the marker tokens that stand between an image's tiles."""
    image_token = batch.im_token_id if batch.HasField("im_token_id") else token_id
    size, starts = layout.tokens, []
    for placeholder in batch.mm_placeholders:
        start, end = placeholder.offset, placeholder.offset + placeholder.length
        places = start + np.flatnonzero(ids[start:end] == image_token)
        whole = end <= len(ids) and len(places) and len(places) % size == 0
        if not whole or (places[size - 1 :: size] - places[::size] != size - 1).any():
            message = f"a placeholder must lie in the prompt and hold runs of {size} image tokens"
            raise InvalidRequestError(message, _PARAM)
        starts += places[::size].tolist()
    return starts


def _check_unmasked(batch: pb.MultimodalInputs, real: NDArray[np.bool_]) -> None:
    """The other model-specific tensors only describe a layout that the placeholders give too."""
    if (name := "pixel_attention_mask") not in batch.model_specific_tensors:
        return
    mask = _array(batch.model_specific_tensors[name], name, _MASK_DTYPES)
    if mask.size % len(real) or not mask.reshape(len(real), -1)[real].all():
        raise InvalidRequestError(f"{name} must be all ones: tiles are encoded whole", _PARAM)


def _array(tensor: pb.TensorData, name: str, dtypes: dict[str, str]) -> NDArray[Any]:
    if (payload := tensor.WhichOneof("payload")) in ("shm", "remote"):
        raise UnimplementedError(f"Tensors must be sent inline, not by {payload}.")
    if tensor.dtype not in dtypes:
        raise InvalidRequestError(f"{name} needs one of the dtypes {', '.join(dtypes)}", _PARAM)
    dtype, data, shape = np.dtype(dtypes[tensor.dtype]), tensor.inline, tensor.shape
    if not data or len(shape) > 5 or math.prod(shape) * dtype.itemsize != len(data):
        raise InvalidRequestError(f"the {len(data)} bytes of {name} do not fit its shape", _PARAM)
    values = np.frombuffer(data, dtype).reshape(tuple(shape))
    if tensor.dtype == "bfloat16":  # the upper half of a float32
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values

"""From image files to the images of a prompt, at the sizes that the model takes."""

import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from headrace.engine.errors import ContextLengthError, InvalidRequestError
from headrace.engine.frontend.image_grids import choose_grid
from headrace.engine.info import GridLayout, ModelInfo, TileLayout
from headrace.engine.inputs import Prompt, PromptImage
from headrace.engine.models.media.processor import load_processor

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
_TIFF_TILE_TAGS = (322, 323)  # a tile's width and height, which may be far beyond the image's
_NO_RANGE = ("I", "F")  # modes whose values do not say which of them is white


class Picture(NamedTuple):
    data: bytes  # the file
    max_tiles: int = 1  # with more, a grid of close-ups goes before the whole picture
    low_detail: bool = False  # for a model that takes no tiles


def build_prompt(
    info: ModelInfo,
    token_ids: Sequence[int],
    pictures: Sequence[Picture],
    max_tokens: int,
    max_pixels: int,
) -> Prompt:
    """Put each picture where `token_ids` has an image token. Use one thread at a time."""
    if (vision := info.vision) is None:
        raise InvalidRequestError("this model takes no images", "messages")
    if (places := list(token_ids).count(vision.image_token_id)) != len(pictures):
        message = f"the prompt has {places} image tokens for {len(pictures)} images"
        raise InvalidRequestError(message, "messages")
    numbered, layout = enumerate(pictures, 1), vision.layout
    expanded: list[int] = []
    images: list[PromptImage] = []
    for token_id in token_ids:
        if token_id != vision.image_token_id:
            expanded.append(token_id)
            continue
        number, picture = next(numbered)
        image = _decode(picture.data, number, max_pixels)
        if isinstance(layout, TileLayout):
            ids, tiles = _process(load_processor(info.folder), image, picture.max_tiles)
            starts = np.flatnonzero(ids == token_id)[:: layout.tokens] + len(expanded)
            for start, tile in zip(starts.tolist(), tiles, strict=True):
                images.append(PromptImage.of(start, layout.tokens, tile))
            expanded += ids.tolist()
        else:
            images.append(_on_grid(image, layout, len(expanded), picture.low_detail))
            expanded += [*layout.before, *[token_id] * images[-1].length, *layout.after]
        if len(expanded) > max_tokens:  # now, because each further image takes megabytes
            need = f"but the prompt needs {len(expanded)} by the end of image {number}"
            raise ContextLengthError(max_tokens, need, "messages")
    return Prompt(expanded, images)


def _on_grid(image: Image.Image, layout: GridLayout, at: int, low_detail: bool) -> PromptImage:
    rows, columns = choose_grid(layout, image.height, image.width, low_detail)
    resized = image.resize((columns * layout.cell, rows * layout.cell), Image.Resampling.BICUBIC)
    return PromptImage.of(at + len(layout.before), rows * columns, np.asarray(resized), columns)


def _decode(data: bytes, number: int, max_pixels: int) -> Image.Image:
    """Upright and in RGB, with white behind what is transparent. Of an animation, the start."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)  # reads only the header
        if max(image.width * image.height, _tile_pixels(image)) > max_pixels:
            raise Image.DecompressionBombError
        upright = ImageOps.exif_transpose(image)
        if upright.mode in _NO_RANGE:
            raise ValueError(upright.mode)
        if upright.mode.startswith("I;16"):  # which `convert` would clip, not scale
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        if upright.has_transparency_data:
            white = Image.new("RGBA", upright.size, "white")
            upright = Image.alpha_composite(white, upright.convert("RGBA"))
        return upright.convert("RGB")
    except Image.DecompressionBombError as error:
        message = f"image {number} has too many pixels; the limit is {max_pixels:,}"
        raise InvalidRequestError(message, "messages") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        message = (
            f"image {number} is damaged, or is not a PNG, JPEG, WebP, AVIF, GIF, BMP or TIFF file "
            "with up to 16 bits a channel"
        )
        raise InvalidRequestError(message, "messages") from error


def _tile_pixels(image: Image.Image) -> int:
    """Returns the size of the buffer in which a tiled TIFF is decoded, or 0."""
    tags = getattr(image, "tag_v2", {})
    return math.prod(int(tags.get(tag, 0)) for tag in _TIFF_TILE_TAGS)


def _process(processor: Any, image: Image.Image, max_tiles: int) -> tuple[Any, Any]:
    """The ids that stand for the image, and float32 [tiles, channels, height, width]."""
    edge = _longest_edge(processor.image_processor, image, max_tiles)
    sizing = {"size": {"longest_edge": edge}} if edge else {"do_resize": False}
    result = processor(
        images=[[image]],
        text=[processor.image_token],
        add_special_tokens=False,
        do_image_splitting=edge is not None,
        **sizing,
    )
    pixels = np.ascontiguousarray(result["pixel_values"][0], np.float32)
    return np.asarray(result["input_ids"][0]), pixels


def _longest_edge(image_processor: Any, image: Image.Image, max_tiles: int) -> int | None:
    """The largest size, up to the processor's own, whose grid fits; None if no grid does."""
    tile, most = (
        size["longest_edge"] for size in (image_processor.max_image_size, image_processor.size)
    )
    for edge in range(most, tile, -tile):
        sizing = {"size": {"longest_edge": edge}, "do_image_splitting": True}
        tiles, _, _ = image_processor.get_number_of_image_patches(image.height, image.width, sizing)
        if tiles <= max_tiles:
            return edge
    return None

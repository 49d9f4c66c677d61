"""Finds the image encoder that belongs to a checkpoint, if it has one that we can run."""

from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.errors import StartupError
from headrace.engine.models.architecture import Wrapper
from headrace.engine.models.config import ModelConfig, UnsupportedError
from headrace.engine.models.image_encoder import ImageEncoder
from headrace.engine.models.registry import model_types
from headrace.engine.options import EngineOptions


def plan_encoder(
    checkpoint: Checkpoint, text: ModelConfig, options: EngineOptions
) -> ImageEncoder | None:
    """An encoder that cannot be run leaves a warning, since the text is still worth serving."""
    if options.language_model_only:
        return None
    try:
        encoder = _find(checkpoint, text, options)
    except UnsupportedError as reason:
        if options.mmproj:
            raise StartupError(f"{options.mmproj} cannot be used, because {reason}") from reason
        checkpoint.warnings += (f"This model takes no images, because {reason}.",)
        return None
    if options.mmproj and not checkpoint.projector:
        raise StartupError("mmproj is for the GGUF file of a model that takes images")
    return encoder


def _find(checkpoint: Checkpoint, text: ModelConfig, options: EngineOptions) -> ImageEncoder | None:
    model_type = checkpoint.config["model_type"]
    if isinstance(found := model_types().get(model_type), Wrapper):
        if found.vision and checkpoint.config.get("vision_config"):
            return found.vision.build(checkpoint, text, options)
        return None
    # Of a decoder alone, as in a GGUF file. Gemma 4 Unified's is written as Gemma 4's.
    visions = {
        each.vision.gguf.name: (each.vision, each.vision.gguf)
        for each in model_types().values()
        if isinstance(each, Wrapper) and each.vision and each.vision.gguf
        if model_type in (each.text_type, each.gguf_text_type)
    }
    if not visions:
        return None
    try:
        projector = checkpoint.open_projector(
            [gguf for _, gguf in visions.values()], options.mmproj
        )
    except StartupError as error:
        raise UnsupportedError(str(error)) from error
    if projector is None:
        return None
    encoder = visions[projector.config["model_type"]][0].build(projector, text, options)
    checkpoint.projector = projector
    return encoder

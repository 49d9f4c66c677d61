"""A drafter with a checkpoint of its own, which was trained for one target and needs it to run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.locate import GgufSource, find_gguf
from headrace.engine.checkpoints.gguf.translation import (
    ExpectedTensor,
    GgufCatalog,
    GgufTranslation,
)
from headrace.engine.checkpoints.hub import Repository, read_json
from headrace.engine.models.base import Model
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.config import Config
from headrace.engine.models.decoder import Decoder
from headrace.engine.models.drafters.base import DeviceDrafter
from headrace.engine.models.loader import check_memory
from headrace.engine.models.parameters import dotted
from headrace.engine.models.weights import Weights
from headrace.engine.options import EngineOptions


class Companion(DeviceDrafter):
    """Is built from its configuration alone, and then loaded. Ranks share it as they do the target.

    Building it raises `ValueError` if it does not fit the target.
    """

    class_names: ClassVar[Sequence[str]]  # what its config.json may have among `architectures`
    gguf: ClassVar[GgufTranslation]
    blocks: Sequence[tuple[str, Block]]  # inner ones too, under what their weights start with

    def __init__(self, stored: Config, target: Decoder) -> None:
        self.target = target

    def tensors(self) -> list[ExpectedTensor]:
        return [
            tensor
            for at, block in self.blocks
            for name, parameter in block.parameters.items()
            for tensor in parameter.tensors(dotted(at, name))
        ]

    def load(self, checkpoint: Checkpoint) -> None:
        self.folder, self.warnings = checkpoint.folder, checkpoint.warnings
        weights = Weights(checkpoint, self.target.backend, body="")
        for name, block in self.blocks:
            block.load(weights.of(name, block.parameters))

    @property
    def multiplies(self) -> int:
        """For one token, without the head."""
        return sum(block.multiplies for _, block in self.blocks)


def load_companion(
    options: EngineOptions, target: Model, kinds: Sequence[type[Companion]]
) -> Companion | None:
    """Returns None if `options.model` is of none of these kinds."""
    source = find_gguf(options.model, None, options.download_dir)
    if (kind := _kind_of(options, source, kinds)) is None:
        return None
    if not isinstance(target, Decoder) or target.info.passes > 1:
        raise ValueError(f"{kind.name} needs a plain decoder on the tuned path")
    options = replace(options, tokenizer=str(target.info.folder))  # it may have none of its own
    if source:
        from headrace.engine.checkpoints.gguf_checkpoint import GgufCheckpoint  # and gguf itself

        translations = {kind.gguf.name: (kind.gguf.name, kind.gguf)}
        catalog = GgufCatalog(translations, lambda config: kind(config, target).tensors())
        checkpoint: Checkpoint = GgufCheckpoint(source, options, catalog, None)
    else:
        checkpoint = Checkpoint(options)
    companion = kind(checkpoint.config, target)
    check_memory(checkpoint, options, target.backend)
    companion.load(checkpoint)
    return companion


def _kind_of(
    options: EngineOptions, source: GgufSource | None, kinds: Sequence[type[Companion]]
) -> type[Companion] | None:
    """Goes by `architectures`, since the `model_type` may be that of an ordinary model."""
    if source:
        from headrace.engine.checkpoints.gguf.readable import read_if_readable

        stated = read_if_readable(source).metadata.get("general.architecture")
        return next((kind for kind in kinds if kind.gguf.name == stated), None)
    folder = Repository(options.model, cache=options.download_dir).locate_file("config.json")
    names = read_json(folder / "config.json").get("architectures") or ()
    return next((kind for kind in kinds if set(names) & set(kind.class_names)), None)


def require_equal(what: str, own: object, targets: object) -> None:
    if own != targets:
        raise ValueError(f"it was made for a model whose {what} is {own}, not {targets}")

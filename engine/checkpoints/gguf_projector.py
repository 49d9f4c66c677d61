"""An `mmproj` file, a GGUF model's image encoder, as a `Checkpoint` with transformers' names."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from headrace.engine.backends.quantized import Weight
from headrace.engine.checkpoints.checkpoint import Checkpoint, Stored
from headrace.engine.checkpoints.gguf import blocks
from headrace.engine.checkpoints.gguf.container import Header, read_model
from headrace.engine.checkpoints.gguf.locate import GgufSource
from headrace.engine.checkpoints.gguf.metadata import Metadata
from headrace.engine.checkpoints.gguf.pieces import Piece
from headrace.engine.checkpoints.gguf.remote import read_remote_model
from headrace.engine.checkpoints.gguf.translation import ProjectorTranslation
from headrace.engine.checkpoints.gguf.vocabulary import Vocabulary

_LAYER = re.compile(r"(?<=^v\.blk\.)\d+")


class GgufProjector(Checkpoint):
    """Its `model_type` is the file's type of projector. An audio encoder in it is never read."""

    def __init__(
        self,
        source: GgufSource,
        translations: Sequence[ProjectorTranslation],
        model: Header,
        width: int,  # of the model's embeddings
    ) -> None:
        self._source, first, repository = source, source.first, source.repository
        header = read_remote_model(repository, first) if repository else read_model(Path(first))
        self._header, self.folder, self._absent = header, header.path, repository is not None
        self._metadata = meta = Metadata(header, "clip.vision")
        kind = meta.get("projector_type", header.metadata.get("clip.projector_type"))
        translation = next((each for each in translations if each.name == kind), None)
        if translation is None:
            raise header.error(f"is for another family of models: its projector is {kind!r:.40}")
        if (stated := meta.size("projection_dim")) != width:
            raise header.error(f"is for a model that is {stated} wide, and this one is {width}")
        tokens = {token: token_id for token_id, token in enumerate(Vocabulary(model).tokens)}
        self.config = translation.read_config(meta, tokens.get) | {"model_type": kind}
        self._restored = translation.restored
        self._pieces = {
            name: Piece.of(tensor)
            for tensor in header.tensors.values()
            if (name := _our_name(tensor.name, translation)) and name not in self._restored
        }
        for piece in self._pieces.values():
            if not blocks.is_readable(piece.tensor.type):
                raise header.error(f"has {piece.tensor.type.name} weights, which cannot be read")

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        if repository := self._source.repository:
            repository.download(self._source.first)
        return {
            name: Stored(self.folder, piece.shape, piece.tensor.type.name)
            for name, piece in self._pieces.items()
        }

    def weight_files(self) -> list[str]:
        return [self.folder.name]

    def __contains__(self, name: str) -> bool:
        return name in self._pieces or name in self._restored

    def __iter__(self) -> Iterator[str]:
        return iter([*self._pieces, *self._restored])

    def __getitem__(self, name: str) -> Tensor:
        if name in self.tensors:
            return self._pieces[name].values()
        if name in self._restored:
            return self._restored[name](self._read)
        raise self._header.error(f"has no tensor for {name}")

    def weight(self, name: str, *shape: int) -> Tensor:
        if (values := self[name]).shape != shape:
            raise self._header.error(
                f"has {name} in the shape {list(values.shape)}, "
                f"but its metadata implies {list(shape)}"
            )
        return values

    def matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        if name in self.tensors and self.tensors[name].shape == (outputs, inputs):
            return self._pieces[name].matrix()
        return self.weight(name, outputs, inputs)

    def loaded_bytes(self, itemsize: int, is_widened: Callable[[str], object]) -> dict[str, int]:
        return {name: piece.loaded_bytes(itemsize) for name, piece in self._pieces.items()}

    def image_preprocessing(self) -> dict[str, Any]:
        keys = {"image_mean": "image_mean", "image_std": "image_std"}
        keys |= {"min_pixels": "image_min_pixels", "max_pixels": "image_max_pixels"}
        stated = {ours: self._metadata.get(theirs, None) for ours, theirs in keys.items()}
        return {key: value for key, value in stated.items() if value is not None}

    def _read(self, name: str) -> Tensor:
        self._metadata.shape(name)  # which raises if there is none
        return Piece.of(self._header.tensors[name]).values()


def _our_name(theirs: str, translation: ProjectorTranslation) -> str | None:
    layers, general = _LAYER.findall(theirs), _LAYER.sub("{}", theirs)
    module, dot, ending = general.rpartition(".")
    if general in translation.names:
        return translation.names[general]
    if module in translation.names:
        return translation.names[module].format(*layers) + dot + ending
    return None

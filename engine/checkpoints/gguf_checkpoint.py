"""A GGUF model as a `Checkpoint`: under transformers' names, with its rows in their order."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from gguf import LlamaFileType, PoolingType
from torch import Tensor

from headrace.engine.backends.quantized import Weight
from headrace.engine.checkpoints.checkpoint import Checkpoint, Stored
from headrace.engine.checkpoints.gguf import bert, blocks
from headrace.engine.checkpoints.gguf.config import (
    find_architecture,
    read_config,
    sampling_defaults,
)
from headrace.engine.checkpoints.gguf.encoder_vocabulary import read_vocabulary
from headrace.engine.checkpoints.gguf.locate import GgufSource, find_projector
from headrace.engine.checkpoints.gguf.metadata import IGNORED_SETTINGS, Metadata
from headrace.engine.checkpoints.gguf.naming import splits_of
from headrace.engine.checkpoints.gguf.pieces import Piece
from headrace.engine.checkpoints.gguf.readable import read_if_readable
from headrace.engine.checkpoints.gguf.tensors import TensorMap, find_head
from headrace.engine.checkpoints.gguf.translation import (
    ExpectedTensor,
    GgufCatalog,
    ProjectorTranslation,
    TensorNames,
)
from headrace.engine.checkpoints.gguf.vocabulary import Vocabulary
from headrace.engine.checkpoints.gguf_projector import GgufProjector
from headrace.engine.checkpoints.mapped import MAPPED, MappedTable
from headrace.engine.checkpoints.overrides import settle_config
from headrace.engine.options import EngineOptions

_TOKEN_TABLES = ("token_embd.weight", "output.weight", "per_layer_token_embd.weight")
_POOLING_MODES = {
    PoolingType.NONE: None,
    PoolingType.MEAN: "mean",
    PoolingType.CLS: "cls",
    PoolingType.LAST: "lasttoken",
}


class GgufCheckpoint(Checkpoint):
    """`folder` is the first split, which holds what a folder's small files would."""

    def __init__(
        self,
        source: GgufSource,
        options: EngineOptions,
        catalog: GgufCatalog,
        vocab_size: int | None,
    ) -> None:
        self._source, repository = source, source.repository
        header = read_if_readable(source)
        self._header, self.folder, self._absent = header, header.path, repository is not None
        catalog = catalog._replace(
            translations={**catalog.translations, "bert": ("bert", bert.TRANSLATION)}
        )
        metadata = Metadata(header, find_architecture(header, catalog))
        model_type, translation = catalog.translations[metadata.architecture]
        self._translation = translation
        if not options.tokenizer:
            read_vocabulary(header).check()
        overrides = options.hf_overrides or {}
        metadata.ignore(*overrides.get(IGNORED_SETTINGS, ()))
        self.pooling_mode = _pooling_mode(metadata)
        self._is_bert = is_bert = model_type == "bert"  # then transformers' modules take floats
        stated = (
            bert.read_config(metadata)
            if is_bert
            else read_config(model_type, translation, metadata)
        )
        self.config = config = settle_config(stated, overrides)
        if (tokens := len(Vocabulary(header).tokens)) > config["vocab_size"]:
            raise header.error(f"has {tokens} tokens, but embeddings for {config['vocab_size']}")
        if is_bert:
            self._pieces = bert.find_pieces(header, config)
        else:
            skipped = range(config["num_hidden_layers"], metadata.size("block_count"))
            expected = catalog.expected_tensors(config)
            self._pieces = TensorMap(header, translation, config, expected).build(skipped)
        mapped = [name for name in self._pieces if MAPPED.search(name)]
        self._mapped = {name: self._pieces.pop(name).tensor for name in mapped}
        if vocab_size := vocab_size or config.get("unpadded_vocab_size"):
            self._resize_vocabulary(vocab_size)
        self._stored = _describe(self._pieces)
        if not is_bert:
            self.precision, self.warnings = self._precision(), self._widening()
        self._sampling_defaults = sampling_defaults(header)

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        self._download()
        return self._stored

    def weight_files(self) -> list[str]:
        return splits_of(self.folder.name)

    def __getitem__(self, name: str) -> Tensor:
        return self._piece(name).values()

    def matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        if name in self and self._stored[name].shape == (outputs, inputs):
            return self._piece(name).matrix()
        return self.weight(name, outputs, inputs)  # which raises

    def mapped_table(self, name: str, rows: int, width: int) -> MappedTable:
        self._download()
        own = self._mapped[f"{name}.weight"]
        widen = partial(blocks.widen, kind=own.type)
        return MappedTable([(own.path, own.offset, rows)], own.row_bytes, widen)

    def loaded_bytes(self, itemsize: int, is_widened: Callable[[str], object]) -> dict[str, int]:
        return {
            name: piece.size * itemsize
            if self._is_bert or is_widened(name)
            else piece.loaded_bytes(itemsize)
            for name, piece in self._pieces.items()
        }

    def eos_token_ids(self) -> frozenset[int]:
        return super().eos_token_ids() or frozenset(Vocabulary(self._header).end_token_ids())

    def sampling_defaults(self) -> dict[str, Any]:
        return self._sampling_defaults

    def open_projector(
        self, translations: Sequence[ProjectorTranslation], named: str | None
    ) -> Checkpoint:
        source = find_projector(self._source, named)
        return GgufProjector(source, translations, self._header, self.config["hidden_size"])

    def open_head(
        self, expected: Mapping[str, ExpectedTensor], gguf_names: TensorNames, file: Path | None
    ) -> Checkpoint | None:
        """It is the block after the model's last."""
        header = read_if_readable(GgufSource(str(file))) if file else self._header
        if not (pieces := find_head(header, self._translation, self.config, expected, gguf_names)):
            return None
        head = copy.copy(self)
        head._pieces = pieces
        head._stored = head.tensors = _describe(pieces)
        return head

    def _download(self) -> None:
        if self._absent and (repository := self._source.repository):
            repository.download(self._source.first)
            if not all(piece.tensor.path.exists() for piece in self._pieces.values()):
                raise self._header.error("changed on the hub during its download: start again")
            self._absent = False

    def _piece(self, name: str) -> Piece:
        self._download()
        return self._pieces[name]

    def _resize_vocabulary(self, size: int) -> None:
        self.config["vocab_size"] = size
        for name, piece in self._pieces.items():
            if piece.tensor.name in _TOKEN_TABLES:
                shape = (size, *piece.shape[1:])
                self._pieces[name] = replace(piece, shape=shape, span=piece.span[:size])

    def _precision(self) -> str | None:
        """As the file calls itself, such as Q4_K_M, if any of it stays packed."""
        packed = Counter(p.tensor.type.name for p in self._pieces.values() if p.stays_packed)
        if not packed:
            return None
        names = {kind.value: kind.name.removeprefix("MOSTLY_") for kind in LlamaFileType}
        return names.get(self._header.metadata.get("general.file_type", -1), max(packed))

    def _widening(self) -> tuple[str, ...]:
        def is_widened(piece: Piece) -> bool:
            return not piece.stays_packed and piece.tensor.type not in blocks.FLOATS

        if not (widened := [piece for piece in self._pieces.values() if is_widened(piece)]):
            return ()
        kinds = ", ".join(sorted({piece.tensor.type.name for piece in widened}))
        count = sum(piece.size for piece in widened)
        share = count / sum(piece.size for piece in self._pieces.values())
        return (
            f"The GGUF file's {kinds} weights, {share:.0%} of all, are widened to floats, which "
            "take more memory and time. The Q2_K to Q8_0 and IQ2 to IQ4 types stay packed.",
        )


def head_file(source: GgufSource) -> Path | None:
    """Returns the file, downloaded if need be, if it holds an MTP head without its model."""
    header = read_if_readable(source)
    layers = [name for name in header.tensors if name.startswith("blk.")]
    if not any(".nextn." in name for name in layers) or any(".0." in name for name in layers):
        return None
    if source.repository:
        source.repository.download(source.first)
    return header.path


def _describe(pieces: Mapping[str, Piece]) -> dict[str, Stored]:
    return {name: Stored(p.tensor.path, p.shape, p.tensor.type.name) for name, p in pieces.items()}


def _pooling_mode(metadata: Metadata) -> str | None:
    if (stated := metadata.size("pooling_type", 0, least=0)) not in _POOLING_MODES:
        raise metadata.unusable("pooling_type")
    return _POOLING_MODES[PoolingType(stated)]

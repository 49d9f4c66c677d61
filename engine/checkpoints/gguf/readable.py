"""Refuses a GGUF model with a type that cannot be read, and names a file to take instead."""

from contextlib import suppress
from pathlib import Path

from headrace.engine.checkpoints.gguf import blocks
from headrace.engine.checkpoints.gguf.container import Header, read_model
from headrace.engine.checkpoints.gguf.locate import GgufRepository, GgufSource
from headrace.engine.checkpoints.gguf.naming import by_preference
from headrace.engine.checkpoints.gguf.remote import read_remote_model
from headrace.engine.checkpoints.gguf.tensor_types import UnreadableTypeError
from headrace.engine.errors import StartupError

_MOST_TRIED = 4  # other models, whose headers are megabytes each


def read_if_readable(source: GgufSource) -> Header:
    try:
        return _read(source)
    except UnreadableTypeError as error:
        origin = source.repository or source.cached_from
        if origin and (other := _alternative(origin, Path(source.first).name)):
            raise StartupError(f"{error}: use {origin.name}/{other}") from error
        raise


def _read(source: GgufSource) -> Header:
    first, repository = source.first, source.repository
    header = read_remote_model(repository, first) if repository else read_model(Path(first))
    for tensor in header.tensors.values():
        if not blocks.is_readable(tensor.type):
            raise UnreadableTypeError(header.label, tensor.name, tensor.type.name)
    return header


def _alternative(repository: GgufRepository, refused: str) -> str | None:
    """A name does not tell which types a file mixes in, so its header is read."""
    with suppress(StartupError):  # the hub may be out of reach
        others = [model for model in repository.models() if Path(model).name != refused]
        for model in by_preference(others)[:_MOST_TRIED]:
            with suppress(StartupError):
                _read(repository.source(model))
                return model if model.isprintable() else None
    return None

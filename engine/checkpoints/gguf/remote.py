"""Reads a GGUF model's header from the hub, so that every refusal can spare its download."""

import tempfile
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from headrace.engine.checkpoints.gguf.container import (
    Bytes,
    CutShortError,
    Header,
    TensorInfo,
    join_splits,
    read_header,
)
from headrace.engine.checkpoints.gguf.locate import GgufRepository, RemoteFile
from headrace.engine.checkpoints.gguf.naming import splits_of

_FIRST_TRY = 1 << 16  # bytes
_LARGEST_HEADER = 1 << 27  # several times Gemma's


def read_remote_model(repository: GgufRepository, first: str) -> Header:
    """As `read_model`, with the paths that the files will have once they are downloaded."""
    files = {file.path: file for file in map(repository.describe, splits_of(first))}

    def read(tensor: TensorInfo) -> Bytes:
        data = b"".join(repository.stream(files[tensor.path], tensor.offset, tensor.end))
        return np.frombuffer(data, np.uint8).reshape(tensor.rows, -1)

    headers = [_read_start(repository, file) for file in files.values()]
    return replace(join_splits(headers), read=read)


def _read_start(repository: GgufRepository, file: RemoteFile) -> Header:
    """A header does not state its length, so it is tried at each doubling."""
    with (
        tempfile.NamedTemporaryFile(buffering=0) as start,
        closing(repository.stream(file, 0, _LARGEST_HEADER)) as pieces,
    ):

        def parse() -> Header:
            header = read_header(Path(start.name), f"{repository.name}/{file.name}")
            tensors = {name: replace(t, path=file.path) for name, t in header.tensors.items()}
            return replace(header, path=file.path, size=file.size, tensors=tensors)

        enough = _FIRST_TRY
        for piece in pieces:
            start.write(piece)
            if start.tell() >= enough:
                enough = 2 * start.tell()
                with suppress(CutShortError):
                    return parse()
        return parse()

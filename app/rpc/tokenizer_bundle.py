"""The files that a router needs to render and tokenize for this model, as one flat zip."""

import hashlib
import io
import json
import tempfile
import zipfile
from collections.abc import Collection
from pathlib import Path

from smg_grpc_proto.generated import common_pb2

from headrace.engine.checkpoints.tokenizer import Tokenizer, is_tekken

_PIECE_BYTES = 64 * 1024
# By name, because a model's folder may hold things that callers must not get.
_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


def bundle_tokenizer(
    tokenizer: Tokenizer, eos_token_ids: Collection[int]
) -> list[common_pb2.GetTokenizerChunk]:
    """A model in GGUF or with tekken.json has no such files, so they are written for this."""
    if tokenizer.folder.is_dir() and not is_tekken(tokenizer.folder):
        return _bundle(tokenizer.folder)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.pretrained.save_pretrained(folder)
        ends = {"eos_token_id": sorted(eos_token_ids)}
        Path(folder, "generation_config.json").write_text(json.dumps(ends), "utf-8")
        return _bundle(Path(folder))


def _bundle(folder: Path) -> list[common_pb2.GetTokenizerChunk]:
    """The zip holds no dates, so every worker with these files reports the same hash."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in _FILES:
            if (path := folder / name).is_file():
                entry = zipfile.ZipInfo(name)
                entry.external_attr = 0o644 << 16
                archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    data = buffer.getvalue()
    pieces = [
        common_pb2.GetTokenizerChunk(data=data[start : start + _PIECE_BYTES])
        for start in range(0, len(data), _PIECE_BYTES)
    ]
    pieces[-1].sha256 = hashlib.sha256(data).hexdigest()
    return pieces

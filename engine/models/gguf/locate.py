"""Finds the GGUF model that a name means: on disk, in the hub's cache, or by downloading it."""

import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import HfApi, get_session, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from headrace.engine.errors import StartupError
from headrace.engine.models.gguf.naming import (
    DEFAULT_TAG,
    is_gguf,
    models_among,
    splits_of,
    with_tag,
)
from headrace.engine.models.hub import INDEX, WEIGHTS, Repository, announce

if TYPE_CHECKING:
    from headrace.engine.models.gguf.container import Header

Vet = Callable[["Header"], object]

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+)|/(.+\.gguf))?", re.IGNORECASE)
_LARGEST_HEADER = 1 << 27  # bytes; ten times Gemma's
_LISTING_TIMEOUT = 10.0


@dataclass(frozen=True)
class GgufSource:
    name: str  # of the first split: a path, or a file of `repository`
    repository: "_GgufRepository | None" = None

    def fetch(self, vet: Vet) -> Path:
        """The first split, beside the rest. `vet` sees its header before any is downloaded."""
        return self.repository.fetch(self.name, vet) if self.repository else Path(self.name)


def find_gguf(name: str, revision: str | None, cache: Path | None) -> GgufSource | None:
    """None if the name means a checkpoint in transformers' format, or nothing at all."""
    folder, _, tag = name.rpartition(":")
    if os.path.isfile(name):  # noqa: PTH113, because Path raises for a name that is too long
        return GgufSource(splits_of(name)[0])
    if os.path.isdir(name):  # noqa: PTH112
        return _in_folder(Path(name), None)
    if tag and os.path.isdir(folder):  # noqa: PTH112
        return _in_folder(Path(folder), tag)
    match = _ON_THE_HUB.fullmatch(name)
    if is_gguf(name) and (not match or Path(name).parent.is_dir()):
        raise StartupError(f"{name} is missing")
    if not match:
        return None
    repository = _GgufRepository(match[1], revision, cache)
    file = splits_of(match[3])[0] if match[3] else repository.choose(match[2])
    return GgufSource(file, repository) if file else None


def _in_folder(folder: Path, tag: str | None) -> GgufSource | None:
    """Nobody's choice is made for them among files that they put there."""
    if not tag and _has_safetensors(folder):
        return None
    models = models_among(path.name for path in folder.glob("*"))
    if tag:
        models = [_choose(str(folder), models, tag)]
    if len(models) > 1:
        raise StartupError(f"{folder} has several GGUF models, so name one: {_listed(models)}")
    return GgufSource(str(folder / models[0])) if models else None


def _choose(place: str, models: list[str], tag: str | None) -> str:
    if found := with_tag(models, tag or DEFAULT_TAG) or (None if tag else models):
        return found[0]
    others = f": it has {_listed(models)}" if models else ", nor any other"
    raise StartupError(f"{place} has no GGUF file of the kind {tag}{others}")


def _listed(models: list[str]) -> str:
    return "".join(filter(str.isprintable, ", ".join(models[:40])))


def _has_safetensors(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / INDEX).exists()


class _GgufRepository(Repository):
    def choose(self, tag: str | None) -> str | None:
        """Without a tag, safetensors come first, and a hub that lists nothing may have those."""
        snapshot = self._snapshot()
        if snapshot and not tag and _has_safetensors(snapshot):
            return None
        files = [str(p.relative_to(snapshot)) for p in snapshot.rglob("*")] if snapshot else []
        cached = [model for model in models_among(files) if {*splits_of(model)} <= {*files}]
        if tag and (found := with_tag(cached, tag)):
            return found[0]
        try:
            listed = self._list()
        except StartupError as error:
            if not tag:
                return _choose(self.name, cached, None) if cached else None
            hint = f"where a mirror lists no files, name one as {self.name}/FILE.gguf"
            raise StartupError(f"{error}; {hint}") from error
        models = models_among(listed)
        if not tag and (not models or {WEIGHTS, INDEX} & {*listed}):
            return None
        return _choose(self.name, models, tag)

    def fetch(self, first: str, vet: Vet) -> Path:
        names = splits_of(first)
        with self._explaining(first):
            if (snapshot := self._snapshot()) and all((snapshot / n).exists() for n in names):
                return snapshot / first
            vet(self._read_start(first))
            revision = self.revision
            for number, name in enumerate(names, 1):
                announce(f"Downloading {name} ({number} of {len(names)})")
                with self._explaining(name):
                    path = hf_hub_download(self.name, name, revision=revision, cache_dir=self.cache)
                folder = Path(path).parents[name.count("/")]
                revision = folder.name  # the commit, so that all splits are of one
        return folder / first

    def _snapshot(self) -> Path | None:
        with suppress(OSError, HFValidationError):
            return Path(
                snapshot_download(
                    self.name,
                    revision=self.revision,
                    cache_dir=self.cache,
                    local_files_only=True,
                    allow_patterns=[],  # or it objects to a snapshot with only some of the files
                )
            )
        return None

    def _list(self) -> list[str]:
        with self._explaining():
            info = HfApi().model_info(self.name, revision=self.revision, timeout=_LISTING_TIMEOUT)
        return [file.rfilename for file in info.siblings or ()]

    def _read_start(self, name: str) -> "Header":
        """A header does not state its length, so it is tried at each doubling."""
        from headrace.engine.models.gguf.container import CutShortError, read_header

        url, label = hf_hub_url(self.name, name, revision=self.revision), f"{self.name}/{name}"
        headers, enough = build_hf_headers() | {"Range": f"bytes=0-{_LARGEST_HEADER}"}, 1 << 20
        with (
            tempfile.NamedTemporaryFile(buffering=0) as start,
            get_session().stream("GET", url, headers=headers, timeout=60) as response,
        ):
            hf_raise_for_status(response)
            for piece in response.iter_bytes():
                start.write(piece)
                if start.tell() > _LARGEST_HEADER:
                    break
                if start.tell() >= enough:
                    enough *= 2
                    with suppress(CutShortError):
                        return read_header(Path(start.name), label)
            return read_header(Path(start.name), label)

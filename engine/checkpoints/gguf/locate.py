"""Finds the GGUF model that a name means: on disk, in the hub's cache, or by downloading it."""

import os
import re
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled, RemoteEntryNotFoundError
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
)

from headrace.engine.checkpoints.gguf.naming import (
    is_gguf,
    models_among,
    nearest_to_default,
    projectors_beside,
    projectors_for,
    splits_of,
    with_tag,
)
from headrace.engine.checkpoints.hub import INDEX, WEIGHTS, Repository, announce
from headrace.engine.errors import StartupError

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+)|/(.+\.gguf))?", re.IGNORECASE)
_PROJECTOR_ADVICE = ": name one with --mmproj, or pass --language-model-only"
_LISTING_TIMEOUT = 10.0
_LISTING_RETRIES = 5  # as for a download


class GgufSource(NamedTuple):
    first: str  # split: a path, or a file of `repository` that is yet to be downloaded
    repository: "GgufRepository | None" = None
    cached_from: "GgufRepository | None" = None  # if `first` is a path in the hub's cache


class RemoteFile(NamedTuple):
    name: str
    commit: str
    size: int
    path: Path  # where a download puts it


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
    repository = GgufRepository(match[1], revision, cache)
    file = splits_of(match[3])[0] if match[3] else repository.choose(match[2])
    return repository.source(file) if file else None


def find_projector(model: GgufSource, named: str | None) -> GgufSource:
    """The model's `mmproj` file. `named` is a path, or a file of the model's repository."""
    if named and os.path.isfile(named):  # noqa: PTH113
        return GgufSource(named)
    if repository := model.repository or model.cached_from:
        return repository.projector(model.first, named)
    if named:
        raise StartupError(f"{named} is missing")
    path = Path(model.first)
    if not (found := projectors_beside(path.name, [each.name for each in path.parent.glob("*")])):
        raise StartupError(f"no mmproj file of its own lies beside it{_PROJECTOR_ADVICE}")
    return GgufSource(str(path.with_name(found[0])))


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
    if found := with_tag(models, tag) if tag else nearest_to_default(models):
        return found[0]
    others = f": it has {_listed(models)}" if models else ", nor any other"
    raise StartupError(f"{place} has no GGUF file of the kind {tag}{others}")


def _listed(models: list[str]) -> str:
    return "".join(filter(str.isprintable, ", ".join(models[:40])))


def _has_safetensors(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / INDEX).exists()


class GgufRepository(Repository):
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
            listed = self._list(retries=0 if cached and not tag else _LISTING_RETRIES)
        except StartupError as error:
            if not tag:
                return _choose(self.name, cached, None) if cached else None
            hint = f"where a mirror lists no files, name one as {self.name}/FILE.gguf"
            raise StartupError(f"{error}; {hint}") from error
        models = models_among(listed)
        if not tag and (not models or {WEIGHTS, INDEX} & {*listed}):
            return None
        return _choose(self.name, models, tag)

    def models(self) -> list[str]:
        return models_among(self._list(retries=0))

    def source(self, first: str) -> GgufSource:
        snapshot = self._snapshot()
        if snapshot and all((snapshot / name).exists() for name in splits_of(first)):
            return GgufSource(str(snapshot / first), cached_from=self)
        return GgufSource(first, self)

    def projector(self, model: str, named: str | None) -> GgufSource:
        """The hub is asked only if none is cached, and then at the commit of a cached model."""
        snapshot, own, retries = self._snapshot(), self, _LISTING_RETRIES
        if snapshot and Path(model).is_relative_to(snapshot):
            own, retries = GgufRepository(self.name, snapshot.name, self.cache), 0
        files = [str(p.relative_to(snapshot)) for p in snapshot.rglob("*")] if snapshot else []
        found = [named] if named else projectors_for(model, files, any_name=False)
        try:
            found = found or projectors_for(model, own._list(retries), any_name=True)
        except StartupError as error:
            raise StartupError(f"the hub lists no mmproj file{_PROJECTOR_ADVICE}") from error
        if not found:
            raise StartupError(f"{self.name} has no mmproj file{_PROJECTOR_ADVICE}")
        return own.source(found[0])

    def describe(self, name: str) -> RemoteFile:
        with self._explaining(name):
            plan = hf_hub_download(
                self.name, name, revision=self.revision, cache_dir=self.cache, dry_run=True
            )
        if plan.file_size is None:
            raise StartupError(f"the hub does not say how large {name} of {self.name} is")
        return RemoteFile(name, plan.commit_hash, plan.file_size, Path(plan.local_path))

    def stream(self, file: RemoteFile, start: int, stop: int) -> Generator[bytes, None, None]:
        """These bytes of it, from a mirror that ignores a Range too."""
        url = hf_hub_url(self.name, file.name, revision=file.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{min(stop, file.size) - 1}"}
        with (
            self._explaining(file.name),
            http_stream_backoff("GET", url, headers=headers, timeout=60) as response,
        ):
            hf_raise_for_status(response)
            at = start if response.status_code == 206 else 0
            for piece in response.iter_bytes():
                yield piece[max(start - at, 0) : stop - at]
                if (at := at + len(piece)) >= stop:
                    break

    def download(self, first: str) -> None:
        for number, name in enumerate(names := splits_of(first), 1):
            announce(f"Downloading {name} ({number} of {len(names)})")
            with self._explaining(name):
                hf_hub_download(self.name, name, revision=self.revision, cache_dir=self.cache)

    def _explain(self, error: Exception, first: str) -> str:
        if isinstance(error, RemoteEntryNotFoundError):
            return f"{self.name} has no {first}"
        if isinstance(error, OfflineModeIsEnabled):
            return f"{self.name} is not cached, and the hub cannot be reached: it is set offline"
        return super()._explain(error, first)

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

    def _list(self, retries: int) -> list[str]:
        """The hub client's own `model_info` gives up at the first 429 or 503."""
        at = f"/revision/{quote(self.revision, safe='')}" if self.revision else ""
        with self._explaining():
            response = http_backoff(
                "GET",
                f"{constants.ENDPOINT}/api/models/{self.name}{at}",
                headers=build_hf_headers(),
                timeout=_LISTING_TIMEOUT,
                max_retries=retries,
                retry_on_exceptions=(),
            )
            hf_raise_for_status(response)
        return [file["rfilename"] for file in response.json().get("siblings") or ()]

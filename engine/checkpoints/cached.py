"""The models whose weights are in the hub client's cache."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CachedRevisionInfo, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from headrace.engine.checkpoints.adapters.files import CONFIG, WEIGHTS
from headrace.engine.checkpoints.gguf.naming import models_among, splits_of
from headrace.engine.checkpoints.hub import weight_files
from headrace.engine.errors import StartupError


class CachedModel(NamedTuple):
    name: str  # as `headrace serve` takes it
    revision: str | None  # None: the main branch
    file_bytes: int


def cached_models(cache: Path | None) -> list[CachedModel]:
    try:
        repositories = scan_cache_dir(cache).repos
    except (CacheNotFound, ValueError):  # nothing there, or a file
        return []
    except OSError as error:
        raise StartupError(f"{error.filename} cannot be read: {error.strerror}") from error
    found = [
        model
        for repository in repositories
        if repository.repo_type == "model"
        for revision in repository.revisions
        for model in _models_of(repository.repo_id, revision)
    ]
    return sorted(found, key=lambda model: (model.name.lower(), model.revision or ""))


def _models_of(repository: str, revision: CachedRevisionInfo) -> Iterator[CachedModel]:
    folder, refs = revision.snapshot_path, revision.refs
    at = None if "main" in refs else min(refs, default=revision.commit_hash)
    sizes = {str(file.file_path.relative_to(folder)): file.size_on_disk for file in revision.files}
    files = {f"{repository}/{first}": splits_of(first) for first in models_among(sizes)}
    with suppress(StartupError, LookupError, TypeError, AttributeError):  # another program's index
        files[repository] = weight_files(folder)
    if CONFIG in sizes and "config.json" not in sizes:
        files[repository] = [WEIGHTS]
    elif "config.json" not in sizes:
        files.pop(repository, None)
    for name, own in files.items():
        if own and sizes.keys() >= {*own}:
            yield CachedModel(name, at, sum(sizes[file] for file in own))

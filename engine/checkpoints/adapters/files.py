"""Finds an adapter's files: in a folder, on the hub, or within the one folder that is allowed."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from headrace.engine.checkpoints.adapters.config import AdapterConfig
from headrace.engine.checkpoints.hub import Repository
from headrace.engine.errors import AdapterError, StartupError

CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"

_LARGEST_CONFIG = 1 << 20  # bytes


class AdapterFiles(NamedTuple):
    config: AdapterConfig
    weights: Path


def locate(repository: Repository) -> AdapterFiles:
    """The config is read first, so that a refusal spares the download of the weights."""
    folder = repository.locate_file(CONFIG)
    config = _read_config(folder / CONFIG)
    repository.fetch_missing(folder, WEIGHTS)
    return AdapterFiles(config, _weights(folder / WEIGHTS))


def locate_within(root: Path, path: str) -> AdapterFiles:
    """`path` may be relative to `root`. Links are followed, and each file must end up inside."""
    try:
        root = root.resolve()
        config, weights = ((root / path / name).resolve() for name in (CONFIG, WEIGHTS))
    except (OSError, RuntimeError, ValueError):  # a loop of links, or a name that no file can have
        raise AdapterError("that is not the path of a folder") from None
    if not (config.is_relative_to(root) and weights.is_relative_to(root)):
        raise AdapterError("its files lie outside the folder that adapters may come from")
    return AdapterFiles(_read_config(config), _weights(weights))


def holds_adapter(repository: Repository) -> bool:
    """A model that is already cached is taken as it is, so that it starts without the hub."""
    if repository.is_local:
        folder = Path(repository.name)
        has_weights = any((folder / name).exists() for name in (WEIGHTS, PICKLE))
        return (folder / CONFIG).exists() and (has_weights or not (folder / "config.json").exists())
    if repository.name.lower().endswith(".gguf") or Path(repository.name).is_file():
        return False
    with suppress(StartupError):  # whatever is wrong with the name, loading the model will say it
        known = repository.known_to_have(CONFIG)
        if known or (known is None and not repository.known_to_have("config.json")):
            folder = repository.locate_file(CONFIG)
            is_alone = not repository.fetch_missing(folder, "config.json")
            return is_alone or repository.fetch_missing(folder, WEIGHTS)
    return False


def _read_config(path: Path) -> AdapterConfig:
    try:
        if not path.is_file():
            raise AdapterError(f"there is no {CONFIG}")
        if path.stat().st_size > _LARGEST_CONFIG:
            raise AdapterError(f"{CONFIG} is larger than {_LARGEST_CONFIG >> 20} MiB")
        return AdapterConfig(path.read_bytes())
    except OSError as error:
        raise AdapterError(f"{CONFIG} cannot be read: {error.strerror}") from None


def _weights(path: Path) -> Path:
    if not path.is_file():
        raise AdapterError(f"there is no {WEIGHTS}, and only weights in safetensors are loaded")
    return path

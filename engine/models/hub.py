"""Finds a model's folder: on disk, in the hub's cache, or by downloading it."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)

from headrace.engine.errors import StartupError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_SETTINGS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
)
_OLD_VOCABULARIES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model")
_MODULE_FILES = ("config.json", WEIGHTS)
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def locate(model: str, vet: Callable[[Path], object]) -> Path:
    """`vet` sees the folder once it has a config.json, and raises to spare a useless download."""
    if model and Path(model).is_dir():
        return Path(model)
    try:
        cached = try_to_load_from_cache(model, "config.json")
        if isinstance(cached, str) and _is_complete(folder := Path(cached).parent):
            _top_up(model, folder)
            return folder
        return _download(model, vet)
    except HFValidationError as error:
        raise StartupError(f"{model} is neither a folder nor a hub id like owner/name") from error
    except (OSError, EntryNotFoundError) as error:
        raise StartupError(_explain(model, error)) from error
    except Exception as error:
        if type(error).__module__.startswith("httpx"):  # the hub client's own, whichever it is
            raise StartupError(f"the download of {model} broke off: {one_line(error)}") from error
        raise


def read_json(path: Path) -> Any:
    """An absent file reads as {}."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {one_line(error)}") from error


def weight_files(folder: Path) -> list[str]:
    """The names that the weights should be under, whether or not they are there."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    return sorted(map(_inside, set(read_json(folder / INDEX)["weight_map"].values())))


def embedding_modules(folder: Path) -> list[tuple[str, str]]:
    """The kind and the subfolder of each sentence-transformers module."""
    modules = read_json(folder / "modules.json")
    return [(module["type"].rpartition(".")[2], _inside(module["path"])) for module in modules]


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise StartupError(f"the checkpoint names a file outside its folder: {name!r}")
    return name


def _is_complete(folder: Path) -> bool:
    """Weights are fetched last, so they vouch for the rest, unless another program fetched them."""

    def has_any(*names: str) -> bool:
        return any((folder / name).exists() for name in names)

    takes_images = read_json(folder / "config.json").get("model_type") == "idefics3"
    return (
        all(map(has_any, weight_files(folder)))
        and has_any("tokenizer.json", *_OLD_VOCABULARIES)
        and (not takes_images or has_any("preprocessor_config.json", "processor_config.json"))
    )


def _top_up(model: str, folder: Path) -> None:
    """transformers caches an encoder without its pooling, which would change every vector."""
    architectures = read_json(folder / "config.json").get("architectures") or ()
    if any(name.endswith(_GENERATING) for name in architectures):
        return
    unknown = try_to_load_from_cache(model, "modules.json") is None  # nor known to be absent
    paths = [path for kind, path in embedding_modules(folder) if kind in ("Pooling", "Dense")]
    if unknown or not all((folder / path / "config.json").exists() for path in paths):
        with suppress(OSError):
            _fetch_pooling(model, folder)


def _download(model: str, vet: Callable[[Path], object]) -> Path:
    """File by file, because some mirrors serve a model's files but not its listing."""
    folder = Path(hf_hub_download(model, "config.json")).parent
    vet(folder)
    _announce(f"Downloading {model}")
    for name in _SETTINGS:
        _fetch(model, folder, name)
    if not _fetch(model, folder, "tokenizer.json"):
        for name in _OLD_VOCABULARIES:
            _fetch(model, folder, name)
    _fetch_pooling(model, folder)
    _fetch(model, folder, INDEX)
    names = weight_files(folder)
    for number, name in enumerate(names, 1):
        _announce(f"Downloading {name} ({number} of {len(names)})")
        _fetch(model, folder, name)
    return folder


def _fetch_pooling(model: str, folder: Path) -> None:
    if not _fetch(model, folder, "modules.json"):
        return
    _fetch(model, folder, "sentence_bert_config.json")
    for _, path in embedding_modules(folder):
        for name in _MODULE_FILES if path else ():
            _fetch(model, folder, f"{path}/{name}")


def _fetch(model: str, folder: Path, name: str) -> bool:
    """Whether the model has such a file. A snapshot's folder is named after its commit."""
    try:
        hf_hub_download(model, name, revision=folder.name)
    except EntryNotFoundError as error:
        if isinstance(error, LocalEntryNotFoundError) and _status(error) != 404:
            raise
        return False
    return True


def _status(error: BaseException) -> int | None:
    """The client wraps an answer that lacks the hub's own error headers, as a mirror's does."""
    answers = [each for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError)]
    return answers[0].response.status_code if answers else None


def _explain(model: str, error: Exception) -> str:
    status = _status(error)
    if isinstance(error, GatedRepoError):
        return f"{model} is gated: accept its terms on the hub, and set HF_TOKEN"
    if isinstance(error, HfHubHTTPError) and isinstance(error, EntryNotFoundError):
        return f"{model} has no config.json, so it is not in transformers' format"
    if status in (401, 403, 404):
        return f"{model} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
    if status or isinstance(error, LocalEntryNotFoundError):
        cause = f"it answered {status}" if status else one_line(error.__cause__ or error)
        return f"{model} is not a folder, not cached, and the hub cannot be reached: {cause}"
    return f"the download of {model} failed: {one_line(error)}"


def _announce(message: str) -> None:
    """The client's progress bars show only on a terminal; a log gets these lines."""
    print(message, file=sys.stderr, flush=True)

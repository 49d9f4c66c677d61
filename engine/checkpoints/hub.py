"""Finds a model's files: on disk, in the hub's cache, or by downloading them."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from headrace.engine.errors import StartupError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TEKKEN = "tekken.json"  # Mistral's own kind of tokenizer
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
QUANTIZER_FILES = {
    "gptq": "quantize_config.json",
    "awq": "quant_config.json",
    "modelopt": "hf_quant_config.json",
}

_SETTINGS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    *PROCESSOR_FILES,
    *QUANTIZER_FILES.values(),
)
_OTHER_VOCABULARIES = (TEKKEN, "vocab.json", "merges.txt", "vocab.txt", "tokenizer.model")
_PROMPTS = "config_sentence_transformers.json"
_MODULE_FILES = ("config.json", WEIGHTS)
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_LARGEST_HEADER = 100_000_000  # bytes, by safetensors' own rule


@dataclass(frozen=True)
class Repository:
    """A folder, or a model on the hub. A snapshot's folder is named after its commit.

    Files are fetched by name, because some mirrors serve a model's files but not its listing.
    """

    name: str
    revision: str | None = None
    cache: Path | None = None  # in place of the hub client's own

    @property
    def is_local(self) -> bool:
        return bool(self.name) and Path(self.name).is_dir()

    def locate(self, vet: Callable[[Path], object], *, with_tokenizer: bool = True) -> Path:
        """The folder, with all but the weights. `vet` sees it as soon as it has a config.json."""
        if self.is_local:
            return Path(self.name)
        with self._explaining():
            folder = self._cached("config.json")
            if folder and _is_complete(folder, with_tokenizer):
                self._top_up(folder)
                return folder
            folder = self._first("config.json")
            vet(folder)
            announce(f"Downloading {self.name}")
            self._fetch_tokenizer(folder)
            self._fetch_pooling(folder)
            self._fetch(folder, INDEX)
            return folder

    def locate_tokenizer(self) -> Path:
        if self.is_local:
            return Path(self.name)
        with self._explaining("tokenizer_config.json"):
            folder = self._cached("tokenizer_config.json") or self._cached(TEKKEN)
            if not (folder and _has_tokenizer(folder)):
                self._fetch_tokenizer(folder := self._first_of("tokenizer_config.json", TEKKEN))
            return folder

    def known_to_have(self, name: str) -> bool | None:
        """Whether the model has such a file, as far as the cache knows. None if it does not."""
        with self._explaining(name):
            found = try_to_load_from_cache(self.name, name, self.cache, self.revision)
        return None if found is None else isinstance(found, str)

    def locate_file(self, name: str) -> Path:
        """The folder, which from the hub may have only this file yet."""
        if self.is_local:
            return Path(self.name)
        with self._explaining(name):
            return self._cached(name) or self._first(name)

    def fetch_missing(self, folder: Path, name: str) -> bool:
        """Whether there is such a file. The hub is asked only if the cache does not know."""
        if self.is_local or try_to_load_from_cache(self.name, name, self.cache, folder.name):
            return (folder / name).exists()
        with self._explaining(name):
            return self._fetch(folder, name)

    def read_header(self, folder: Path, name: str) -> bytes | None:
        """The JSON at the start of a safetensors file, without the rest. None if it is absent."""
        url = hf_hub_url(self.name, name, revision=folder.name)
        headers = build_hf_headers() | {"Range": f"bytes=0-{_LARGEST_HEADER}"}
        start, end = bytearray(), 8
        with (
            self._explaining(),
            http_stream_backoff("GET", url, headers=headers, timeout=60) as response,
        ):
            if response.status_code == 404:
                return None
            hf_raise_for_status(response)
            for piece in response.iter_bytes():
                start += piece
                end = 8 + int.from_bytes(start[:8], "little")
                if len(start) >= end or end > _LARGEST_HEADER:
                    break
        return bytes(start[8:end])

    def has_weights(self, folder: Path) -> bool:
        """Whether the model has safetensors, which are not downloaded to find that out."""
        if self.fetch_missing(folder, INDEX) or (folder / WEIGHTS).exists():
            return True
        if self.is_local or try_to_load_from_cache(self.name, WEIGHTS, self.cache, folder.name):
            return False
        return self.read_header(folder, WEIGHTS) is not None

    def fetch_weights(self, folder: Path) -> None:
        names = weight_files(folder)
        with self._explaining():
            for number, name in enumerate(names, 1):
                announce(f"Downloading {name} ({number} of {len(names)})")
                self._fetch(folder, name)
            # What a killed process left of a file that is now whole.
            for partial in folder.parents[1].glob("blobs/*.incomplete"):
                if partial.with_name(partial.name.partition(".")[0]).exists():
                    partial.unlink(missing_ok=True)

    def _cached(self, name: str) -> Path | None:
        found = try_to_load_from_cache(self.name, name, self.cache, self.revision)
        return Path(found).parent if isinstance(found, str) else None

    def _first(self, name: str) -> Path:
        """Fetch the file that settles which commit the revision means."""
        path = hf_hub_download(self.name, name, revision=self.revision, cache_dir=self.cache)
        return Path(path).parent

    def _first_of(self, name: str, otherwise: str) -> Path:
        try:
            return self._first(name)
        except EntryNotFoundError:
            with suppress(EntryNotFoundError):
                return self._first(otherwise)
            raise

    def _fetch(self, folder: Path, name: str) -> bool:
        """Whether the model has such a file."""
        try:
            hf_hub_download(self.name, name, revision=folder.name, cache_dir=self.cache)
        except EntryNotFoundError as error:
            answer = _answer(error)
            if isinstance(error, LocalEntryNotFoundError) and not (answer and answer[0] == 404):
                raise
            return False
        return True

    def _fetch_tokenizer(self, folder: Path) -> None:
        for name in _SETTINGS:
            self._fetch(folder, name)
        if not self._fetch(folder, "tokenizer.json"):
            for name in _OTHER_VOCABULARIES:
                self._fetch(folder, name)

    def _fetch_pooling(self, folder: Path) -> None:
        if not self._fetch(folder, "modules.json"):
            return
        self._fetch(folder, "sentence_bert_config.json")
        self._fetch(folder, _PROMPTS)
        for _, path in embedding_modules(folder):
            for name in _MODULE_FILES if path else ():
                self._fetch(folder, f"{path}/{name}")

    def _top_up(self, folder: Path) -> None:
        """transformers caches an encoder without its pooling, which would change every vector."""
        architectures = read_json(folder / "config.json").get("architectures") or ()
        modules = embedding_modules(folder)
        if not modules and any(name.endswith(_GENERATING) for name in architectures):
            return
        wanted = _PROMPTS if modules else "modules.json"
        known = try_to_load_from_cache(self.name, wanted, self.cache, folder.name)
        paths = [path for kind, path in modules if kind in ("Pooling", "Dense", "LogitScore")]
        if known is None or not all((folder / path / "config.json").exists() for path in paths):
            with suppress(OSError):
                self._fetch_pooling(folder)

    @contextmanager
    def _explaining(self, first: str = "config.json") -> Iterator[None]:
        try:
            yield
        except HFValidationError as error:
            message = f"{self.name} is neither a folder nor a hub id like owner/name"
            raise StartupError(message) from error
        except (OSError, EntryNotFoundError) as error:
            raise StartupError(self._explain(error, first)) from error
        except Exception as error:
            if type(error).__module__.startswith("httpx"):  # the hub client's own, whichever it is
                message = f"the download of {self.name} broke off: {one_line(error)}"
                raise StartupError(message) from error
            raise

    def _explain(self, error: Exception, first: str) -> str:
        model, (status, reason) = self.name, _answer(error) or (None, "")
        if isinstance(error, GatedRepoError):
            said = f" (the hub says: {reason})" if status == 403 else ""
            return f"{model} is gated: accept its terms on the hub, and set HF_TOKEN{said}"
        if isinstance(error, RevisionNotFoundError):
            return f"{model} has no branch, tag or commit named {self.revision}"
        if isinstance(error, HfHubHTTPError) and isinstance(error, EntryNotFoundError):
            return f"{model} has no {first}, so it is not in transformers' format"
        if status in (401, 404):
            at = f" at the revision {self.revision}" if self.revision else ""
            return (
                f"{model} is neither a folder nor a model on the hub{at} "
                f"(a private one needs HF_TOKEN; the hub answered {status}: {reason})"
            )
        if status:
            return f"the hub answered {status} for {model}: {reason}"
        if isinstance(error, LocalEntryNotFoundError):
            cause = one_line(error.__cause__ or error)
            return f"{model} is not a folder, not cached, and the hub cannot be reached: {cause}"
        return f"the download of {model} failed: {one_line(error)}"


def read_json(path: Path) -> Any:
    """An absent file reads as {}."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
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


def default_prompt(folder: Path) -> str:
    """What sentence-transformers puts before every text, unless it is told otherwise."""
    config = read_json(folder / _PROMPTS)
    if (name := config.get("default_prompt_name")) is None:
        return ""
    if name not in (prompts := config.get("prompts") or {}):
        raise StartupError(f"{_PROMPTS} has the default prompt {name!r}, but not among its prompts")
    return str(prompts[name] or "")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise StartupError(f"the checkpoint names a file outside its folder: {name!r}")
    return name


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", *_OTHER_VOCABULARIES))


def _is_complete(folder: Path, with_tokenizer: bool) -> bool:
    """Weights are fetched last, so they vouch for the rest, unless another program fetched them."""

    def has_any(*names: str) -> bool:
        return any((folder / name).exists() for name in names)

    takes_images = read_json(folder / "config.json").get("model_type") == "idefics3"
    return (
        all(map(has_any, weight_files(folder)))
        and (not with_tokenizer or _has_tokenizer(folder))
        and (not takes_images or has_any(*PROCESSOR_FILES))
    )


def _answer(error: BaseException) -> tuple[int, str] | None:
    """The hub's status and reason. The client wraps an answer that it takes for an outage."""
    for each in (error, error.__cause__):
        if isinstance(each, HfHubHTTPError):
            response = each.response
            reason = response.headers.get("x-error-message") or each.server_message
            shown = filter(str.isprintable, reason or response.reason_phrase)
            return response.status_code, "".join(shown)[:300]
    return None


def announce(message: str) -> None:
    """The client's progress bars show only on a terminal; a log gets these lines."""
    print(message, file=sys.stderr, flush=True)

"""Values as vLLM spells them: sizes with a suffix, JSON objects, and YAML files."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from headrace.engine.errors import StartupError, naming

MODELS = "models"  # the key of the --config file that is no flag

_DECIMAL = re.compile(r"(\d+(?:\.\d+)?)([kmgt])")
_BINARY = re.compile(r"(\d+)([KMGT])")


def read_size(text: str) -> int:
    """32k is 32,000 and 32K is 32,768. Raises `ValueError`."""
    if match := _DECIMAL.fullmatch(text.strip()):
        return int(Decimal(match[1]) * 1000 ** (1 + "kmgt".index(match[2])))
    if match := _BINARY.fullmatch(text.strip()):
        return int(match[1]) << 10 * (1 + "KMGT".index(match[2]))
    return int(text)


def read_json_or_text(text: str) -> Any:
    for read in (json.loads, read_size):
        with suppress(ValueError):
            return read(text)
    return text


def read_object(texts: Iterable[str], flag: str) -> dict[str, Any]:
    """Reads one JSON object that may have been given in several parts."""
    whole: dict[str, Any] = {}
    for text in texts:
        try:
            part = json.loads(text)
        except ValueError as error:
            raise StartupError(f"{flag} must be a JSON object, in quotes: {error}") from error
        if not isinstance(part, dict):
            raise StartupError(f"{flag} must be a JSON object, not {text}")
        whole = merged(whole, part)
    return whole


def merged(earlier: Any, later: Any) -> Any:
    """Joins objects key by key and tuples end to end. Of anything else, the later holds."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: merged(earlier.get(key), value) for key, value in later.items()}
    return earlier + later if isinstance(earlier, tuple) and isinstance(later, tuple) else later


def read_yaml_mapping(path: Path, flag: str) -> dict[Any, Any]:
    """The value of `models` is a list of names, each with its mapping, since a name may repeat."""
    import yaml

    class WithPairs(yaml.BaseLoader):  # type: ignore[misc]
        def construct_mapping(self, node: Any, deep: bool = False) -> _Pairs:
            return _Pairs(self.construct_pairs(node, deep=True))

    try:
        data = path.read_bytes()
        content, as_written = yaml.safe_load(data) or {}, yaml.load(data, WithPairs)
    except OSError as error:
        raise StartupError(f"{flag} {path} cannot be read: {error.strerror}") from error
    except (yaml.YAMLError, ValueError) as error:  # its own text may quote a key
        mark = getattr(error, "problem_mark", None)
        where = f", at line {mark.line + 1}" if mark else ""
        raise StartupError(f"{flag} {path} is not valid YAML{where}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{flag} {path} must have a line like `port: 8000` for each flag")
    flags = _keep_spellings(content, as_written)
    if MODELS in content:
        flags[MODELS] = _named_models(content[MODELS], dict(as_written).get(MODELS))
    return flags


class _Pairs(list[tuple[Any, Any]]):
    """A YAML mapping as it is written."""


def _named_models(models: Any, as_written: Any) -> list[tuple[str, dict[Any, Any]]]:
    if not (models and isinstance(models, dict) and isinstance(as_written, _Pairs)):
        raise StartupError(
            "models must have a line like `chat: {model: owner/name}` for each model"
        )
    names = [name for name, _ in as_written]
    named = []
    for name, written in as_written:
        with naming(name):
            if not name or name not in models:
                raise StartupError("its name must be text: put it in quotes")
            if names.count(name) > 1:
                raise StartupError("two models have this name")
            if isinstance(own := models[name], str):
                own, written = {"model": own}, _Pairs()
            if not isinstance(own, dict):
                raise StartupError("it must have a mapping of flags, like {model: owner/name}")
        named.append((name, _keep_spellings(own, written)))
    return named


def _keep_spellings(flags: dict[Any, Any], as_written: Any) -> dict[Any, Any]:
    written = _with_merges(as_written or ())
    return {key: _keep_spelling(value, written.get(key, value)) for key, value in flags.items()}


def _with_merges(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """The key `<<` brings in those of one mapping, or of several."""
    own = dict(pairs)
    merges = own.pop("<<", [])
    for merge in [merges] if isinstance(merges, _Pairs) else merges:
        own = _with_merges(merge) | own
    return own


def _keep_spelling(value: Any, as_written: Any) -> Any:
    """A flag reads its own value. To YAML, the key 0123 is 83 and the name 1.10 is 1.1."""
    if isinstance(value, list):
        return list(map(_keep_spelling, value, as_written))
    return value if isinstance(value, bool | dict | None) else as_written

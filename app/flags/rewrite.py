"""Rewrites a command line in vLLM's manner into one that has only our flags, plainly spelled."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from headrace.app.flags import lora, vllm
from headrace.app.flags.values import read_object, read_size
from headrace.engine.errors import StartupError

_FLAG = re.compile(r"--?[A-Za-z]")  # and -1 is a value
_LISTS = ("--served-model-name", "--allowed-media-domains", "--api-key")  # as `--flag a b`
_OBJECTS = ("--hf-overrides", "--override-generation-config")


class UnknownFlagError(StartupError):
    """Neither ours nor one of vLLM's that we know."""


class Given(NamedTuple):
    flag: str
    values: list[str]


def rewrite(words: list[str], own: Mapping[str, bool]) -> tuple[list[str], list[str]]:
    """`own` tells for each of our flags whether it takes a value. Returns words, and notes."""
    given, models = _split(words, own)
    if any(flag in ("-h", "--help") for flag, _ in given):
        return ["--help"], []
    lists = [values for flag, values in given if flag in _LISTS and len(values) > 1]
    if "--model" not in own:
        models += [model for flag, values in given if flag == "--model" for model in values]
        for modules in (values for flag, values in given if flag == lora.FLAG):
            if not models and len(modules) > 1 and not lora.is_module(modules[-1]):
                models.append(modules.pop())
    given = _with_modules_joined(_with_config_file(given, own))
    if "--model" not in own:
        models = models or next((values for flag, values in given if flag == "--model"), [])
        given = [each for each in given if each.flag != "--model"]
        if lists and not models:  # as in `--served-model-name a MODEL`
            models = [lists[-1].pop()]
    given, notes = _translate(_join_objects(given), own)
    rewritten = []
    for flag, values in _join_objects(given):
        if own[flag] and not values:
            raise UnknownFlagError(f"{flag} needs a value")
        if values and not own[flag]:
            raise UnknownFlagError(f"{flag} takes no value")
        rewritten += [word for value in values for word in (flag, value)] or [flag]
    return [*rewritten, "--", *models], notes


def _split(words: list[str], own: Mapping[str, bool]) -> tuple[list[Given], list[str]]:
    """Into flags with their values, and the words that belong to no flag."""
    given, loose, rest = [], [], list(words)
    while rest:
        word = rest.pop(0)
        if word == "--":
            loose += rest
            break
        if not _FLAG.match(word):
            loose.append(word)
            continue
        name, equals, value = word.partition("=")
        if word[1] != "-" and own.get(word[:2]) and not equals and word[2:]:  # as in -oFILE
            name, equals, value = word[:2], "=", word[2:]
        flag = name if name in own else _spelled(name)
        values = [value] if equals else []
        if not equals and rest and own.get(flag):
            values.append(rest.pop(0))
        most = 0 if equals else _most_values(flag, own)
        while rest and len(values) < most and rest[0] != "--" and not _FLAG.match(rest[0]):
            values.append(rest.pop(0))
        given.append(Given(flag, values))
    return given, loose


def _spelled(name: str) -> str:
    """vLLM takes --max_model_len too. The keys after a dot keep their underscores."""
    flag, dot, keys = name.partition(".")
    flag = flag.replace("_", "-")
    return vllm.SHORT.get(flag, flag) + dot + keys


def _most_values(flag: str, own: Mapping[str, bool]) -> float:
    if flag in _LISTS or flag == lora.FLAG:
        return float("inf")
    if flag in own:
        return own[flag]
    return 1 if "." in flag or flag in ("--model", "--config") else vllm.most_values(flag)


def _with_config_file(given: list[Given], own: Mapping[str, bool]) -> list[Given]:
    """The command line outweighs the file."""
    paths = [path for flag, values in given if flag == "--config" for path in values or [""]]
    given = [each for each in given if each.flag != "--config"]
    if len(paths) > 1 or "" in paths:
        raise StartupError("--config takes one YAML file")
    typed = {flag for flag, _ in given}
    filed = [each for path in paths for each in _read_config_file(Path(path), own)]
    return [each for each in filed if each.flag not in typed] + given


def _with_modules_joined(given: list[Given]) -> list[Given]:
    """So that repeating the flag adds adapters, and drops none."""
    lists = [values for flag, values in given if flag == lora.FLAG]
    joined = [Given(lora.FLAG, [word for values in lists for word in values])] if lists else []
    return [each for each in given if each.flag != lora.FLAG] + joined


def _read_config_file(path: Path, own: Mapping[str, bool]) -> Iterator[Given]:
    import yaml

    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise StartupError(f"--config {path} cannot be read: {error.strerror}") from error
    except yaml.YAMLError as error:  # its own text quotes the line, which may hold a key
        mark = getattr(error, "problem_mark", None)
        where = f", at line {mark.line + 1}" if mark else ""
        raise StartupError(f"--config {path} is not valid YAML{where}") from error
    if not isinstance(content, dict):
        raise StartupError(f"--config {path} must have a line like `port: 8000` for each flag")
    for key, value in content.items():
        flag = _spelled(f"--{str(key).lstrip('-')}")
        if isinstance(value, bool) and "." not in flag:
            negated = f"--no-{flag[2:]}"
            if value:
                yield Given(flag, [])
            elif negated in own or vllm.is_known(negated) or not flag.startswith("--no-"):
                yield Given(negated, [])
        elif value not in (None, []):
            items = value if isinstance(value, list) else [value]
            yield Given(flag, [_as_word(item) for item in items])


def _as_word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value)


def _join_objects(given: list[Given]) -> list[Given]:
    """`--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`, and a flag's parts make one object."""
    objects: dict[str, dict[str, Any]] = {}
    plain = []
    for name, values in given:
        flag, *keys = name.split(".")
        if not values or not (keys or flag in _OBJECTS):
            plain.append(Given(name, values))
        elif keys:
            inner = objects.setdefault(flag, {})
            for key in keys[:-1]:
                if not isinstance(inner.get(key), dict):
                    inner[key] = {}
                inner = inner[key]
            inner[keys[-1]] = _as_value(values[0])
        else:
            objects.setdefault(flag, {}).update(read_object(values[0], flag))
    return plain + [Given(flag, [json.dumps(value)]) for flag, value in objects.items()]


def _as_value(word: str) -> Any:
    for read in (json.loads, read_size):
        with suppress(ValueError):
            return read(word)
    return word


def _translate(given: list[Given], own: Mapping[str, bool]) -> tuple[list[Given], list[str]]:
    """Everything that we lack goes in one error, so that one edit can mend the command."""
    ours, notes, lacks = [], [], []
    kind = StartupError
    for flag, values in given:
        if flag not in own and not vllm.is_known(flag):
            close = difflib.get_close_matches(flag, own, n=1, cutoff=0.85)
            guess = f" (did you mean {close[0]}?)" if close else ""
            lacks.append(f"there is no flag {flag}{guess}")
            kind = UnknownFlagError
            continue
        try:
            flags, note = vllm.translate(flag, values, is_ours=flag in own)
        except StartupError as error:
            lacks.append(str(error))
            continue
        ours += [Given(*pair) for pair in flags.items()]
        notes += [note] if note else []
    if lacks:
        raise kind("; ".join(lacks))
    return ours, notes

"""The parser of the command line and the --config file. What a flag means is in its `Flag`."""

import difflib
import json
import re
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.app.flags.flag import BadValueError, Flag, MisuseError, Note, Takes, Values
from headrace.app.flags.values import MODELS, merged, read_json_or_text, read_yaml_mapping
from headrace.engine.errors import StartupError, naming

_LOOKS_LIKE_FLAG = re.compile(r"--?[A-Za-z]|--$")  # and -1 is a value
_HELP, _CONFIG, _MODEL = "--help", "--config", "--model"
_BUILT_IN = (
    Flag(_HELP, lambda _: {}, Takes.NOTHING),
    Flag(_CONFIG, lambda _: {}, adds_up=True),
    Flag(_MODEL, lambda words: {"model": words[0]}, adds_up=True),
)

# The words of each flag. A name may go on with a key of a JSON flag, as in --hf-overrides.a.b.
_Given = dict[str, list[str]]


@dataclass
class Parsed:
    values: Values = field(default_factory=dict)
    models: dict[str, Values] = field(default_factory=dict)  # their own values, by served name
    notes: list[str] = field(default_factory=list)
    wants_help: bool = False


class Parser:
    def __init__(
        self, flags: Iterable[Flag], short_names: Mapping[str, str], detached: Collection[str] = ()
    ) -> None:
        """Of two flags with one name, the later holds. `detached` ones are never `-fVALUE`."""
        self._detached = detached
        self._flags = {flag.name: flag for flag in (*flags, *_BUILT_IN)}
        self._short_names = {"-h": _HELP, **short_names}

    def parse(self, words: Iterable[str]) -> Parsed:
        """The command line outweighs the file that it names."""
        typed, open_lists = self._split(deque(words))
        if _HELP in typed:
            return Parsed(wants_help=True)
        content = _read_file(typed[_CONFIG]) if _CONFIG in typed else {}
        models = content.pop(MODELS, ())
        filed = self._as_given(content)
        given = {name: words for name, words in filed.items() if name not in typed} | typed
        if _MODEL not in given and open_lists:  # as in `--served-model-name a b MODEL`
            given[_MODEL] = [given[open_lists[-1]].pop()]
        parsed = self._read(given)
        for name, flags in models:
            with naming(name):
                own = self._read(self._as_given(flags))
            parsed.models[name] = own.values
            parsed.notes += own.notes
        return parsed

    def _split(self, words: deque[str]) -> tuple[_Given, list[str]]:
        """Returns the words of each flag, and the flags whose last word could be the model."""
        given: _Given = {}
        open_lists: list[str] = []
        while words:
            word = words.popleft()
            if word == "--":
                while words:
                    self._add(given, _MODEL, [words.popleft()])
            elif _LOOKS_LIKE_FLAG.match(word):
                name, attached = self._name_and_value(word)
                values = attached or self._take_values(name, words)
                self._add(given, name, values)
                open_lists = [each for each in open_lists if each != name]
                flag = self._flags.get(name)
                if len(values) > 1 and flag and flag.takes is Takes.SEVERAL and not flag.is_value:
                    open_lists.append(name)
            else:
                self._add(given, _MODEL, [word])
        return given, open_lists

    def _name_and_value(self, word: str) -> tuple[str, list[str]]:
        """Reads `--flag`, `--flag=VALUE` or `-fVALUE`."""
        name, equals, value = word.partition("=")
        name = self._long_name(name)
        short = self._flag(self._long_name(word[:2]))
        if (
            not self._flag(name)
            and short
            and short.takes is Takes.ONE
            and word[:2] not in self._detached
        ):
            return short.name, [word[2:]]
        return name, [value] if equals else []

    def _long_name(self, name: str) -> str:
        """Underscores stand for hyphens, except in the keys after a dot."""
        flag, dot, keys = name.partition(".")
        flag = flag.replace("_", "-")
        return self._short_names.get(flag, flag) + dot + keys

    def _take_values(self, name: str, words: deque[str]) -> list[str]:
        """A value that the flag needs may start with a hyphen, as an API key can."""
        flag = self._flag(name)
        least, most = (Takes.ONE if "." in name else flag.takes if flag else Takes.ANY).value
        values = [words.popleft()] if least and words else []
        while words and len(values) < most and not _LOOKS_LIKE_FLAG.match(words[0]):
            if flag and flag.is_value and not flag.is_value(words[0]):
                break
            values.append(words.popleft())
        return values

    def _add(self, given: _Given, name: str, values: list[str]) -> None:
        earlier, flag = given.pop(name, []), self._flags.get(name)
        given[name] = earlier + values if flag and flag.adds_up and values else values

    def _as_given(self, flags: Mapping[Any, Any]) -> _Given:
        """Turns a mapping of the file into the words that its flags would have."""
        given: _Given = {}
        for key, value in flags.items():
            name = self._long_name(f"--{str(key).lstrip('-')}")
            if isinstance(value, bool) and "." not in name:
                if value or not name.startswith("--no-"):
                    self._add(given, name if value else f"--no-{name[2:]}", [])
            elif value not in (None, []):
                items = value if isinstance(value, list) else [value]
                self._add(given, name, [_as_word(item) for item in items])
        if _CONFIG in given:
            raise StartupError(f"the file of {_CONFIG} cannot name another")
        return given

    def _read(self, given: _Given) -> Parsed:
        """Everything that is not supported goes in one error, so that one edit can mend it."""
        parsed, errors = Parsed(), []
        for name, words in _with_keys_as_objects(given).items():
            try:
                reading = self._checked_flag(name, words).read(words)
            except StartupError as error:
                errors.append(error)
                continue
            if isinstance(reading, Note):
                parsed.notes.append(reading.text)
            else:
                parsed.values = merged(parsed.values, reading)
        if errors:
            kinds = {type(error) for error in errors}
            kind = next((k for k in (MisuseError, BadValueError) if k in kinds), StartupError)
            raise kind("; ".join(map(str, errors)))
        if len(models := given.get(_MODEL, [])) > 1:
            raise BadValueError(f"give one model, not {len(models)}")
        return parsed

    def _checked_flag(self, name: str, words: list[str]) -> Flag:
        if (flag := self._flags.get(name)) is None:
            close = difflib.get_close_matches(name, self._flags, n=1, cutoff=0.85)
            guess = f" (did you mean {close[0]}?)" if close else ""
            raise MisuseError(f"there is no flag {name}{guess}")
        least, most = flag.takes.value
        if len(words) < least:
            raise MisuseError(f"{name} needs a value")
        if len(words) > most and not flag.adds_up:
            raise MisuseError(f"{name} takes {'one' if most else 'no'} value")
        return flag

    def _flag(self, name: str) -> Flag | None:
        return self._flags.get(name.partition(".")[0])


def _read_file(paths: list[str]) -> dict[Any, Any]:
    if len(paths) != 1 or not paths[0]:
        raise StartupError(f"{_CONFIG} takes one YAML file")
    return read_yaml_mapping(Path(paths[0]), _CONFIG)


def _with_keys_as_objects(given: _Given) -> _Given:
    """`--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`."""
    plain: _Given = {}
    for spelling, words in given.items():
        name, *keys = spelling.split(".")
        if keys and words:
            values = [read_json_or_text(word) for word in words]
            value: Any = values if len(values) > 1 else values[0]
            for key in reversed(keys):
                value = {key: value}
            words = [json.dumps(value)]
        plain.setdefault(name, []).extend(words)
    return plain


def _as_word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value)

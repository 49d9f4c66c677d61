"""Prompts from a file: JSON Lines, ShareGPT JSON or CSV, as people and spreadsheets save them."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from headrace.app.loadtest.errors import LoadTestError

Message = dict[str, Any]

_PROMPT_NAMES = ("prompt", "prompts", "question", "instruction", "input", "text")
_LENGTH_NAMES = ("max_tokens", "max_completion_tokens", "output_tokens")
_ROLES = {
    **{role: role for role in ("system", "developer", "tool")},
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
}
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_ROWS = 20
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_FENCED = re.compile(r"(\s*)```\w* *(\n.*\n)```\s*", re.DOTALL)
# No token count has three decimals, so 1.024 and 1,024 are both thousands.
_THOUSANDS = re.compile(r"(\d{1,3}(?:[,.'’\s]\d{3})+)(?:[.,]00?)?")


@dataclass(frozen=True)
class Entry:
    """Has a prompt or messages."""

    prompt: str | list[int] | None = None
    messages: list[Message] | None = None
    max_tokens: int | None = None


@dataclass
class Dataset:
    entries: list[Entry] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _LineError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def read_dataset(path: Path, encoding: str | None = None) -> Dataset:
    dataset, skipped = Dataset(), 0
    try:
        text = _unfence(_read_text(path, encoding))
        tabular = path.suffix.lower() in (".csv", ".tsv") or (
            path.suffix.lower() not in (".json", ".jsonl") and not re.match(r"\s*[\[{]", text)
        )
        for line, record in _csv_records(text) if tabular else _json_records(text):
            try:
                entry = _entry(record)
            except ValueError as error:
                raise _LineError(line, str(error)) from error
            if entry:
                dataset.entries.append(entry)
            else:
                skipped += 1
    except OSError as error:
        raise LoadTestError(f"cannot read {path}: {error.strerror}") from error
    except _LineError as error:
        raise LoadTestError(f"{path}, {error}") from error
    if not dataset.entries:
        raise LoadTestError(f"{path} holds no prompts")
    if skipped:
        dataset.warnings.append(f"conversations skipped for want of a user's turn: {skipped}")
    return dataset


def _read_text(path: Path, encoding: str | None) -> str:
    """Without `encoding`, the file is in one of Unicode's encodings, as JSON is."""
    data = path.read_bytes()
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except LookupError:
        raise LoadTestError(f"--dataset-encoding {encoding} is not a known encoding") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        advice = "save it as CSV UTF-8, or give --dataset-encoding, as in cp1252 for Excel's CSV"
        raise _LineError(line, f"it is not text in {encoding or 'UTF-8'}; {advice}") from None
    if "\0" in text:
        raise LoadTestError(f"{path} is not text; save it as CSV or JSON Lines, in UTF-8")
    return re.sub(r"\r+\n?", "\n", text).removeprefix("\ufeff").removesuffix("\x1a")


def _unfence(text: str) -> str:
    """Prompts that a chat model wrote get saved with its code fence. Lines keep their numbers."""
    fenced = _FENCED.fullmatch(text)
    return fenced[1] + fenced[2] if fenced else text


def _json_records(text: str) -> Iterator[tuple[int, Any]]:
    """The values of one array, or of JSON Lines, each with the line that it starts on."""

    def skip(position: int) -> int:
        gap = _BETWEEN_VALUES.match(text, position)
        return gap.end() if gap else position

    decoder = json.JSONDecoder()
    position, line, counted = skip(0), 1, 0
    in_array = text.startswith("[", position)
    position += in_array
    while (position := skip(position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if in_array and text[position] == "]":
            in_array, position = False, position + 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # A line of JSON Lines that is cut short is noticed only on the next one.
            start = "" if error.lineno == line else f" (the entry starts on line {line})"
            cause = f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
            raise _LineError(error.lineno, cause + start) from error
        yield line, value
    if in_array:
        raise _LineError(text.count("\n") + 1, "the file ends before the array's closing ]")


def _csv_records(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter, header_line, names = _find_header(text)
    for line, cells in _csv_rows(text, delimiter):
        if line <= header_line or not "".join(cells).strip() or list(map(_name, cells)) == names:
            continue
        if "".join(cells[len(names) :]).strip():
            cause = f"{len(cells)} cells under a header of {len(names)}"
            raise _LineError(line, f"{cause}; put text that holds {delimiter!r} in double quotes")
        yield line, dict(zip(names, cells + [""] * len(names), strict=False))


def _csv_rows(text: str, delimiter: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        cause = 'a quote is not closed, or text follows it; inside quotes, write " as ""'
        raise _LineError(line, cause) from error


def _find_header(text: str) -> tuple[str, int, list[str]]:
    """The first row that names a prompt column gives the delimiter. Titles may stand above it."""
    headers = [
        (line, -len(names), delimiter, names)
        # With one column there is no delimiter, and a comma is part of the prompt.
        for delimiter in _NO_DELIMITER + _DELIMITERS
        for line, cells in islice(_csv_rows(text, delimiter, strict=False), _HEADER_SEARCH_ROWS)
        if set(names := list(map(_name, cells))) & set(_PROMPT_NAMES)
    ]
    if not headers:
        raise _LineError(1, f"no header names a column of prompts ({', '.join(_PROMPT_NAMES)})")
    line, _, delimiter, names = min(headers, key=lambda header: header[:2])
    if twice := [name for name in _PROMPT_NAMES + _LENGTH_NAMES if names.count(name) > 1]:
        raise _LineError(line, f"two columns are named {twice[0]}")
    return delimiter, line, names


def _name(heading: str) -> str:
    """'Max Tokens ' and 'maxTokens' are max_tokens."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading)
    return "_".join(re.findall(r"[^\W_]+", spaced)).lower()


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    return {_name(key): value for key, value in record.items() if value is not None}


def _entry(record: Any) -> Entry | None:
    """None for a conversation in which the user says nothing; ShareGPT has many."""
    if isinstance(record, str):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise ValueError(f'expected an object such as {{"prompt": "..."}}, not {record!r:.40}')
    fields = _fields(record)
    if isinstance(fields.get("body"), dict):  # a line of an OpenAI batch file
        fields = _fields(fields["body"])
    length = next((_count(name, fields[name]) for name in _LENGTH_NAMES if name in fields), None)
    for name in ("messages", "conversations", "conversation"):
        if name in fields:
            # ShareGPT's whole conversations outgrow most contexts.
            messages = _conversation(name, fields[name], whole=name == "messages")
            return Entry(None, messages, length) if messages else None
    return Entry(_prompt(fields), None, length)


def _prompt(fields: dict[str, Any]) -> str | list[int]:
    name = next((name for name in _PROMPT_NAMES if name in fields), None)
    if name is None:
        found = ", ".join(fields) or "nothing"
        raise ValueError(
            f"expected a value for prompt, messages or conversations, and found {found:.80}"
        )
    prompt = fields[name]
    if isinstance(prompt, list) and prompt and all(type(token) is int for token in prompt):
        return prompt
    if not isinstance(prompt, str):
        raise ValueError(f"{name} must be text or a list of token ids, not {prompt!r:.40}")
    if not prompt.strip():
        raise ValueError(f"{name} is empty")
    if name == "instruction" and fields.get("input"):  # Alpaca's layout
        return f"{prompt}\n\n{fields['input']}"
    return prompt


def _conversation(name: str, turns: Any, *, whole: bool) -> list[Message]:
    """Up to the user's last turn, or else the first. Empty if the user says nothing."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError(f"{name} must be a list of objects")
    messages, end = [], 0
    for number, turn in enumerate(turns, 1):
        messages.append(message := _message(_fields(turn), f"turn {number} of {name}"))
        if message["role"] == "user" and message["content"]:
            end = number
            if not whole:
                break
    return messages[:end]


def _message(turn: dict[str, Any], place: str) -> Message:
    speaker, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if not isinstance(speaker, str) or not (
        isinstance(content, str | list) or "tool_calls" in turn
    ):
        raise ValueError(f"{place} needs role and content, or from and value")
    if not (role := _ROLES.get(speaker.strip().lower())):
        raise ValueError(f"{place} has the role {speaker!r:.40}, not one of {', '.join(_ROLES)}")
    calls = {key: turn[key] for key in turn if key in ("name", "tool_calls", "tool_call_id")}
    return {"role": role, "content": content, **calls}


def _count(name: str, value: Any) -> int | None:
    if not (text := str(value).strip()):
        return None
    if isinstance(value, str) and (grouped := _THOUSANDS.fullmatch(text)):
        text = re.sub(r"\D", "", grouped[1])
    with suppress(ValueError):
        if (count := float(text.replace(",", "."))) > 0 and count.is_integer():
            return int(count)
    raise ValueError(f"{name} must be a whole number above 0, not {value!r:.40}")

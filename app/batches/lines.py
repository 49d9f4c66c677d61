"""A batch's input file, read a line at a time, and the records of its output."""

import codecs
import hashlib
import re
import uuid
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from io import BufferedReader
from typing import Any, NamedTuple

import orjson

from headrace.app.settings import Settings

Json = dict[str, Any]

_LONGEST_ID = 512  # characters
_PROMPT_FIELDS = ("tools", "instructions", "messages", "input", "prompt")  # as they are rendered
_FIRST_PIECE = 32  # bytes
_BLANK = re.compile(rb"(?:\s++|\xef\xbb\xbf)*+")  # white space and byte order marks


class Line(NamedTuple):
    number: int  # as an editor counts
    offset: int
    length: int
    custom_id: str | None
    prefix: bytes  # lines sorted by it are next to those whose prompts begin alike


class LineRequest(NamedTuple):
    url: str
    model: str | None
    body: bytes


@dataclass
class LineError(Exception):
    code: str
    message: str
    param: str | None = None

    def describe(self, number: int | None) -> Json:
        message = f"line {number}: {self.message}" if number else self.message
        return {"code": self.code, "message": message, "param": self.param, "line": number}


class Usage(NamedTuple):
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class Answer(NamedTuple):
    number: int
    ok: bool
    record: bytes  # a line of the output, with its newline
    usage: Usage = Usage()

    @classmethod
    def of_response(cls, line: Line, status: int, request_id: str, body: bytes) -> "Answer":
        response = {"status_code": status, "request_id": request_id, "body": orjson.Fragment(body)}
        return cls(line.number, status == 200, _record(line, response, None))

    @classmethod
    def of_error(cls, line: Line, error: LineError) -> "Answer":
        return cls(line.number, False, _record(line, None, error.describe(line.number)))


def scan(
    file: BufferedReader, urls: Collection[str], settings: Settings
) -> Iterator[tuple[Line, LineError | None]]:
    """Every line that is not blank, with what is wrong with it. Bodies are checked when run."""
    first_lines: dict[bytes, int] = {}  # by the digest of a custom_id
    for number, offset, text in _read_lines(file, settings.max_body_bytes):
        line = Line(number, offset, len(text or b""), None, b"")
        try:
            request = _parse(text, settings)
            custom_id = _custom_id(request)
            line = line._replace(custom_id=custom_id)
            _check(request, urls)
            line = line._replace(prefix=_prefix_key(request["body"]))
            digest = hashlib.blake2b(custom_id.encode(), digest_size=16).digest()
            if (first := first_lines.setdefault(digest, number)) != number:
                message = f"line {first} has the same custom_id"
                raise LineError("duplicate_custom_id", message, "custom_id")
        except LineError as error:
            yield line, error
        else:
            yield line, None


def request_of(text: bytes) -> LineRequest:
    """Reads a line that `scan` has passed."""
    request = orjson.loads(text.removeprefix(codecs.BOM_UTF8))
    model = request["body"].get("model")
    name = model if isinstance(model, str) else None
    return LineRequest(request["url"], name, orjson.dumps(request["body"]))


def _read_lines(file: BufferedReader, longest: int) -> Iterator[tuple[int, int, bytes | None]]:
    """Yields the number, offset and text of each line that is not blank; None if it is too long."""
    number = offset = 0
    while text := file.readline(longest + 1):
        number += 1
        if len(text) > longest:
            yield number, offset, None
            while text and not text.endswith(b"\n"):
                text = file.readline(longest)
        elif _BLANK.fullmatch(text):
            number += _skip_blank_lines(file)
        else:
            yield number, offset, text
        offset = file.tell()


def _skip_blank_lines(file: BufferedReader) -> int:
    """Passes all that are in the file's buffer at once, and returns how many they were."""
    blank = _BLANK.match(file.peek())
    return file.read(blank[0].rfind(b"\n") + 1 if blank else 0).count(b"\n")


def _parse(text: bytes | None, settings: Settings) -> Json:
    if text is None:
        message = f"it is longer than {settings.max_body_bytes} bytes (--max-body-bytes)"
        raise LineError("line_too_long", message)
    if sum(map(text.count, (b"[", b"{", b","))) > settings.max_json_values:
        limit = f"{settings.max_json_values} commas and opening brackets (--max-json-values)"
        raise LineError("line_too_long", f"it has more than {limit}")
    try:
        request = orjson.loads(text.removeprefix(codecs.BOM_UTF8))
        orjson.dumps(request)  # which allows less nesting
    except orjson.JSONDecodeError as error:
        message = f"it is not JSON in UTF-8: {error.msg}, at character {error.pos + 1}"
        raise LineError("invalid_json_line", message) from None
    except orjson.JSONEncodeError:
        raise LineError("invalid_json_line", "it is nested too deeply") from None
    if not isinstance(request, dict):
        raise LineError("invalid_json_line", "each line must be one JSON object")
    return request


def _custom_id(request: Json) -> str:
    custom_id = request.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= _LONGEST_ID:
        message = f"custom_id must be a string of 1 to {_LONGEST_ID} characters"
        raise LineError("invalid_custom_id", message, "custom_id")
    return custom_id


def _check(request: Json, urls: Collection[str]) -> None:
    url, body = request.get("url"), request.get("body")
    if request.get("method", "POST") not in ("POST", "post"):
        raise LineError("invalid_method", "method must be POST", "method")
    if not isinstance(url, str) or url not in urls:
        raise LineError("invalid_url", f"url must be {' or '.join(urls)}", "url")
    if not isinstance(body, dict):
        raise LineError("invalid_body", "body must be a JSON object", "body")
    if body.get("stream"):
        raise LineError("invalid_body", "a line of a batch cannot stream", "body.stream")


def _prefix_key(body: Json) -> bytes:
    """Checksums of pieces that each add a quarter, so that the key is short for any prompt."""
    text = orjson.dumps([body.get(name) for name in _PROMPT_FIELDS])
    sums, start = [], 0
    while start < len(text):
        end = start + max(_FIRST_PIECE, start // 4)
        sums.append(zlib.crc32(text[start:end]).to_bytes(4))
        start = end
    return b"".join(sums)


def _record(line: Line, response: Json | None, error: Json | None) -> bytes:
    record = {
        "id": f"batch_req_{uuid.uuid4().hex}",
        "custom_id": line.custom_id,
        "line": line.number,
        "response": response,
        "error": error,
    }
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)

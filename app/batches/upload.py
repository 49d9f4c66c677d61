"""Takes a multipart upload straight to the disk, so that its size costs no memory."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request

from headrace.app.batches.files import Draft, Files
from headrace.app.errors import ApiError
from headrace.app.gateway.context import CLIENT_LEFT, RequestContext
from headrace.app.storage.data_dir import storage_errors
from headrace.engine.errors import InvalidRequestError

_FORM_BYTES = 1 << 14  # for all of a form but the file's content
_LONGEST_NAME = 255  # characters


@dataclass
class Form:
    filename: str | None = None
    fields: dict[str, str] = field(default_factory=dict)


def boundary_of(request: Request) -> bytes:
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidRequestError("the body must be multipart/form-data, with file and purpose")
    return options[b"boundary"]


async def receive_upload(ctx: RequestContext, request: Request, files: Files, draft: Draft) -> Form:
    """Writes the part named `file` to `draft`, and seals it."""
    most, tenant = ctx.gateway.settings.max_upload_bytes, ctx.tenant
    message = f"The file is larger than {most} bytes (--max-upload-bytes)."
    too_large = ApiError(413, message, param="file", code="file_too_large")
    if int(request.headers.get("content-length", 0)) > most + _FORM_BYTES:
        raise too_large
    room, received = await files.quota.room(tenant), 0
    try:
        reader = _FormReader(boundary_of(request), draft)
        async for chunk in _chunks(request, ctx.gateway.settings.client_timeout):
            received += len(chunk)
            files.arriving[tenant] += len(chunk)
            if files.arriving[tenant] > room + _FORM_BYTES:
                raise files.quota.exceeded()
            with storage_errors():
                await asyncio.to_thread(reader.parser.write, chunk)
            if reader.file_bytes > most:
                raise too_large
            if received - reader.file_bytes > _FORM_BYTES:
                raise InvalidRequestError(f"the form has over {_FORM_BYTES} bytes beside its file")
    except FormParserError as error:
        raise InvalidRequestError(f"the body is not a valid multipart form: {error}") from None
    finally:
        files.arriving[tenant] -= received
    if not reader.ended:
        raise InvalidRequestError("the multipart form was cut short")
    if reader.form.filename is None:
        raise InvalidRequestError("the form has no part named file", "file")
    with storage_errors():
        await asyncio.to_thread(draft.seal)
    return reader.form


async def _chunks(request: Request, timeout: float) -> AsyncIterator[bytes]:
    """The timeout is for each chunk, since a large file may rightly take long."""
    stream = request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(stream), timeout):
            yield chunk
    except TimeoutError:
        late = f"No more of the body arrived within {timeout:g} s."
        raise ApiError(408, late, code="body_timeout", headers={"connection": "close"}) from None
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "The client left.") from None


class _FormReader:
    def __init__(self, boundary: bytes, draft: Draft) -> None:
        self.form = Form()
        self.file_bytes = 0
        self.ended = False
        self._draft = draft
        self._header = self._value = b""
        self._name = ""  # of the part being read
        self.parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._on_part_begin,
                "on_header_field": self._on_header_field,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_part_data": self._on_part_data,
                "on_end": self._on_end,
            },
        )

    def _on_part_begin(self) -> None:
        self._name = ""

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            _, options = parse_options_header(self._value)
            self._name = _text(options.get(b"name", b""))
            if self._name == "file":
                if self.form.filename is not None:
                    raise InvalidRequestError("the form has more than one file", "file")
                self.form.filename = _text(options.get(b"filename", b"upload"))[:_LONGEST_NAME]
        self._header = self._value = b""

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self.file_bytes += self._draft.file.write(data[start:end])
        else:
            fields = self.form.fields
            fields[self._name] = fields.get(self._name, "") + _text(data[start:end])

    def _on_end(self) -> None:
        self.ended = True


def _text(data: bytes) -> str:
    return data.decode(errors="replace")

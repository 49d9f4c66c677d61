"""/v1/files and /v1/batches"""

import os
from collections.abc import Iterator
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field, StrictInt, StringConstraints

from headrace.app.batches.endpoints import job_of
from headrace.app.batches.files import LONGEST_LIFETIME, no_such_file
from headrace.app.batches.lines import Json
from headrace.app.batches.records import no_such_batch
from headrace.app.batches.service import BatchService
from headrace.app.batches.upload import Form, boundary_of, receive_upload
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Authenticated, JsonRoute, Metered, Schema
from headrace.engine.errors import InvalidRequestError

router = APIRouter(route_class=JsonRoute)
upload_router = APIRouter()  # its body is not JSON, and the middleware does not read it

_SHORTEST_LIFETIME = 3600  # seconds
_CHUNK = 1 << 18  # bytes


class Expiry(Schema):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[StrictInt, Field(ge=_SHORTEST_LIFETIME, le=LONGEST_LIFETIME)]


_MetadataKey = Annotated[str, StringConstraints(max_length=64)]
_MetadataValue = Annotated[str, StringConstraints(max_length=512)]


class BatchRequest(Schema):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"]
    completion_window: Literal["24h"] = "24h"
    metadata: Annotated[dict[_MetadataKey, _MetadataValue], Field(max_length=16)] | None = None
    output_expires_after: Expiry = Expiry(seconds=LONGEST_LIFETIME)


async def _service(request: Request) -> BatchService:
    service: BatchService = request.app.state.batches
    return service


Service = Annotated[BatchService, Depends(_service)]


@upload_router.post("/v1/files")
async def upload_file(ctx: Metered, service: Service, request: Request) -> Response:
    """Store a batch's input: a multipart form with `file`, `purpose` and `expires_after`."""
    boundary_of(request)  # before the folder is made
    await service.open(create=True)
    draft = await service.files.draft()
    try:
        form = await receive_upload(ctx, request, service.files, draft)
        if form.fields.get("purpose") != "batch":
            raise InvalidRequestError("purpose must be batch: files serve nothing else", "purpose")
        lifetime = _lifetime(form)
    except BaseException:
        draft.discard()
        raise
    return JsonReply(await service.files.add(ctx.tenant, draft, form.filename or "", lifetime))


@router.get("/v1/files")
async def list_files(
    ctx: Authenticated,
    service: Service,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Response:
    """This key's files."""
    if not await service.open():
        return _page([], limit)
    files, newest_first = service.files, order == "desc"
    found = await files.page(ctx.tenant, after, limit + 1, purpose, newest_first=newest_first)
    return _page(found, limit)


@router.get("/v1/files/{file_id}")
async def get_file(ctx: Authenticated, service: Service, file_id: str) -> Response:
    """A file's name, size and expiry."""
    if not await service.open():
        raise no_such_file(file_id)
    return JsonReply(await service.files.get(ctx.tenant, file_id))


@router.get("/v1/files/{file_id}/content")
async def get_file_content(ctx: Authenticated, service: Service, file_id: str) -> Response:
    """A file's bytes."""
    if not await service.open():
        raise no_such_file(file_id)
    file = await service.files.open(ctx.tenant, file_id)
    headers = {
        "content-length": str(os.fstat(file.fileno()).st_size),
        "content-disposition": f'attachment; filename="{file_id}.jsonl"',
        "x-content-type-options": "nosniff",
    }
    return StreamingResponse(_read(file), headers=headers, media_type="application/octet-stream")


@router.delete("/v1/files/{file_id}")
async def delete_file(ctx: Authenticated, service: Service, file_id: str) -> Response:
    """Delete a file that no batch is reading."""
    if not await service.open():
        raise no_such_file(file_id)
    await service.files.delete(ctx.tenant, file_id)
    return JsonReply({"id": file_id, "object": "file", "deleted": True})


@router.post("/v1/batches")
async def create_batch(ctx: Metered, service: Service, request: BatchRequest) -> Response:
    """Answer each line of a file, in the engine's spare capacity."""
    if not await service.open():
        raise no_such_file(request.input_file_id, "input_file_id")
    chosen = request.model_dump(exclude={"output_expires_after"})
    chosen["model"] = ctx.gateway.models.find(None, job_of(request.endpoint)).name
    return JsonReply(await service.create(ctx.tenant, chosen, request.output_expires_after.seconds))


@router.get("/v1/batches")
async def list_batches(
    ctx: Authenticated,
    service: Service,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Response:
    """This key's batches, newest first."""
    found = await service.page(ctx.tenant, after, limit + 1) if await service.open() else []
    return _page(found, limit)


@router.get("/v1/batches/{batch_id}")
async def get_batch(ctx: Authenticated, service: Service, batch_id: str) -> Response:
    """A batch's status and counts."""
    if not await service.open():
        raise no_such_batch(batch_id)
    return JsonReply(await service.get(ctx.tenant, batch_id))


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(ctx: Authenticated, service: Service, batch_id: str) -> Response:
    """Stop a batch. The answers so far are kept."""
    if not await service.open():
        raise no_such_batch(batch_id)
    return JsonReply(await service.cancel(ctx.tenant, batch_id))


def _lifetime(form: Form) -> int:
    parts = {part: form.fields.get(f"expires_after[{part}]") for part in Expiry.model_fields}
    if not any(parts.values()):
        return LONGEST_LIFETIME
    try:
        return Expiry.model_validate(parts | {"seconds": int(parts["seconds"] or "")}).seconds
    except ValueError:
        span = f"{_SHORTEST_LIFETIME} to {LONGEST_LIFETIME}"
        message = f"expires_after needs the anchor created_at, and seconds from {span}"
        raise InvalidRequestError(message, "expires_after") from None


def _page(found: list[Json], limit: int) -> Response:
    """`found` has one more than `limit` if there are more."""
    data = found[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    page = {"object": "list", "data": data, "first_id": first, "last_id": last}
    return JsonReply(page | {"has_more": len(found) > limit})


def _read(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while chunk := file.read(_CHUNK):
            yield chunk

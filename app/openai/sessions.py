"""/v1/sessions: a history that the server keeps, so that a turn pays for its new tokens only."""

from dataclasses import asdict
from typing import ClassVar

from fastapi import APIRouter, Response
from pydantic import Field

from headrace.app.gateway import sessions
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Admitted, Authenticated, JsonRoute, Metered, Schema
from headrace.app.openai.completion_reply import CompletionOptions, CompletionReply
from headrace.app.openai.sampling import TokenIds
from headrace.engine.outputs import SessionInfo

router = APIRouter(route_class=JsonRoute)


class SessionRequest(Schema):
    model: str | None = None
    sink_tokens: int = 0
    window_tokens: int = 0
    eos_token_ids: TokenIds = Field(default_factory=list)


class SessionAppendRequest(Schema):
    text: str | None = None
    token_ids: TokenIds = Field(default_factory=list)


class SessionGenerateRequest(CompletionOptions):
    # The history is the prompt: text gets into it by an append.
    unhonoured: ClassVar = CompletionOptions.unhonoured | {"prompt": ("", []), "echo": (False,)}


@router.post("/v1/sessions")
async def create_session(ctx: Metered, request: SessionRequest | None = None) -> JsonReply:
    """Without `window_tokens`, the session attends to everything, up to the context length."""
    request = request or SessionRequest()
    return _describe(
        await sessions.create(
            ctx, request.model, request.sink_tokens, request.window_tokens, request.eos_token_ids
        )
    )


@router.post("/v1/sessions/{session_id}/append")
async def append_to_session(
    ctx: Admitted, session_id: str, request: SessionAppendRequest
) -> JsonReply:
    """Add `text` or `token_ids` to the history, and compute them."""
    return _describe(await sessions.append(ctx, session_id, request.text, request.token_ids))


@router.post("/v1/sessions/{session_id}/generate")
async def generate_in_session(
    ctx: Admitted, session_id: str, request: SessionGenerateRequest | None = None
) -> Response:
    """A completion of the history. What is sampled joins it."""
    request = request or SessionGenerateRequest.model_validate({})
    await sessions.check_model(ctx, session_id, request.model)
    generation, before = await sessions.generate(
        ctx, session_id, request.to_params(), priority=request.priority, streamed=request.stream
    )
    extra = {"dropped_tokens": before.dropped_tokens}
    return await CompletionReply(ctx, request, generation, extra=extra).response()


@router.get("/v1/sessions/{session_id}")
async def get_session(ctx: Authenticated, session_id: str) -> JsonReply:
    """Works on a busy session too, and does not put off its expiry."""
    return _describe(await sessions.info(ctx, session_id))


@router.delete("/v1/sessions/{session_id}")
async def delete_session(ctx: Authenticated, session_id: str) -> JsonReply:
    """Forget the history, and free its blocks."""
    await sessions.close(ctx, session_id)
    return JsonReply({"id": session_id, "object": "session.deleted", "deleted": True})


def _describe(info: SessionInfo) -> JsonReply:
    eos_token_ids = sorted(info.eos_token_ids)
    return JsonReply({"object": "session", **asdict(info), "eos_token_ids": eos_token_ids})

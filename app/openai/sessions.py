"""/v1/sessions: a history that the server keeps, so that a turn pays for its new tokens only."""

from dataclasses import asdict
from typing import TYPE_CHECKING, ClassVar

from fastapi import APIRouter, Response
from pydantic import Field

from app import sessions
from app.http.replies import JsonReply
from app.http.routing import Admitted, Authenticated, JsonRoute, Metered, Schema
from app.openai.completion_reply import CompletionOptions, CompletionReply
from app.openai.sampling import TokenIds

if TYPE_CHECKING:
    from engine.sessions import SessionInfo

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
async def create_session(call: Metered, request: SessionRequest | None = None) -> JsonReply:
    """Without `window_tokens`, the session attends to everything, up to the context length."""
    request = request or SessionRequest()
    call.gateway.check_model(request.model)
    return _describe(
        sessions.create(call, request.sink_tokens, request.window_tokens, request.eos_token_ids)
    )


@router.post("/v1/sessions/{session_id}/append")
async def append_to_session(
    call: Admitted, session_id: str, request: SessionAppendRequest
) -> JsonReply:
    """Add `text` or `token_ids` to the history, and compute them."""
    return _describe(await sessions.append(call, session_id, request.text, request.token_ids))


@router.post("/v1/sessions/{session_id}/generate")
async def generate_in_session(
    call: Admitted, session_id: str, request: SessionGenerateRequest | None = None
) -> Response:
    """A completion of the history. What is sampled joins it."""
    request = request or SessionGenerateRequest.model_validate({})
    call.gateway.check_model(request.model)
    generation, before = await sessions.generate(
        call, session_id, request.to_params(), priority=request.priority, streamed=request.stream
    )
    extra = {"dropped_tokens": before.dropped_tokens}
    return await CompletionReply(call, request, generation, extra=extra).response()


@router.get("/v1/sessions/{session_id}")
async def get_session(call: Authenticated, session_id: str) -> JsonReply:
    """Works on a busy session too, and does not put off its expiry."""
    return _describe(call.gateway.engine.sessions.info(session_id, call.tenant))


@router.delete("/v1/sessions/{session_id}")
async def delete_session(call: Authenticated, session_id: str) -> JsonReply:
    """Forget the history, and free its blocks."""
    call.gateway.engine.sessions.close(session_id, call.tenant)
    return JsonReply({"id": session_id, "object": "session.deleted", "deleted": True})


def _describe(info: "SessionInfo") -> JsonReply:
    eos_token_ids = sorted(info.eos_token_ids)
    return JsonReply({"object": "session", **asdict(info), "eos_token_ids": eos_token_ids})

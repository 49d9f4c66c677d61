"""POST /v1/responses, and GET and DELETE /v1/responses/{id}"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Annotated

import orjson
from fastapi import APIRouter, Depends, Request, Response

from app.chat.turn import begin_turn
from app.http.replies import EventStream, JsonReply, event
from app.http.routing import Admitted, Authenticated, JsonRoute
from app.openai.chat_logprobs import MANY_LOGPROBS
from app.openai.responses.request import ResponsesRequest
from app.openai.responses.store import ResponseStore
from app.openai.responses.writer import Json, ResponseWriter

router = APIRouter(route_class=JsonRoute)

_FIELDS = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}


async def _store(request: Request, call: Authenticated) -> ResponseStore:
    state = request.app.state
    if not hasattr(state, "responses"):
        state.responses = ResponseStore(call.gateway.settings.responses_store_bytes)
    store: ResponseStore = state.responses
    return store


Store = Annotated[ResponseStore, Depends(_store)]


@router.post("/v1/responses")
async def create_response(call: Admitted, store: Store, request: ResponsesRequest) -> Response:
    """Answer input items, which may continue a stored response."""
    call.gateway.check_model(request.model)
    history = request.messages()
    if previous := request.previous_response_id:
        history = [*store.get(call.tenant, previous, "previous_response_id").history, *history]
    turn = await begin_turn(
        call,
        request.conversation(history),
        request.to_params(),
        streamed=request.stream,
        priority=request.priority,
        fields=_FIELDS,
    )
    writer = ResponseWriter(call.gateway, request, turn)

    def keep() -> bytes:
        body = orjson.dumps(writer.response)
        if request.store:
            store.put(
                call.tenant, writer.response["id"], body, [*history, writer.reply.as_message()]
            )
        return body

    async def events() -> AsyncIterator[bytes]:
        yield _render(writer.begin())
        async for piece in turn:
            if rendered := _render(writer.add(piece)):
                yield rendered
        keep()
        yield _render([writer.end()])

    if request.stream:
        return EventStream(call, events(), lambda error: _render([writer.error(error)]))
    (piece,) = await turn.whole()
    if len(piece.output.logprobs or ()) > MANY_LOGPROBS:
        await asyncio.to_thread(list, writer.add(piece))
    else:
        list(writer.add(piece))
    return Response(keep(), media_type=JsonReply.media_type)


@router.get("/v1/responses/{response_id}")
async def get_response(call: Authenticated, store: Store, response_id: str) -> Response:
    """A response that this key stored."""
    return Response(store.get(call.tenant, response_id).body, media_type=JsonReply.media_type)


@router.delete("/v1/responses/{response_id}")
async def delete_response(call: Authenticated, store: Store, response_id: str) -> Response:
    """Forget a stored response."""
    store.delete(call.tenant, response_id)
    return JsonReply({"id": response_id, "object": "response", "deleted": True})


def _render(events: Iterable[Json]) -> bytes:
    return b"".join([event(data, data["type"]) for data in events])

"""POST /v1/responses, and GET and DELETE /v1/responses/{id}"""

import asyncio
from functools import partial
from typing import Annotated

import orjson
from fastapi import APIRouter, Depends, Request, Response

from headrace.app.gateway.turn import begin_turn, omission_headers
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Admitted, Authenticated, JsonRoute
from headrace.app.http.streams import typed_stream
from headrace.app.openai.chat_logprobs import MANY_LOGPROBS
from headrace.app.openai.responses.items import InputItem, join_replies
from headrace.app.openai.responses.request import ResponsesRequest
from headrace.app.openai.responses.store import History, ResponseStore, Stored
from headrace.app.openai.responses.tools import own_tools
from headrace.app.openai.responses.writer import Json, ResponseWriter

router = APIRouter(route_class=JsonRoute)

_FIELDS = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}


async def _store(request: Request, ctx: Authenticated) -> ResponseStore:
    state = request.app.state
    if not hasattr(state, "responses"):
        state.responses = ResponseStore(ctx.gateway.settings.responses_store_bytes)
    store: ResponseStore = state.responses
    return store


Store = Annotated[ResponseStore, Depends(_store)]


@router.post("/v1/responses")
async def create_response(ctx: Admitted, store: Store, request: ResponsesRequest) -> Response:
    """Answer input items, which may continue a stored response."""
    ctx.choose_model(request.model)
    said = request.messages(partial(store.item, ctx.tenant))
    brought, before = own_tools(request.brought_tools()), None
    if previous := request.previous_response_id:
        before = store.get(ctx.tenant, previous, "previous_response_id").history
    history = History(before, said, brought)
    conversation = request.conversation(history.messages(), history.tools())
    turn = await begin_turn(
        ctx,
        conversation,
        request.to_params(),
        streamed=request.stream,
        priority=request.priority,
        fields=_FIELDS,
    )
    writer = ResponseWriter(ctx, request, turn)

    def keep() -> bytes:
        body = orjson.dumps(writer.response)
        if request.store:
            output = writer.response["output"]
            items = {item["id"]: InputItem.model_validate(item).to_message() for item in output}
            after = History(before, [*said, *join_replies(items.values())], brought)
            store.put(ctx.tenant, writer.response["id"], Stored(body, after, items))
        return body

    def end() -> list[Json]:
        keep()
        return [writer.end()]

    headers = omission_headers(conversation)
    if request.stream:
        return typed_stream(ctx, turn, writer, writer.error, end, headers=headers)
    (piece,) = await turn.whole()
    if len(piece.output.logprobs or ()) > MANY_LOGPROBS:
        await asyncio.to_thread(list, writer.add(piece))
    else:
        list(writer.add(piece))
    return Response(keep(), headers=headers, media_type=JsonReply.media_type)


@router.get("/v1/responses/{response_id}")
async def get_response(ctx: Authenticated, store: Store, response_id: str) -> Response:
    """A response that this key stored."""
    return Response(store.get(ctx.tenant, response_id).body, media_type=JsonReply.media_type)


@router.delete("/v1/responses/{response_id}")
async def delete_response(ctx: Authenticated, store: Store, response_id: str) -> Response:
    """Forget a stored response."""
    store.delete(ctx.tenant, response_id)
    return JsonReply({"id": response_id, "object": "response", "deleted": True})

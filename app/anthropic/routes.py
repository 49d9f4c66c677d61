"""POST /v1/messages and /v1/messages/count_tokens"""

from collections.abc import AsyncIterator, Iterable

from fastapi import APIRouter, Response

from headrace.app.anthropic.request import CountRequest, MessagesRequest
from headrace.app.anthropic.writer import Json, MessageWriter
from headrace.app.gateway.turn import begin_turn, render_prompt
from headrace.app.http.replies import EventStream, JsonReply, event
from headrace.app.http.routing import Admitted, JsonRoute, Metered

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/messages")
async def create_message(ctx: Admitted, request: MessagesRequest) -> Response:
    """Answer a conversation, in Anthropic's shape."""
    ctx.gateway.check_model(request.model)
    turn = await begin_turn(
        ctx,
        request.conversation(),
        request.to_params(),
        streamed=request.stream,
        fields={},
        cap_output=True,  # max_tokens is required here, and agents send the largest they know
    )
    writer = MessageWriter(ctx.gateway.model_name, turn, reports_cache=request.asks_for_caching)

    async def events() -> AsyncIterator[bytes]:
        yield _render(writer.begin())
        async for piece in turn:
            if rendered := _render(writer.add(piece)):
                yield rendered

    if request.stream:
        return EventStream(ctx, events(), lambda error: _render([error.anthropic_body()]))
    (piece,) = await turn.whole()
    list(writer.add(piece))
    return JsonReply(writer.message)


@router.post("/v1/messages/count_tokens")
async def count_tokens(ctx: Metered, request: CountRequest) -> Response:
    """How many tokens the prompt of such a request has."""
    ctx.gateway.check_model(request.model)
    chat = await render_prompt(ctx.gateway, request.conversation())
    return JsonReply({"input_tokens": len(chat.prompt.token_ids)})


def _render(events: Iterable[Json]) -> bytes:
    return b"".join([event(data, data["type"]) for data in events])

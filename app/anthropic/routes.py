"""POST /v1/messages and /v1/messages/count_tokens"""

from fastapi import APIRouter, Response

from headrace.app.anthropic.request import CountRequest, MessagesRequest
from headrace.app.anthropic.writer import MessageWriter
from headrace.app.errors import ApiError
from headrace.app.gateway.turn import begin_turn, render_prompt
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Admitted, JsonRoute, Metered
from headrace.app.http.streams import typed_stream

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
    if request.stream:
        return typed_stream(ctx, turn, writer, ApiError.anthropic_body)
    (piece,) = await turn.whole()
    list(writer.add(piece))
    return JsonReply(writer.message)


@router.post("/v1/messages/count_tokens")
async def count_tokens(ctx: Metered, request: CountRequest) -> Response:
    """How many tokens the prompt of such a request has."""
    ctx.gateway.check_model(request.model)
    chat = await render_prompt(ctx.gateway, request.conversation())
    return JsonReply({"input_tokens": len(chat.prompt.token_ids)})

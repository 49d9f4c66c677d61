"""POST /v1/messages and /v1/messages/count_tokens"""

from fastapi import APIRouter, Response

from headrace.app.anthropic.request import CountRequest, MessagesRequest
from headrace.app.anthropic.writer import MessageWriter
from headrace.app.errors import ApiError
from headrace.app.gateway.turn import begin_turn, omission_headers, render_prompt
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Admitted, JsonRoute, Metered
from headrace.app.http.streams import typed_stream

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/messages")
async def create_message(ctx: Admitted, request: MessagesRequest) -> Response:
    """Answer a conversation, in Anthropic's shape."""
    await ctx.choose_model(request.model)
    conversation = request.conversation()
    turn = await begin_turn(
        ctx,
        conversation,
        request.to_params(),
        streamed=request.stream,
        fields={},
        too_long=_too_long,
    )
    writer = MessageWriter(ctx.model_name, turn, reports_cache=request.asks_for_caching)
    headers = omission_headers(conversation)
    if request.stream:
        return typed_stream(ctx, turn, writer, ApiError.anthropic_body, headers=headers)
    (piece,) = await turn.whole()
    list(writer.add(piece))
    return JsonReply(writer.message, headers=headers)


@router.post("/v1/messages/count_tokens")
async def count_tokens(ctx: Metered, request: CountRequest) -> Response:
    """How many tokens the prompt of such a request has."""
    await ctx.choose_model(request.model)
    conversation = request.conversation()
    chat = await render_prompt(ctx.model, conversation)
    count = {"input_tokens": len(chat.prompt.token_ids)}
    return JsonReply(count, headers=omission_headers(conversation))


def _too_long(tokens: int, context: int) -> ApiError:
    """In Anthropic's words, on which agents compact the conversation and try again."""
    most = min(context, tokens - 1)  # a prompt that fills the context leaves no room to reply
    message = f"prompt is too long: {tokens} tokens > {most} maximum"
    return ApiError(400, message, param="messages", code="context_length_exceeded")

"""POST /v1/chat/completions"""

from fastapi import APIRouter, Response

from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.turn import Turn, begin_turn
from headrace.app.http.routing import Admitted, JsonRoute
from headrace.app.openai.chat_reply import ChatReply
from headrace.app.openai.chat_request import ChatRequest
from headrace.engine.params import SamplingParams

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/chat/completions")
async def create_chat_completion(ctx: Admitted, request: ChatRequest) -> Response:
    """Answer a conversation, with text or with tool calls."""
    turn = await begin_chat(ctx, request)
    last = request.messages[-1].to_message()
    echoed = last.text if request.echo and last.role == "assistant" else ""
    return await ChatReply(ctx, request, turn, echoed).response()


async def begin_chat(
    ctx: RequestContext, request: ChatRequest, params: SamplingParams | None = None
) -> Turn:
    """Returns at the first token. The Python API gives `params` in place of the request's own."""
    await ctx.choose_model(request.model)
    limit = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
    return await begin_turn(
        ctx,
        request.conversation(),
        params or request.to_params(),
        streamed=request.stream,
        priority=request.priority,
        fields={} if params else {"max_tokens": limit, "logprobs": "top_logprobs"},
    )

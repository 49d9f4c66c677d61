"""POST /v1/chat/completions"""

from fastapi import APIRouter, Response

from headrace.app.gateway.turn import begin_turn
from headrace.app.http.routing import Admitted, JsonRoute
from headrace.app.openai.chat_reply import ChatReply
from headrace.app.openai.chat_request import ChatRequest

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/chat/completions")
async def create_chat_completion(ctx: Admitted, request: ChatRequest) -> Response:
    """Answer a conversation, with text or with tool calls."""
    ctx.choose_model(request.model)
    conversation = request.conversation()
    limit = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
    turn = await begin_turn(
        ctx,
        conversation,
        request.to_params(),
        streamed=request.stream,
        priority=request.priority,
        fields={"max_tokens": limit, "logprobs": "top_logprobs"},
    )
    last = conversation.messages[-1]
    echoed = last.text if request.echo and last.role == "assistant" else ""
    return await ChatReply(ctx, request, turn, echoed).response()

"""Shortens a conversation to its user's messages and the model's own summary of the rest."""

import time
from dataclasses import replace

from headrace.app.chat.conversation import Message, Thinking, ToolChoice
from headrace.app.chat.events import Reply
from headrace.app.errors import ApiError
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.turn import begin_turn
from headrace.app.openai.responses.exchange import Exchange
from headrace.app.openai.responses.listing import Json, items_of, listed, new_id
from headrace.app.openai.responses.summaries import encode_summary, is_summary
from headrace.app.openai.responses.writer import usage_of
from headrace.engine.errors import ContextLengthError

_LONGEST_SUMMARY = 2048  # tokens, or a quarter of the context if that is less
_ASK = Message(
    "user",
    [
        "Summarize this conversation for someone who must carry on with it and cannot read it. "
        "Give the goal, what was found and done, the names, values and paths that matter, and "
        "what is left to do. Write only the summary."
    ],
)


async def compact(ctx: RequestContext, exchange: Exchange) -> Json:
    """Has the model summarize a request's whole history, and returns OpenAI's compacted form."""
    request, asked = exchange.request, exchange.conversation()
    conversation = replace(asked, messages=[*asked.messages, _ASK], tool_choice=ToolChoice("none"))
    if asked.thinking == Thinking():  # a thought could use up the summary's tokens
        conversation = replace(conversation, thinking=Thinking(enabled=False))
    context = ctx.model.engine.limits.max_model_len
    most = request.max_output_tokens or min(_LONGEST_SUMMARY, context // 4)
    params = replace(request.to_params(), max_tokens=most)
    turn = await begin_turn(
        ctx, conversation, params, streamed=False, priority=request.priority, fields={}
    )
    (piece,) = await turn.whole()
    if piece.finish_reason == "length" and turn.completion_tokens < most:
        raise ContextLengthError(context, "and this input leaves no room for its summary", "input")
    if not (summary := Reply().add(piece.events).text.strip()):
        raise ApiError(500, "The model wrote no summary.", code="generation_failed")
    kept = [
        item
        for message in exchange.history.messages()
        if message.role in ("system", "user") and not is_summary(message)
        for item in items_of(message)
    ]
    kept += exchange.tool_items()
    last = {"id": new_id("cmp"), "type": "compaction", "encrypted_content": encode_summary(summary)}
    return {
        "id": new_id("resp"),
        "object": "response.compaction",
        "created_at": int(time.time()),
        "output": [*listed(kept), last],
        "usage": usage_of(turn),
    }

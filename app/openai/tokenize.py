"""POST /tokenize and /detokenize, and GET /tokenizer_info, in vLLM's shapes."""

import asyncio
from typing import Self

from fastapi import APIRouter
from pydantic import Field, model_validator

from headrace.app.gateway.turn import render_prompt
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Authenticated, JsonRoute, Metered, Schema
from headrace.app.openai.chat_request import ChatMessage, ConversationFields
from headrace.app.openai.sampling import TokenIds
from headrace.engine.errors import InvalidRequestError

router = APIRouter(route_class=JsonRoute)


class TokenizeRequest(ConversationFields):
    """With `messages`, the tokens are those that a chat request would have."""

    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] = Field(default_factory=list, fail_fast=True)
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise InvalidRequestError("give either prompt or messages", "prompt")
        if self.prompt is not None and "add_special_tokens" not in self.model_fields_set:
            self.add_special_tokens = True
        return self


class DetokenizeRequest(Schema):
    model: str | None = None
    tokens: TokenIds


@router.post("/tokenize")
async def tokenize(ctx: Metered, request: TokenizeRequest) -> JsonReply:
    """A text or a conversation as token ids."""
    await ctx.choose_model(request.model)
    model, tokenizer = ctx.model, ctx.model.engine.tokenizer
    if request.prompt is None:
        tokens = list((await render_prompt(model, request.conversation())).prompt.token_ids)
    else:
        model.check_text(len(request.prompt), "prompt", must_fit=False)
        tokens = await asyncio.to_thread(
            tokenizer.encode, request.prompt, add_special_tokens=request.add_special_tokens
        )
    pieces = None
    if request.return_token_strs:
        pieces = await asyncio.to_thread(lambda: [tokenizer.backend.id_to_token(t) for t in tokens])
    context = model.engine.limits.max_model_len
    return JsonReply(
        {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": pieces}
    )


@router.post("/detokenize")
async def detokenize(ctx: Metered, request: DetokenizeRequest) -> JsonReply:
    """Token ids as text, special tokens included."""
    await ctx.choose_model(request.model)
    engine, tokens = ctx.model.engine, request.tokens
    if tokens and not 0 <= min(tokens) <= max(tokens) < engine.info.vocab_size:
        message = f"token ids must be in the vocabulary, 0 to {engine.info.vocab_size - 1}"
        raise InvalidRequestError(message, "tokens")
    # Unlike `decode`, `decode_batch` releases the GIL.
    decode = engine.tokenizer.backend.decode_batch
    (text,) = await asyncio.to_thread(decode, [tokens], skip_special_tokens=False)
    return JsonReply({"prompt": text})


@router.get("/tokenizer_info")
async def tokenizer_info(ctx: Authenticated, model: str | None = None) -> JsonReply:
    """The special tokens, and the chat template in use."""
    ctx.name_model(model)
    if not ctx.model.loads:
        ctx.meter()
        await ctx.use_model(ctx.model)
    engine = ctx.model.engine
    pretrained = engine.tokenizer.pretrained
    roles = ("bos_token", "eos_token", "pad_token", "unk_token")
    return JsonReply(
        {
            "tokenizer_class": type(pretrained).__name__,
            **{role: getattr(pretrained, role) for role in roles},
            "model_max_length": engine.limits.max_model_len,
            "chat_template": ctx.model.chat_template.source,
        }
    )

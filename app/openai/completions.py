"""POST /v1/completions"""

import asyncio
from collections.abc import Sequence
from typing import Annotated, cast

from fastapi import APIRouter, Response
from pydantic import Field

from headrace.app.http.routing import Admitted, JsonRoute
from headrace.app.openai.completion_reply import CompletionOptions, CompletionReply
from headrace.app.openai.sampling import Texts, TokenIds

router = APIRouter(route_class=JsonRoute)


class CompletionRequest(CompletionOptions):
    prompt: str | Texts | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)]
    add_special_tokens: bool = True

    def prompts(self) -> Sequence[str | list[int]]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return cast(Sequence[str | list[int]], [self.prompt] if single else self.prompt)


@router.post("/v1/completions")
async def create_completion(ctx: Admitted, request: CompletionRequest) -> Response:
    """Continue one prompt or several, each a text or a list of token ids."""
    ctx.gateway.check_model(request.model)
    params, prompts = request.to_params(), request.prompts()
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if texts and not request.add_special_tokens:
        ctx.check(params, texts)
        encode = ctx.gateway.engine.tokenizer.encode
        prompts = await asyncio.to_thread(
            lambda: [encode(text, add_special_tokens=False) for text in texts]
        )
    generation = await ctx.submit(
        prompts, params, priority=request.priority, streamed=request.stream
    )
    return await CompletionReply(ctx, request, generation, texts=texts).response()

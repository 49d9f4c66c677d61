"""POST /v1/completions"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, cast

from fastapi import APIRouter, Response
from pydantic import Field

from headrace.app.http.routing import Admitted, JsonRoute
from headrace.app.openai.completion_reply import CompletionOptions, CompletionReply
from headrace.app.openai.infill import Infill
from headrace.app.openai.sampling import SamplingRequest, Texts, TokenIds
from headrace.engine.errors import InvalidRequestError

router = APIRouter(route_class=JsonRoute)


class CompletionRequest(CompletionOptions):
    unhonoured: ClassVar = SamplingRequest.unhonoured

    prompt: str | Texts | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)]
    suffix: str = ""
    add_special_tokens: bool = True

    def prompts(self) -> Sequence[str | list[int]]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return cast(Sequence[str | list[int]], [self.prompt] if single else self.prompt)


@router.post("/v1/completions")
async def create_completion(ctx: Admitted, request: CompletionRequest) -> Response:
    """Continue one prompt or several, each a text or a list of token ids."""
    await ctx.choose_model(request.model)
    params, prompts = request.to_params(), request.prompts()
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if suffix := request.suffix:
        if request.echo or params.truncate_prompt_tokens is not None:
            message = "suffix cannot be used with echo or truncate_prompt_tokens"
            raise InvalidRequestError(message, "suffix")
        infill, bos = Infill.of(ctx.model.engine.tokenizer), request.add_special_tokens
        ctx.check(params, prompts)
        ctx.model.check_text(len(suffix) * len(prompts), "suffix", must_fit=False)
        prompts = await asyncio.to_thread(
            lambda: [infill.prompt(prefix, suffix, add_bos=bos) for prefix in request.prompts()]
        )
        if not params.ignore_eos:
            params = replace(params, stop_token_ids=[*params.stop_token_ids, *infill.end_token_ids])
    elif texts and not request.add_special_tokens:
        ctx.check(params, texts)
        encode = ctx.model.engine.tokenizer.encode
        prompts = await asyncio.to_thread(
            lambda: [encode(text, add_special_tokens=False) for text in texts]
        )
    generation = await ctx.submit(
        prompts, params, priority=request.priority, streamed=request.stream, echo=request.echo
    )
    return await CompletionReply(ctx, request, generation, texts=texts).response()

"""POST /v1/embeddings"""

import asyncio
import base64
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, cast

import numpy as np
import orjson
from fastapi import APIRouter, Response
from pydantic import Field, StrictInt

from headrace.app.gateway.limits import check_limit
from headrace.app.gateway.served_model import ServedModel
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Admitted, JsonRoute, Schema
from headrace.app.openai.sampling import Texts, TokenIds
from headrace.engine.backends.batch import Floats
from headrace.engine.errors import ContextLengthError, GenerationError, InvalidRequestError
from headrace.engine.frontend.async_engine import AsyncEngine
from headrace.engine.frontend.generation import Generation
from headrace.engine.frontend.truncation import keep_start

router = APIRouter(route_class=JsonRoute)

Inputs = Sequence[str | list[int]]

_FOREIGN_IDS = (
    "input holds token ids, which clients make with OpenAI's tokenizer, and which mean other words "
    "to this model. Send text: in LangChain, OpenAIEmbeddings(check_embedding_ctx_length=False). "
    'If the ids are this model\'s, send "embed_token_ids": true, or start with --embed-token-ids.'
)


class EmbeddingRequest(Schema):
    unhonoured: ClassVar[dict[str, tuple[object, ...]]] = {
        "messages": ([],),
        "normalize": (True,),
        "use_activation": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "truncation_side": ("right",),
    }

    input: str | Texts | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[StrictInt, Field(ge=1)] | None = None
    truncate_prompt_tokens: Annotated[StrictInt, Field(ge=-1)] | None = None
    truncate: bool | str | None = None  # true, or NVIDIA's "END", cuts an input to the context
    add_special_tokens: bool = True
    embed_token_ids: bool = False  # says that ids in `input` are from this model's tokenizer
    priority: int = 0

    def inputs(self) -> Inputs:
        single = isinstance(self.input, str) or not self.input or isinstance(self.input[0], int)
        return cast(Inputs, [self.input] if single else self.input)


@router.post("/v1/embeddings")
async def create_embeddings(ctx: Admitted, request: EmbeddingRequest) -> Response:
    """A vector for each input, which is a text or a list of this model's token ids."""
    await ctx.choose_model(request.model, "embed")
    model, engine = ctx.model, ctx.model.engine
    if engine.info.classifier:
        message = f"{engine.info.architecture} is a classifier: use /v1/rerank, /score or /classify"
        raise InvalidRequestError(message, "model")
    _check(model, request)
    if request.truncate is None:
        request.truncate = model.settings.truncate_embeddings
    prompts = await asyncio.to_thread(_tokenize, engine, request)
    start = partial(engine.submit_embedding, prompts, param="input", adapter=ctx.adapter)
    generation = await ctx.run(start, priority=request.priority)
    await generation.results()
    return await asyncio.to_thread(_reply, ctx.model_name, generation, request)


def _check(model: ServedModel, request: EmbeddingRequest) -> None:
    inputs = request.inputs()
    check_limit(model.settings, "max_prompts", len(inputs), "inputs", "input")
    if not all(inputs):
        raise InvalidRequestError("an input must not be empty", "input")
    if not isinstance(inputs[0], str) and not (
        request.embed_token_ids or model.settings.embed_token_ids
    ):
        raise InvalidRequestError(_FOREIGN_IDS, "input")
    if request.truncate_prompt_tokens == 0:
        raise InvalidRequestError("truncate_prompt_tokens must not be 0", "truncate_prompt_tokens")
    # Not against the context: an encoder's tokenizer may fold any number of spaces into nothing.
    characters = sum(len(item) for item in inputs if isinstance(item, str))
    model.check_text(characters, "input", must_fit=False)


def _tokenize(engine: AsyncEngine, request: EmbeddingRequest) -> list[list[int]]:
    """Truncation keeps the start, and the marker that closes a text, as models were trained."""
    tokenizer, most = engine.tokenizer, request.truncate_prompt_tokens
    context = engine.limits.max_model_len
    if most == -1 or request.truncate in (True, "END"):
        most = context if most in (None, -1) else min(most or context, context)
    encode, prompts = partial(tokenizer.encode, add_special_tokens=request.add_special_tokens), []
    for index, item in enumerate(request.inputs()):
        ids = (
            encode(engine.info.default_prompt + item, param="input")
            if isinstance(item, str)
            else item
        )
        ids = keep_start(engine, ids, most)
        if len(ids) > context:
            remedy = 'Shorten it, send "truncate": true, or start with --truncate-embeddings'
            raise ContextLengthError(
                context, f"but input[{index}] has {len(ids)}. {remedy}", "input"
            )
        prompts.append(ids)
    return prompts


def _reply(model: str, generation: Generation, request: EmbeddingRequest) -> JsonReply:
    data = []
    for index, prompt in enumerate(generation.prompts):
        if prompt.embedding is None or not np.isfinite(prompt.embedding).all():
            raise GenerationError("the model's embedding was not finite")
        vector = _render(_shorten(prompt.embedding, request.dimensions), request.encoding_format)
        data.append({"object": "embedding", "index": index, "embedding": vector})
    usage = {"prompt_tokens": generation.prompt_tokens, "total_tokens": generation.prompt_tokens}
    return JsonReply({"object": "list", "data": data, "model": model, "usage": usage})


def _shorten(vector: Floats, dimensions: int | None) -> Floats:
    """The leading dimensions, scaled back to the whole's length: a unit vector stays one."""
    if (dimensions or 0) > len(vector):
        raise InvalidRequestError(f"dimensions must be at most {len(vector)} here", "dimensions")
    kept = vector[:dimensions]
    if len(kept) == len(vector) or not kept.any():
        return kept
    return kept * np.float32(np.linalg.norm(vector) / np.linalg.norm(kept))


def _render(vector: Floats, encoding: str) -> Any:
    if encoding == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    # From the array, numbers get float32's few digits; from a list, twice as many.
    return orjson.Fragment(orjson.dumps(vector.copy(), option=orjson.OPT_SERIALIZE_NUMPY))

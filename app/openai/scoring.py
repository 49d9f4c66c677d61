"""Reranking in Cohere's shape, and scores and classes in vLLM's."""

import asyncio
import time
from collections.abc import Sequence, Sized
from functools import partial
from typing import Annotated, Any, ClassVar, cast

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field, StrictInt

from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.limits import check_limit
from headrace.app.gateway.served_model import ServedModel
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Admitted, JsonRoute, Schema
from headrace.app.openai.sampling import Texts, TokenIds
from headrace.engine.errors import InvalidRequestError
from headrace.engine.frontend import scoring
from headrace.engine.frontend.generation import Generation

router = APIRouter(route_class=JsonRoute)

_ACTIVATION = AliasChoices("use_activation", "activation")
_QUERIES = AliasChoices("queries", "text_1", "data_1")
_DOCUMENTS = AliasChoices("documents", "text_2", "data_2", "items")


class ScoringRequest(Schema):
    unhonoured: ClassVar[dict[str, tuple[object, ...]]] = {
        "truncation_side": ("right",),
        "max_chunks_per_doc": (1,),
        "add_special_tokens": (True,),
        "messages": ([],),
    }

    model: str | None = None
    use_activation: bool = Field(True, validation_alias=_ACTIVATION)
    truncate_prompt_tokens: Annotated[StrictInt, Field(ge=-1)] | None = None
    priority: int = 0


class PairRequest(ScoringRequest):
    max_tokens_per_doc: Annotated[StrictInt, Field(ge=1)] | None = None


class ScoreRequest(PairRequest):
    queries: str | Texts = Field(validation_alias=_QUERIES)
    documents: str | Texts = Field(validation_alias=_DOCUMENTS)


class RerankRequest(PairRequest):
    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[list[str | dict[str, Any]], Field(fail_fast=True)]
    top_n: Annotated[StrictInt, Field(ge=0)] = 0
    rank_fields: Texts = Field(["text"], min_length=1, max_length=64)
    return_documents: bool = True
    # Cohere's clients count on a long document being cut.
    truncate_prompt_tokens: Annotated[StrictInt, Field(ge=-1)] | None = -1

    def texts(self) -> list[str]:
        return [self._text(index, document) for index, document in enumerate(self.documents)]

    def _text(self, index: int, document: str | dict[str, Any]) -> str:
        if isinstance(document, str):
            return document
        names = dict.fromkeys(self.rank_fields)
        for name in names:
            if not isinstance(document.get(name), str):
                param = f"documents[{index}]"
                raise InvalidRequestError(f"{param} has no text in the field {name!r}", param)
        return "\n".join(document[name] for name in names)


class ClassifyRequest(ScoringRequest):
    input: str | Texts | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)]

    def inputs(self) -> list[str | list[int]]:
        single = isinstance(self.input, str) or not self.input or isinstance(self.input[0], int)
        return cast(list[str | list[int]], [self.input] if single else self.input)


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(ctx: Admitted, request: RerankRequest) -> Response:
    """The documents by their relevance to the query, best first."""
    texts = request.texts()
    scores, generation = await _score(ctx, request, [request.query], texts)
    ranking = sorted(range(len(texts)), key=lambda index: -scores[index])
    results = []
    for index in ranking[: request.top_n or None]:
        result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
        if request.return_documents:
            given = request.documents[index]
            result["document"] = {"text": texts[index]} | (given if isinstance(given, dict) else {})
        results.append(result)
    return _reply(ctx, "rerank", generation, results=results)


@router.post("/score")
@router.post("/v1/score")
async def score(ctx: Admitted, request: ScoreRequest) -> Response:
    """A score for each pair of a query and a document."""
    queries, documents = (
        [given] if isinstance(given, str) else given
        for given in (request.queries, request.documents)
    )
    scores, generation = await _score(ctx, request, queries, documents)
    data = [{"index": i, "object": "score", "score": value} for i, value in enumerate(scores)]
    return _reply(ctx, "score", generation, object="list", data=data)


@router.post("/classify")
@router.post("/v1/classify")
async def classify(ctx: Admitted, request: ClassifyRequest) -> Response:
    """Each input's likeliest label, and the probability of every label."""
    await ctx.choose_model(request.model, "classify")
    engine, inputs = ctx.model.engine, request.inputs()
    _check(ctx.model, request, "input", len(inputs), inputs)
    most = request.truncate_prompt_tokens
    prompts = await asyncio.to_thread(scoring.text_prompts, engine, inputs, most)
    generation = await _run(ctx, request, "input", prompts)
    info, labels = engine.info, scoring.classifier_of(engine.info).labels
    rows = scoring.class_probabilities(info, generation, request.use_activation)
    data = [
        {"index": i, "label": labels[row.index(max(row))], "probs": row, "num_classes": len(row)}
        for i, row in enumerate(rows)
    ]
    return _reply(ctx, "classify", generation, object="list", data=data)


async def _score(
    ctx: RequestContext, request: PairRequest, queries: list[str], documents: list[str]
) -> tuple[list[float], Generation]:
    await ctx.choose_model(request.model, "score")
    engine = ctx.model.engine
    _check(ctx.model, request, "documents", len(documents), queries + documents)
    pairs = scoring.make_pairs(queries, documents)
    cuts = request.truncate_prompt_tokens, request.max_tokens_per_doc
    template = ctx.model.chat_template.source if ctx.model.settings.chat_template else None
    prompts = await asyncio.to_thread(scoring.pair_prompts, engine, pairs, *cuts, template)
    generation = await _run(ctx, request, "documents", prompts)
    scores = await asyncio.to_thread(
        scoring.pair_scores, engine.info, pairs, generation, use_activation=request.use_activation
    )
    return scores, generation


def _check(
    model: ServedModel, request: ScoringRequest, param: str, count: int, texts: Sequence[Sized]
) -> None:
    check_limit(model.settings, "max_prompts", count, "inputs", param)
    model.check_text(sum(map(len, texts)), param, must_fit=False)


async def _run(
    ctx: RequestContext, request: ScoringRequest, param: str, prompts: list[list[int]]
) -> Generation:
    start = partial(ctx.model.engine.submit_embedding, prompts, param=param, adapter=ctx.adapter)
    generation = await ctx.run(start, priority=request.priority)
    await generation.results()
    return generation


def _reply(ctx: RequestContext, kind: str, generation: Generation, **fields: Any) -> JsonReply:
    tokens = generation.prompt_tokens
    head = {"id": f"{kind}-{ctx.id}", "created": int(time.time()), "model": ctx.model_name}
    return JsonReply(head | fields | {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}})

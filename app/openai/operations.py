"""The work of each route that can be called without HTTP, as a function from request to reply."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import Response

from headrace.app.gateway.context import RequestContext
from headrace.app.http.routing import Schema
from headrace.app.openai import chat, completions, embeddings, scoring
from headrace.app.openai.chat_request import ChatRequest
from headrace.app.openai.responses.request import ResponsesRequest
from headrace.app.openai.responses.service import ResponseService


class Operation(NamedTuple):
    schema: type[Schema]
    answer: Callable[[RequestContext, Any], Awaitable[Response]]  # takes an instance of `schema`


def operations(responses: ResponseService) -> dict[str, Operation]:
    """Returns the operations by the path under which HTTP serves them."""
    return {
        "/v1/chat/completions": Operation(ChatRequest, chat.create_chat_completion),
        "/v1/completions": Operation(completions.CompletionRequest, completions.create_completion),
        "/v1/responses": Operation(ResponsesRequest, responses.create),
        "/v1/embeddings": Operation(embeddings.EmbeddingRequest, embeddings.create_embeddings),
        "/v1/rerank": Operation(scoring.RerankRequest, scoring.rerank),
        "/v1/score": Operation(scoring.ScoreRequest, scoring.score),
    }

"""Answers a line with the function that answers it over HTTP, as background work."""

import asyncio

import orjson

from headrace.app.batches.lines import Answer, Line, LineRequest, Usage
from headrace.app.batches.weights import CheckpointDigest
from headrace.app.gateway.background import BackgroundContext
from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.keys import Key
from headrace.app.gateway.served_model import Job
from headrace.app.http.routing import read_request
from headrace.app.openai.operations import operations
from headrace.app.openai.responses.service import ResponseService

URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/score",
)

_JOBS: dict[str, Job] = {"/v1/embeddings": "embed", "/v1/rerank": "score", "/v1/score": "score"}
_LARGE_REPLY = 1 << 16  # bytes; a larger one is read off the event loop


def job_of(url: str) -> Job:
    return _JOBS.get(url, "generate")


class Endpoints:
    def __init__(self, gateway: Gateway, responses: ResponseService) -> None:
        self.gateway = gateway
        self.digests = {model: CheckpointDigest(model) for model in gateway.models}
        self._operations = operations(responses)

    async def wait_for_model(self, key: Key, request: LineRequest) -> None:
        """Returns once a line's model has been loaded, if there is such a model."""
        if request.model and not self.gateway.models.named(request.model):
            return
        ctx = BackgroundContext(self.gateway, key, "batch", request.url, asyncio.Event())
        try:
            await ctx.choose_model(request.model, job_of(request.url))
        finally:
            ctx.release()

    async def answer(
        self, key: Key, line: Line, request: LineRequest, accepted: asyncio.Event
    ) -> Answer:
        """Raises an `ApiError` if the line is not to blame, and should be tried again.

        `accepted` is set once its tokens count against the key's quota.
        """
        operation = self._operations[request.url]
        with BackgroundContext(self.gateway, key, "batch", request.url, accepted) as ctx:
            ctx.quiet = True  # a batch logs when it starts and ends
            try:
                ctx.meter()
                parsed = await read_request(operation.schema, request.body, self.gateway.settings)
                response = await operation.answer(ctx, parsed)
                ctx.status, reply = response.status_code, bytes(response.body)
            except Exception as error:
                reply = orjson.dumps(ctx.blame(error).openai_body())
        large = len(reply) > _LARGE_REPLY
        usage = await asyncio.to_thread(_usage, reply) if large else _usage(reply)
        return Answer.of_response(line, ctx.status, ctx.id, reply)._replace(usage=usage)


def _usage(reply: bytes) -> Usage:
    """The Responses API has names of its own for the same counts."""
    usage = orjson.loads(reply).get("usage") or {}
    inputs = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    outputs = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    return Usage(
        usage.get("prompt_tokens") or usage.get("input_tokens") or 0,
        inputs.get("cached_tokens") or 0,
        usage.get("completion_tokens") or usage.get("output_tokens") or 0,
        outputs.get("reasoning_tokens") or 0,
    )

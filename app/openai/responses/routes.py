"""The routes under /v1/responses."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from headrace.app.gateway.turn import omission_headers, render_prompt
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Admitted, Authenticated, JsonRoute, Metered
from headrace.app.openai.responses.compaction import compact
from headrace.app.openai.responses.listing import PagingQuery, page_of
from headrace.app.openai.responses.request import ResponsesRequest
from headrace.app.openai.responses.service import ResponseService

router = APIRouter(route_class=JsonRoute)


async def _service(request: Request) -> ResponseService:
    service: ResponseService = request.app.state.responses
    return service


Service = Annotated[ResponseService, Depends(_service)]


@router.post("/v1/responses")
async def create_response(ctx: Admitted, service: Service, request: ResponsesRequest) -> Response:
    """Answer input items, which may continue a stored response."""
    return await service.create(ctx, request)


@router.post("/v1/responses/compact")
async def compact_response(ctx: Admitted, service: Service, request: ResponsesRequest) -> Response:
    """Shorten a conversation to input items that the next request can begin with."""
    return JsonReply(await compact(ctx, await service.look_up(ctx, request)))


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(ctx: Metered, service: Service, request: ResponsesRequest) -> Response:
    """How many tokens the prompt of such a request has."""
    conversation = (await service.look_up(ctx, request)).conversation()
    chat = await render_prompt(ctx.model, conversation)
    count = {"object": "response.input_tokens", "input_tokens": len(chat.prompt.token_ids)}
    return JsonReply(count, headers=omission_headers(conversation))


@router.get("/v1/responses/{response_id}")
async def get_response(
    ctx: Authenticated,
    service: Service,
    response_id: str,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1, lt=1 << 62)] = -1,
) -> Response:
    """A response that this key stored, or the rest of a background response's stream."""
    if stream:
        return await service.background.stream(ctx, response_id, starting_after)
    body = await service.store.body(ctx.tenant, response_id)
    return Response(body, media_type=JsonReply.media_type)


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(
    ctx: Authenticated, service: Service, response_id: str, paging: PagingQuery
) -> Response:
    """A page of the items that a stored response was given."""
    return JsonReply(page_of(await service.input_items(ctx.tenant, response_id), paging))


@router.post("/v1/responses/{response_id}/cancel")
async def cancel_response(ctx: Authenticated, service: Service, response_id: str) -> Response:
    """Stop a background response. One that has ended is returned as it is."""
    body = await service.background.cancel(ctx.tenant, response_id)
    return Response(body, media_type=JsonReply.media_type)


@router.delete("/v1/responses/{response_id}")
async def delete_response(ctx: Authenticated, service: Service, response_id: str) -> Response:
    """Forget a stored response."""
    await service.store.delete(ctx.tenant, response_id)
    service.background.interrupt(ctx.tenant, response_id)
    return JsonReply({"id": response_id, "object": "response", "deleted": True})

"""The routes under /v1/responses."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Admitted, Authenticated, JsonRoute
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


@router.get("/v1/responses/{response_id}")
async def get_response(ctx: Authenticated, service: Service, response_id: str) -> Response:
    """A response that this key stored."""
    stored = await service.store.get(ctx.tenant, response_id)
    return Response(stored.body, media_type=JsonReply.media_type)


@router.delete("/v1/responses/{response_id}")
async def delete_response(ctx: Authenticated, service: Service, response_id: str) -> Response:
    """Forget a stored response."""
    await service.store.delete(ctx.tenant, response_id)
    return JsonReply({"id": response_id, "object": "response", "deleted": True})

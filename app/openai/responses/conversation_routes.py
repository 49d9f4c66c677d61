"""The routes under /v1/conversations."""

from typing import Annotated

import orjson
from fastapi import APIRouter, Response
from pydantic import Field, StringConstraints

from headrace.app.chat.fields import Many
from headrace.app.gateway.context import RequestContext
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Authenticated, JsonRoute, Metered, Schema
from headrace.app.openai.responses.items import InputItem
from headrace.app.openai.responses.listing import Json, PagingQuery, item_list
from headrace.app.openai.responses.routes import Service
from headrace.app.openai.responses.schema import ROW_BYTES
from headrace.app.openai.responses.service import ResponseService

router = APIRouter(route_class=JsonRoute, prefix="/v1/conversations")

_Key = Annotated[str, StringConstraints(max_length=64)]
_Value = Annotated[str, StringConstraints(max_length=512)]


class ConversationUpdate(Schema):
    metadata: dict[_Key, _Value] = Field(default_factory=dict, max_length=16)


class NewConversation(ConversationUpdate):
    items: Many[InputItem] = Field(default_factory=list)


class NewItems(Schema):
    items: Many[InputItem]


@router.post("")
async def create_conversation(
    ctx: Metered, service: Service, request: NewConversation | None = None
) -> Response:
    """Start a conversation, which responses can then read and add to."""
    request = request or NewConversation()
    items = await _accepted(ctx, service, request.items)
    return JsonReply(await service.conversations.create(ctx.tenant, request.metadata, items))


@router.get("/{name}")
async def get_conversation(ctx: Authenticated, service: Service, name: str) -> Response:
    """A conversation's metadata."""
    return JsonReply(await service.conversations.get(ctx.tenant, name))


@router.post("/{name}")
async def update_conversation(
    ctx: Metered, service: Service, name: str, request: ConversationUpdate
) -> Response:
    """Replace a conversation's metadata."""
    await service.quota.check(ctx.tenant)
    return JsonReply(await service.conversations.set_metadata(ctx.tenant, name, request.metadata))


@router.delete("/{name}")
async def delete_conversation(ctx: Authenticated, service: Service, name: str) -> Response:
    """Delete a conversation and its items."""
    await service.conversations.delete(ctx.tenant, name)
    return JsonReply({"id": name, "object": "conversation.deleted", "deleted": True})


@router.post("/{name}/items")
async def add_items(ctx: Metered, service: Service, name: str, request: NewItems) -> Response:
    """Add items to the end of a conversation."""
    items = await _accepted(ctx, service, request.items)
    return JsonReply(item_list(await service.conversations.add(ctx.tenant, name, items)))


@router.get("/{name}/items")
async def list_items(
    ctx: Authenticated, service: Service, name: str, paging: PagingQuery
) -> Response:
    """A page of a conversation's items."""
    return JsonReply(await service.conversations.page(ctx.tenant, name, paging))


@router.get("/{name}/items/{item_id}")
async def get_item(ctx: Authenticated, service: Service, name: str, item_id: str) -> Response:
    """One item of a conversation."""
    return JsonReply(await service.conversations.item(ctx.tenant, name, item_id))


@router.delete("/{name}/items/{item_id}")
async def delete_item(ctx: Authenticated, service: Service, name: str, item_id: str) -> Response:
    """Take an item out of a conversation."""
    return JsonReply(await service.conversations.delete_item(ctx.tenant, name, item_id))


async def _accepted(
    ctx: RequestContext, service: ResponseService, given: list[InputItem]
) -> list[Json]:
    """Returns the items to store, once it is clear that a model can read them and that they fit."""
    _, items = await service.read_input(ctx.tenant, given)
    size = len(orjson.dumps(items)) + ROW_BYTES * (len(items) + 1)
    await service.quota.check(ctx.tenant, size)
    return items

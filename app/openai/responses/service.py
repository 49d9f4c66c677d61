"""Answers Responses requests, and owns what they store."""

import asyncio
from collections.abc import Sequence
from sqlite3 import Connection

import orjson
from fastapi import Response

from headrace.app.chat.conversation import Message
from headrace.app.errors import ApiError
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.turn import omission_headers
from headrace.app.http.replies import JsonReply
from headrace.app.http.streams import typed_stream
from headrace.app.openai.responses.background import BackgroundResponses
from headrace.app.openai.responses.conversations import Conversations
from headrace.app.openai.responses.exchange import Exchange
from headrace.app.openai.responses.history import History
from headrace.app.openai.responses.items import InputItem, join_replies, messages_of
from headrace.app.openai.responses.jobs import Jobs
from headrace.app.openai.responses.listing import Json, items_of, listed
from headrace.app.openai.responses.request import ResponsesRequest
from headrace.app.openai.responses.schema import FORMAT, MESSAGES
from headrace.app.openai.responses.store import ResponseStore
from headrace.app.openai.responses.tools import own_tools
from headrace.app.openai.responses.writer import ResponseWriter, blank_response
from headrace.app.storage.data_dir import DataDir
from headrace.app.storage.database import Database, transaction
from headrace.app.storage.quota import StorageQuota
from headrace.engine.errors import InvalidRequestError


class ResponseService:
    def __init__(self, gateway: Gateway, folder: DataDir, quota: StorageQuota) -> None:
        self.database = Database(folder, FORMAT)
        self.quota = quota
        self.store = ResponseStore(self.database, gateway.settings.responses_store_bytes)
        self.conversations = Conversations(self.database)
        self.background = BackgroundResponses(gateway, Jobs(self.database), quota)
        self._most_bytes = gateway.settings.max_body_bytes
        quota.meters.append(self._used)

    async def keep_house(self) -> None:
        """Takes up unfinished background responses, and saves what could not be saved."""
        if self.database.exists():
            await self.background.keep_house()
        await self.store.flush()

    async def close(self) -> None:
        await self.store.flush()
        await self.database.close()

    async def create(self, ctx: RequestContext, request: ResponsesRequest) -> Response:
        """Answers input items, which may continue a stored response or a conversation."""
        if request.background or (request.store and "store" in request.model_fields_set):
            self.database.folder.check_enabled()
        request.store = request.store and self.database.folder.enabled
        exchange = await self.look_up(ctx, request, loads=not request.background)
        if request.background:
            if ctx.protocol == "batch":
                raise InvalidRequestError("a batch already runs in the background", "background")
            return await self.background.create(ctx, exchange)
        if request.conversation_id:
            await self.quota.check(ctx.tenant, len(orjson.dumps(exchange.items)))
        conversation, response = exchange.conversation(), blank_response(ctx.model_name, request)
        turn = await exchange.begin(ctx, conversation)
        writer = ResponseWriter(ctx, request, response, turn)
        headers = omission_headers(conversation)

        async def end() -> list[Json]:
            await self._keep(ctx.tenant, exchange, response)
            return [writer.end()]

        if request.stream:
            return typed_stream(ctx, turn, writer, writer.error, end, headers=headers)
        await writer.add_whole()
        await self._keep(ctx.tenant, exchange, response)
        return JsonReply(response, headers=headers)

    async def look_up(
        self, ctx: RequestContext, request: ResponsesRequest, *, loads: bool = True
    ) -> Exchange:
        """Finds a request's model, which it `loads`, and all the stored turns that it refers to."""
        ctx.name_model(request.model)
        if loads:
            await ctx.use_model(ctx.model)
        said, items = await self.read_input(ctx.tenant, request.items())
        before = None
        if previous := request.previous_response_id:
            stored = await self.store.get(ctx.tenant, previous, "previous_response_id")
            if (status := orjson.loads(stored.body).get("status")) in ("queued", "in_progress"):
                message = f"the response {previous} cannot be continued yet: it is {status}"
                raise InvalidRequestError(message, "previous_response_id")
            before = stored.history
        elif (name := request.conversation_id) is not None:
            earlier = await self.conversations.read(ctx.tenant, name, self._most_bytes)
            before = await asyncio.to_thread(_history_of, earlier)
        return Exchange(request, History(before, said, own_tools(request.brought_tools())), items)

    async def read_input(
        self, tenant: str, given: Sequence[InputItem]
    ) -> tuple[list[Message], list[Json]]:
        """Returns what input items say, and the items as they are listed back."""
        ids = [item.id or "" for item in given if item.type == "item_reference"]
        found = await self.store.items(tenant, ids) if ids else {}
        if missing := [item_id for item_id in ids if item_id not in found]:
            message = (
                f"No item {missing[0]!r} is stored for this key. It may have expired, or `store` "
                "was false; send the item itself."
            )
            raise ApiError(404, message, param="input", code="item_not_found")
        # A short body can name one long item thousands of times.
        sizes = {item_id: len(MESSAGES.dump_json([found[item_id]])) for item_id in set(ids)}
        if sum(sizes[item_id] for item_id in ids) > self._most_bytes:
            limit = f"{self._most_bytes} bytes (--max-body-bytes)"
            raise InvalidRequestError(f"the items referred to have more than {limit}", "input")
        messages = messages_of(given, found.__getitem__)
        whole = (
            next(items_of(found[item.id or ""])) | {"id": item.id}
            if item.type == "item_reference"
            else item.given
            for item in given
        )
        return messages, listed(whole)

    async def input_items(self, tenant: str, response_id: str) -> list[Json]:
        stored = await self.store.get(tenant, response_id)
        if stored.input is not None:
            return list(orjson.loads(stored.input))
        # Version 1 kept only the messages. Paging needs the same ids at every call.
        messages = stored.history.own_messages
        said = messages[: len(messages) - len(join_replies(stored.items.values()))]
        items = (item for message in said for item in items_of(message))
        return listed(item | {"id": f"item_{response_id}_{n}"} for n, item in enumerate(items))

    async def _keep(self, tenant: str, exchange: Exchange, response: Json) -> None:
        if name := exchange.request.conversation_id:
            await self.conversations.add_turn(tenant, name, [*exchange.items, *response["output"]])
        if exchange.request.store:
            stored = exchange.to_stored(response)
            response["store"] = await self.store.put(tenant, response["id"], stored)

    async def _used(self, tenant: str) -> int:
        return await self._count(tenant) if self.database.exists() else 0

    @transaction
    def _count(self, db: Connection, tenant: str) -> int:
        row = db.execute("SELECT bytes FROM usage WHERE tenant = ? AND pinned", [tenant]).fetchone()
        requests = "SELECT total(length(request)) FROM jobs WHERE tenant = ?"
        return int((row[0] if row else 0) + db.execute(requests, [tenant]).fetchone()[0])


def _history_of(stored: list[Json]) -> History:
    """Reads a conversation's items, in which no reference is left."""
    items = list(map(InputItem.model_validate, stored))
    tools = own_tools([tool for item in items for tool in item.tools])
    return History(None, messages_of(items, dict[str, Message]().__getitem__), tools)

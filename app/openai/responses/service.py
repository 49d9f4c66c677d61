"""Answers Responses requests, and owns what they store."""

import asyncio
from collections.abc import Callable
from functools import partial

import orjson
from fastapi import Response

from headrace.app.chat.conversation import Message
from headrace.app.errors import ApiError
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.turn import begin_turn, omission_headers
from headrace.app.http.replies import JsonReply
from headrace.app.http.streams import typed_stream
from headrace.app.openai.chat_logprobs import MANY_LOGPROBS
from headrace.app.openai.responses.history import History
from headrace.app.openai.responses.items import InputItem, join_replies
from headrace.app.openai.responses.request import ResponsesRequest
from headrace.app.openai.responses.schema import FORMAT
from headrace.app.openai.responses.store import ResponseStore, Stored
from headrace.app.openai.responses.tools import own_tools
from headrace.app.openai.responses.writer import Json, ResponseWriter
from headrace.app.storage.data_dir import DataDir
from headrace.app.storage.database import Database
from headrace.app.storage.quota import StorageQuota

_FIELDS = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}


class ResponseService:
    def __init__(self, gateway: Gateway, folder: DataDir, quota: StorageQuota) -> None:
        self.database = Database(folder, FORMAT)
        self.store = ResponseStore(self.database, gateway.settings.responses_store_bytes)

    async def keep_house(self) -> None:
        """Does what is due: checks the file at first, and saves what could not be saved."""
        if self.database.exists():
            await self.database.open()
        await self.store.flush()

    async def close(self) -> None:
        await self.store.flush()
        await self.database.close()

    async def create(self, ctx: RequestContext, request: ResponsesRequest) -> Response:
        """Answers input items, which may continue a stored response."""
        ctx.choose_model(request.model)
        if "store" not in request.model_fields_set:
            request.store = self.database.folder.enabled
        elif request.store:
            self.database.folder.check_enabled()
        said = request.messages(await self._referred_items(ctx.tenant, request))
        brought, before = own_tools(request.brought_tools()), None
        if previous := request.previous_response_id:
            before = (await self.store.get(ctx.tenant, previous, "previous_response_id")).history
        history = History(before, said, brought)
        conversation = request.conversation(history.messages(), history.tools())
        turn = await begin_turn(
            ctx,
            conversation,
            request.to_params(),
            streamed=request.stream,
            priority=request.priority,
            fields=_FIELDS,
        )
        writer = ResponseWriter(ctx, request, turn)

        async def keep() -> bytes:
            body = orjson.dumps(writer.response)
            if request.store:
                output = writer.response["output"]
                items = {item["id"]: InputItem.model_validate(item).to_message() for item in output}
                after = History(before, [*said, *join_replies(items.values())], brought)
                if not await self.store.put(
                    ctx.tenant, writer.response["id"], Stored(body, after, items)
                ):
                    writer.response["store"] = False
                    return orjson.dumps(writer.response)
            return body

        async def end() -> list[Json]:
            await keep()
            return [writer.end()]

        headers = omission_headers(conversation)
        if request.stream:
            return typed_stream(ctx, turn, writer, writer.error, end, headers=headers)
        (piece,) = await turn.whole()
        if len(piece.output.logprobs or ()) > MANY_LOGPROBS:
            await asyncio.to_thread(list, writer.add(piece))
        else:
            list(writer.add(piece))
        return Response(await keep(), headers=headers, media_type=JsonReply.media_type)

    async def _referred_items(
        self, tenant: str, request: ResponsesRequest
    ) -> Callable[[str], Message]:
        given = [] if isinstance(request.input, str) else request.input
        ids = [item.id or "" for item in given if item.type == "item_reference"]
        return partial(_look_up, await self.store.items(tenant, ids) if ids else {})


def _look_up(items: dict[str, Message], item_id: str) -> Message:
    if item_id not in items:
        message = (
            f"No item {item_id!r} is stored for this key. It may have expired, or `store` was "
            "false; send the item itself."
        )
        raise ApiError(404, message, param="input", code="item_not_found")
    return items[item_id]

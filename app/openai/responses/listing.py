"""Input items as the API lists them back: each with an id, a status and typed parts."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

from fastapi import Query
from pydantic import BaseModel, Field

from headrace.app.chat.conversation import Message, Part
from headrace.app.errors import ApiError

Json = dict[str, Any]

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "compaction": "cmp"}


class Paging(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


PagingQuery = Annotated[Paging, Query()]


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def new_item_id(item: Json) -> str:
    return new_id(_ID_PREFIXES.get(item["type"], "item"))


def listed(given: Iterable[Json]) -> list[Json]:
    """Completes items that have been validated. Each keeps its id, unless an earlier has it."""
    items: dict[str, Json] = {}
    for fields in given:
        item = {"type": "message", "status": "completed", **_without_nulls(fields)}
        if item["type"] == "message":
            item["content"] = _typed_parts(item["content"], item["role"])
        elif item["type"] == "reasoning":
            item.setdefault("summary", [])
        elif item["type"].endswith("_output") and isinstance(item.get("output"), list):
            item["output"] = [_with_detail(part) for part in item["output"]]
        if not (isinstance(name := item.get("id"), str) and name) or name in items:
            item["id"] = new_item_id(item)
        items[item["id"]] = item
    return list(items.values())


def items_of(message: Message) -> Iterator[Json]:
    """Yields items that mean this message, for when those that it came from are not at hand."""
    parts = list(map(_part, message.parts))
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.call_id, "output": parts}
        return
    if message.reasoning:
        thought = {"type": "reasoning_text", "text": message.reasoning}
        yield {"type": "reasoning", "content": [thought]}
    if parts or not (message.reasoning or message.calls):
        yield {"role": message.role, "content": parts}
    for call in message.calls:
        named = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        yield {"type": "function_call", **named}


def page_of(items: Sequence[Json], paging: Paging) -> Json:
    """Cuts a page from all the items, oldest first."""
    ordered, start = items if paging.order == "asc" else items[::-1], 0
    if paging.after is not None:
        ids = [item["id"] for item in ordered]
        if paging.after not in ids:
            raise no_such_item(paging.after, "after")
        start = ids.index(paging.after) + 1
    end = start + paging.limit
    return item_list(ordered[start:end], has_more=end < len(ordered))


def item_list(data: Sequence[Json], *, has_more: bool = False) -> Json:
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    ends = {"first_id": first, "last_id": last}
    return {"object": "list", "data": data, **ends, "has_more": has_more}


def no_such_item(item_id: str, param: str | None = None) -> ApiError:
    return ApiError(404, f"There is no item {item_id!r} here.", param=param, code="item_not_found")


def _typed_parts(content: str | list[Json], role: str) -> list[Json]:
    parts = []
    for given in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        part = _with_detail(_without_nulls(given))
        if part["type"] in ("text", "input_text", "output_text"):
            said = role == "assistant"
            part["type"] = "output_text" if said else "input_text"
            part = {"annotations": [], **part} if said else part
        parts.append(part)
    return parts


def _with_detail(part: Any) -> Any:
    is_image = isinstance(part, dict) and part.get("type") == "input_image"
    return part | {"detail": part.get("detail") or "auto"} if is_image else part


def _part(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    return {"type": "input_image", "image_url": part.url, "detail": part.detail}


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}

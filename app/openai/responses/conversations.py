"""Each key's conversations: lists of items, which responses read and add to."""

import time
from collections.abc import Sequence
from sqlite3 import Connection, Row

import orjson

from headrace.app.errors import ApiError
from headrace.app.openai.responses.listing import (
    Json,
    Paging,
    item_list,
    new_id,
    new_item_id,
    no_such_item,
)
from headrace.app.openai.responses.schema import insert, update, verified
from headrace.app.storage.database import Database, transaction

_ITEMS = "conversation_items"


class Conversations:
    """Every method takes the key's name, and raises a 404 for another key's conversation."""

    def __init__(self, database: Database) -> None:
        self.database = database

    @transaction
    def create(self, db: Connection, tenant: str, metadata: Json, items: Sequence[Json]) -> Json:
        name, now = new_id("conv"), int(time.time())
        body = {"id": name, "object": "conversation", "created_at": now, "metadata": metadata}
        insert(db, "conversations", id=name, tenant=tenant, body=orjson.dumps(body))
        append_items(db, tenant, name, items)
        return body

    @transaction
    def get(self, db: Connection, tenant: str, name: str) -> Json:
        return _body("conversations", _find(db, tenant, name))

    @transaction
    def set_metadata(self, db: Connection, tenant: str, name: str, metadata: Json) -> Json:
        row = _find(db, tenant, name)
        body = _body("conversations", row) | {"metadata": metadata}
        update(db, "conversations", row, body=orjson.dumps(body))
        return body

    @transaction
    def delete(self, db: Connection, tenant: str, name: str) -> None:
        _find(db, tenant, name)
        db.execute("DELETE FROM conversations WHERE id = ?", [name])
        db.execute(f"DELETE FROM {_ITEMS} WHERE conversation = ?", [name])

    @transaction
    def add(self, db: Connection, tenant: str, name: str, items: Sequence[Json]) -> list[Json]:
        _find(db, tenant, name)
        return append_items(db, tenant, name, items)

    @transaction
    def add_turn(self, db: Connection, tenant: str, name: str, items: Sequence[Json]) -> None:
        append_items(db, tenant, name, items)

    @transaction
    def read(self, db: Connection, tenant: str, name: str, most_bytes: int) -> list[Json]:
        """Returns all its items, oldest first, unless they are more than one request may hold."""
        _find(db, tenant, name)
        items, size = [], 0
        query = f"SELECT * FROM {_ITEMS} WHERE conversation = ? ORDER BY position"
        for row in db.execute(query, [name]):
            items.append(_body(_ITEMS, row))
            if (size := size + len(row["body"])) > most_bytes:
                message = f"The conversation has more than {most_bytes} bytes (--max-body-bytes)."
                raise ApiError(400, message, param="conversation", code="context_length_exceeded")
        return items

    @transaction
    def page(self, db: Connection, tenant: str, name: str, paging: Paging) -> Json:
        _find(db, tenant, name)
        after = paging.after and _find_item(db, name, paging.after, "after")["position"]
        beyond = ">" if paging.order == "asc" else "<"
        rows = db.execute(
            f"SELECT * FROM {_ITEMS} WHERE conversation = ?1"
            f" AND (?2 IS NULL OR position {beyond} ?2) ORDER BY position {paging.order} LIMIT ?3",
            [name, after or None, paging.limit + 1],
        ).fetchall()
        data = [_body(_ITEMS, row) for row in rows[: paging.limit]]
        return item_list(data, has_more=len(rows) > paging.limit)

    @transaction
    def item(self, db: Connection, tenant: str, name: str, item_id: str) -> Json:
        _find(db, tenant, name)
        return _body(_ITEMS, _find_item(db, name, item_id))

    @transaction
    def delete_item(self, db: Connection, tenant: str, name: str, item_id: str) -> Json:
        """Returns the conversation."""
        body = _body("conversations", _find(db, tenant, name))
        position = _find_item(db, name, item_id)["position"]
        db.execute(f"DELETE FROM {_ITEMS} WHERE position = ?", [position])
        return body


def append_items(db: Connection, tenant: str, name: str, items: Sequence[Json]) -> list[Json]:
    """Adds items, unless the conversation has been deleted. One whose id is taken gets another."""
    if not db.execute("SELECT 1 FROM conversations WHERE id = ?", [name]).fetchone():
        return []
    added, taken = [], f"SELECT 1 FROM {_ITEMS} WHERE id = ? AND conversation = ?"
    for given in items:
        is_taken = db.execute(taken, [given["id"], name]).fetchone()
        added.append(item := given | {"id": new_item_id(given)} if is_taken else given)
        body = orjson.dumps(item)
        insert(db, _ITEMS, conversation=name, id=item["id"], tenant=tenant, body=body)
    return added


def _no_such_conversation(name: str) -> ApiError:
    message = f"This key has no conversation {name!r}."
    return ApiError(404, message, param="conversation", code="conversation_not_found")


def _find(db: Connection, tenant: str, name: str) -> Row:
    query = "SELECT * FROM conversations WHERE id = ? AND tenant = ?"
    row: Row | None = db.execute(query, [name, tenant]).fetchone()
    if row is None:
        raise _no_such_conversation(name)
    return row


def _find_item(db: Connection, name: str, item_id: str, param: str | None = None) -> Row:
    query = f"SELECT * FROM {_ITEMS} WHERE id = ? AND conversation = ?"
    row: Row | None = db.execute(query, [item_id, name]).fetchone()
    if row is None:
        raise no_such_item(item_id, param)
    return row


def _body(table: str, row: Row) -> Json:
    body: Json = orjson.loads(verified(table, row)["body"])
    return body

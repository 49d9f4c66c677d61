"""Stored responses, for `previous_response_id`, references to items, and retrieval."""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from sqlite3 import Connection, Row

from headrace.app.chat.conversation import Message
from headrace.app.errors import ApiError
from headrace.app.openai.responses.history import (
    History,
    read_history,
    release_history,
    write_history,
)
from headrace.app.openai.responses.schema import ITEMS, ROW_BYTES, insert, verified
from headrace.app.storage.data_dir import StorageError
from headrace.app.storage.database import Database, transaction

logger = logging.getLogger("headrace")


@dataclass(frozen=True)
class Stored:
    body: bytes  # the response as JSON
    history: History  # every turn up to its end
    items: Mapping[str, Message] = field(default_factory=dict)  # its output, by id
    input: bytes | None = None  # its input items as JSON, which version 1 did not keep

    def size(self) -> int:
        return ROW_BYTES + len(self.body) + len(self.input or b"") + self.history.size()


class ResponseStore:
    """Shows a key only its own responses. When full, the key that holds most loses its stalest.

    While the folder cannot be written, new responses wait in memory and are served from there.
    """

    def __init__(self, database: Database, capacity: int) -> None:
        self.database = database
        self._capacity = capacity
        self._unsaved: dict[tuple[str, str], Stored] = {}  # by key and id
        self._used: dict[str, float] = {}  # when each was last read; written with the next save
        self._saving = asyncio.Lock()
        self._failing = False

    async def put(self, tenant: str, response_id: str, stored: Stored) -> bool:
        """Returns once the response is on the disk. False means that there is no room for it."""
        waiting = sum(map(Stored.size, self._unsaved.values())) if self._failing else 0
        if waiting + stored.size() > self._capacity:
            return False
        self._unsaved[tenant, response_id] = stored
        await self.flush()
        return True

    async def flush(self) -> None:
        """Saves all that waits in one transaction, so that many replies share one disk flush."""
        async with self._saving:
            if not (unsaved := dict(self._unsaved)):
                return
            used, self._used = self._used, {}
            try:
                await self._save(unsaved, used)
            except StorageError as error:
                if not self._failing:
                    fields = {"path": str(self.database.folder.path), "cause": error.cause}
                    logger.warning("stored responses are in memory only", extra={"fields": fields})
                self._failing = True
            else:
                self._failing = False
                for key in unsaved:
                    del self._unsaved[key]

    async def get(self, tenant: str, response_id: str, param: str | None = None) -> Stored:
        stored = self._unsaved.get((tenant, response_id))
        if stored is None and self.database.exists():
            stored = await self._read(tenant, response_id)
        if stored is None:
            raise no_such_response(response_id, param)
        self._used[response_id] = time.time()
        return stored

    async def body(self, tenant: str, response_id: str) -> bytes:
        """Returns a response's JSON, without the work of reading its history."""
        if stored := self._unsaved.get((tenant, response_id)):
            return stored.body
        if not (self.database.exists() and (body := await self._read_body(tenant, response_id))):
            raise no_such_response(response_id)
        self._used[response_id] = time.time()
        return body

    async def items(self, tenant: str, ids: Collection[str]) -> dict[str, Message]:
        """Returns those of these output items that the key has stored."""
        found: dict[str, Message] = {}
        for (owner, _), stored in self._unsaved.items():
            found |= stored.items if owner == tenant else {}
        if (missing := set(ids) - found.keys()) and self.database.exists():
            for response_id, items in (await self._read_items(tenant, missing)).items():
                self._used[response_id] = time.time()
                found |= items
        return found

    async def delete(self, tenant: str, response_id: str) -> None:
        async with self._saving:
            if self._unsaved.pop((tenant, response_id), None) and self._failing:
                return
            if not (self.database.exists() and await self._delete(tenant, response_id)):
                raise no_such_response(response_id)

    @transaction
    def _read(self, db: Connection, tenant: str, response_id: str) -> Stored | None:
        row = find_response(db, tenant, response_id)
        return stored_from(db, row) if row else None

    @transaction
    def _read_body(self, db: Connection, tenant: str, response_id: str) -> bytes | None:
        row = find_response(db, tenant, response_id)
        return verified("responses", row)["body"] if row else None

    @transaction
    def _read_items(
        self, db: Connection, tenant: str, ids: Collection[str]
    ) -> dict[str, dict[str, Message]]:
        query = "SELECT response FROM output_items WHERE id = ?"
        owners = {owner for item_id in ids for (owner,) in db.execute(query, [item_id])}
        rows = filter(None, (find_response(db, tenant, owner) for owner in owners))
        return {row["id"]: ITEMS.validate_json(verified("responses", row)["items"]) for row in rows}

    @transaction
    def _delete(self, db: Connection, tenant: str, response_id: str) -> bool:
        if row := find_response(db, tenant, response_id):
            delete_response(db, response_id)
        return row is not None

    @transaction
    def _save(
        self, db: Connection, unsaved: Mapping[tuple[str, str], Stored], used: Mapping[str, float]
    ) -> None:
        touch = "UPDATE responses SET used_at = ?2 WHERE id = ?1 AND NOT pinned"
        db.executemany(touch, used.items())
        now = time.time()
        for (tenant, response_id), stored in unsaved.items():
            if not find_response(db, tenant, response_id):  # a save whose caller left may be in
                write_response(db, tenant, response_id, stored)
        total = "SELECT ifnull(sum(bytes), 0) FROM usage WHERE NOT pinned"
        while db.execute(total).fetchone()[0] > self._capacity and (stale := _stalest(db, now)):
            delete_response(db, stale)


def no_such_response(response_id: str, param: str | None = None) -> ApiError:
    message = f"No response {response_id!r} is stored for this key. It may have expired."
    code = "previous_response_not_found" if param else "response_not_found"
    return ApiError(404, message, param=param, code=code)


def find_response(db: Connection, tenant: str, response_id: str) -> Row | None:
    query = "SELECT * FROM responses WHERE id = ? AND tenant = ?"
    row: Row | None = db.execute(query, [response_id, tenant]).fetchone()
    return row


def stored_from(db: Connection, row: Row) -> Stored:
    history = read_history(db, verified("responses", row)["history"])
    return Stored(row["body"], history, ITEMS.validate_json(row["items"]), row["input"])


def write_response(
    db: Connection, tenant: str, response_id: str, stored: Stored, *, pinned: bool = False
) -> None:
    write_history(db, tenant, stored.history, pinned=pinned)
    row = {"id": response_id, "history": stored.history.id, "used_at": time.time()}
    row |= {
        "body": stored.body,
        "items": ITEMS.dump_json(dict(stored.items)),
        "input": stored.input,
    }
    insert(db, "responses", tenant=tenant, pinned=pinned, **row)
    index_items(db, response_id, stored.items)


def index_items(db: Connection, response_id: str, item_ids: Collection[str]) -> None:
    pairs = [(item_id, response_id) for item_id in item_ids]
    db.executemany("INSERT OR IGNORE INTO output_items VALUES (?, ?)", pairs)


def delete_response(db: Connection, response_id: str) -> None:
    (history,) = db.execute("SELECT history FROM responses WHERE id = ?", [response_id]).fetchone()
    owned = {"responses": "id", "jobs": "id", "output_items": "response", "events": "response"}
    for table, column in owned.items():
        db.execute(f"DELETE FROM {table} WHERE {column} = ?", [response_id])
    release_history(db, history)


def _stalest(db: Connection, before: float) -> str | None:
    """Finds the least recently used response of the key that holds most."""
    query = (
        "SELECT id FROM responses WHERE pinned = 0 AND tenant = ? AND used_at < ?"
        " ORDER BY used_at, rowid LIMIT 1"
    )
    keys = db.execute("SELECT tenant FROM usage WHERE NOT pinned ORDER BY bytes DESC").fetchall()
    rows = (db.execute(query, [tenant, before]).fetchone() for (tenant,) in keys)
    return next((row["id"] for row in rows if row), None)

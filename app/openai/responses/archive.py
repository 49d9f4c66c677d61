"""Stored responses that outlive the server. Memory answers, and the disk follows it closely."""

import asyncio
import logging
import uuid
from sqlite3 import Connection
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter

from headrace.app.chat.conversation import Message, Tool
from headrace.app.openai.responses.store import History, ResponseStore, Stored
from headrace.app.storage.data_dir import DataDir, StorageError
from headrace.app.storage.database import Database, transaction

logger = logging.getLogger("headrace")

VERSION = 1

_SCHEMA = """
CREATE TABLE histories (id TEXT PRIMARY KEY, earlier TEXT, messages BLOB, tools BLOB);
CREATE INDEX histories_by_earlier ON histories (earlier);
CREATE TABLE responses (id TEXT PRIMARY KEY, tenant TEXT, history TEXT, body BLOB, items BLOB);
CREATE INDEX responses_by_history ON responses (history)
"""
_RETRY_AFTER = 2.0  # seconds

# The names of these classes' fields are part of the stored format.
_MESSAGES = TypeAdapter(list[Message])
_TOOLS = TypeAdapter(list[Tool])
_ITEMS = TypeAdapter(dict[str, Message])

_Changes = dict[str, tuple[str, Stored] | None]  # by response: its key and itself, or its deletion


class ArchivedResponses(ResponseStore):
    """While the folder cannot be used it works from memory, and catches up later."""

    def __init__(self, capacity: int, folder: DataDir) -> None:
        super().__init__(capacity)
        self.database = Database(folder, "responses.sqlite3", _SCHEMA, VERSION)
        self._history_ids: WeakKeyDictionary[History, str] = WeakKeyDictionary()
        self._changes: _Changes = {}
        self._changed = asyncio.Event()
        self._loaded = self._failing = False
        self._saving: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._catch_up()
        self._saving = asyncio.create_task(self._keep_up())

    async def close(self) -> None:
        if self._saving:
            self._saving.cancel()
            await asyncio.wait([self._saving])
        await self._catch_up()
        await self.database.close()

    def put(self, tenant: str, response_id: str, stored: Stored) -> None:
        super().put(tenant, response_id, stored)
        if self._holds(tenant, response_id):
            self._changes[response_id] = (tenant, stored)
            self._changed.set()

    def delete(self, tenant: str, response_id: str) -> None:
        super().delete(tenant, response_id)
        if self._changes.pop(response_id, None) is None:
            self._changes[response_id] = None
            self._changed.set()

    def _holds(self, tenant: str, response_id: str) -> bool:
        return response_id in self._shelves.get(tenant, ())

    async def _keep_up(self) -> None:
        while True:
            await (asyncio.sleep(_RETRY_AFTER) if self._failing else self._changed.wait())
            self._changed.clear()
            await self._catch_up()

    async def _catch_up(self) -> None:
        try:
            if not self._loaded and self.database.exists():
                for response_id, tenant, stored in await self._load():
                    super().put(tenant, response_id, stored)
                    if not self._holds(tenant, response_id):
                        self._changes[response_id] = None
            self._loaded = True
            await self._save_changes()
        except StorageError as error:
            if not self._failing:
                fields = {"path": str(self.database.folder.path), "cause": error.cause}
                logger.warning("stored responses are in memory only", extra={"fields": fields})
            self._failing = True
        else:
            self._failing = False

    async def _save_changes(self) -> None:
        changes, self._changes = self._changes, {}
        try:
            if changes:
                await self._save(changes)
        except BaseException:
            self._changes = changes | self._changes
            raise

    @transaction
    def _load(self, db: Connection) -> list[tuple[str, str, Stored]]:
        histories: dict[str, History] = {}
        for name, earlier, messages, tools in db.execute("SELECT * FROM histories ORDER BY rowid"):
            parts = _MESSAGES.validate_json(messages), _TOOLS.validate_json(tools)
            histories[name] = History(histories[earlier] if earlier else None, *parts)
            self._history_ids[histories[name]] = name
        rows = db.execute("SELECT * FROM responses ORDER BY rowid")
        return [
            (response_id, tenant, Stored(body, histories[history], _ITEMS.validate_json(items)))
            for response_id, tenant, history, body, items in rows
        ]

    @transaction
    def _save(self, db: Connection, changes: _Changes) -> None:
        for response_id, change in changes.items():
            if change is None:
                _delete(db, response_id)
                continue
            tenant, stored = change
            history, items = self._save_history(db, stored.history), dict(stored.items)
            row = [response_id, tenant, history, stored.body, _ITEMS.dump_json(items)]
            db.execute("INSERT OR REPLACE INTO responses VALUES (?, ?, ?, ?, ?)", row)

    def _save_history(self, db: Connection, history: History) -> str:
        """Each link is written once, however many responses continue it."""
        unsaved, link, earlier = [], history, None
        while True:
            name = self._history_ids.setdefault(link, uuid.uuid4().hex)
            if db.execute("SELECT 1 FROM histories WHERE id = ?", [name]).fetchone():
                earlier = name
                break
            unsaved.append((name, link))
            if link.before is None:
                break
            link = link.before
        for name, link in reversed(unsaved):
            messages, tools = list(link.own_messages), list(link.own_tools)
            row = [name, earlier, _MESSAGES.dump_json(messages), _TOOLS.dump_json(tools)]
            db.execute("INSERT INTO histories VALUES (?, ?, ?, ?)", row)
            earlier = name
        return self._history_ids[history]


def _delete(db: Connection, response_id: str) -> None:
    """And the links of its history that no other response needs."""
    found = db.execute("SELECT history FROM responses WHERE id = ?", [response_id]).fetchone()
    db.execute("DELETE FROM responses WHERE id = ?", [response_id])
    needed = (
        "SELECT 1 FROM responses WHERE history = :id"
        " UNION ALL SELECT 1 FROM histories WHERE earlier = :id"
    )
    link = found and found[0]
    while link and not db.execute(needed, {"id": link}).fetchone():
        (earlier,) = db.execute("SELECT earlier FROM histories WHERE id = ?", [link]).fetchone()
        db.execute("DELETE FROM histories WHERE id = ?", [link])
        link = earlier

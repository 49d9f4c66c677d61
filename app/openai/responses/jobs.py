"""Background responses as stored: the request until it has ended, and the events of its stream."""

import asyncio
import time
from collections.abc import Sequence
from sqlite3 import Connection, Row
from typing import NamedTuple

import orjson

from headrace.app.errors import ApiError
from headrace.app.openai.responses.conversations import append_items
from headrace.app.openai.responses.exchange import output_messages
from headrace.app.openai.responses.history import History, read_history, write_history
from headrace.app.openai.responses.items import join_replies
from headrace.app.openai.responses.listing import Json
from headrace.app.openai.responses.schema import ITEMS, insert, update, verified
from headrace.app.openai.responses.store import (
    Stored,
    delete_response,
    find_response,
    index_items,
    no_such_response,
    stored_from,
    write_response,
)
from headrace.app.storage.database import Database, transaction

_MOST_UNFINISHED = 1000  # of a key
_LIFETIME = 30 * 24 * 3600  # seconds
_COMMIT_SPACING = 0.05  # seconds; all streams' events within them share one flush of the disk
_PAGE = 1000  # events


class Job(NamedTuple):
    id: str
    tenant: str


class Jobs:
    """A response that has ended, been cancelled or been deleted takes no more changes."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._waiting: list[tuple[Job, Sequence[Json]]] = []
        self._writing: asyncio.Task[None] | None = None

    @transaction
    def create(
        self, db: Connection, job: Job, request: bytes, stored: Stored, streams: bool
    ) -> None:
        count = db.execute("SELECT count(*) FROM jobs WHERE tenant = ?", [job.tenant]).fetchone()[0]
        if count >= _MOST_UNFINISHED:
            message = f"This key may have {_MOST_UNFINISHED} unfinished background responses."
            raise ApiError(429, message, code="too_many_responses", retry_after=10)
        write_response(db, job.tenant, job.id, stored, pinned=True)
        insert(db, "jobs", id=job.id, tenant=job.tenant, request=request)
        if streams:
            response = orjson.Fragment(stored.body)
            kinds = ("response.created", "response.queued")
            _append(db, job, [{"type": kind, "response": response} for kind in kinds])

    @transaction
    def unfinished(self, db: Connection) -> list[Job]:
        return [Job(*row) for row in db.execute("SELECT id, tenant FROM jobs ORDER BY rowid")]

    @transaction
    def needs(self, db: Connection, job: Job) -> tuple[str, int] | None:
        """Returns its model's name and when it was made, or None if it has ended."""
        if (row := _unfinished(db, job)) is None:
            return None
        response = orjson.loads(row["body"])
        return response["model"], response["created_at"]

    @transaction
    def read(self, db: Connection, job: Job) -> tuple[bytes, Stored, list[Json]] | None:
        """Returns the request, the response so far and its events, or None if it has ended."""
        if (row := _unfinished(db, job)) is None:
            return None
        request = db.execute("SELECT * FROM jobs WHERE id = ?", [job.id]).fetchone()
        events = db.execute("SELECT * FROM events WHERE response = ? ORDER BY number", [job.id])
        return verified("jobs", request)["request"], stored_from(db, row), list(map(_event, events))

    @transaction
    def begin(self, db: Connection, job: Job) -> None:
        if row := _unfinished(db, job):
            response = orjson.loads(row["body"]) | {"status": "in_progress"}
            update(db, "responses", row, body=orjson.dumps(response))

    async def append(self, job: Job, events: Sequence[Json]) -> None:
        """Returns once the events are on the disk. It numbers them."""
        self._waiting.append((job, events))
        writing = self._writing = self._writing or asyncio.create_task(self._write_soon())
        try:
            await asyncio.shield(writing)
        finally:  # a job that is stopped must not let another server in before they are written
            await asyncio.wait([writing])

    @transaction
    def finish(self, db: Connection, job: Job, response: Json) -> None:
        """Stores the answer, and adds the turn to its conversation, all or none."""
        if (row := _unfinished(db, job)) is None:
            return
        items = output_messages(response)
        history = History(read_history(db, row["history"]), join_replies(items.values()))
        write_history(db, job.tenant, history, pinned=True)
        index_items(db, job.id, items)
        if conversation := response.get("conversation"):
            turn = [*orjson.loads(row["input"]), *response["output"]]
            append_items(db, job.tenant, conversation["id"], turn)
        _end(db, job, row, response, history=history.id, items=ITEMS.dump_json(items))

    @transaction
    def abort(self, db: Connection, job: Job, changes: Json) -> bytes:
        """Ends it with these fields, unless it has ended. Returns the response as it then is."""
        if (row := find_response(db, job.tenant, job.id)) is None:
            raise no_such_response(job.id)
        if not row["pinned"]:
            raise ApiError(400, "Only a response made with background: true can be cancelled.")
        response = orjson.loads(verified("responses", row)["body"])
        if _unfinished(db, job):
            _end(db, job, row, response := response | changes)
        return orjson.dumps(response)

    @transaction
    def forget(self, db: Connection, job: Job) -> None:
        """Gives up on a response that is too damaged even to be marked as failed."""
        db.execute("DELETE FROM jobs WHERE id = ?", [job.id])

    @transaction
    def events(self, db: Connection, job: Job, after: int) -> tuple[list[Json], bool]:
        """Returns the next events of a stream, and whether no more will follow."""
        owned = "SELECT 1 FROM responses WHERE id = ? AND tenant = ?"
        if not db.execute(owned, job).fetchone():
            raise no_such_response(job.id)
        if not _event_count(db, job):
            message = "Only a response made with background: true and stream: true can stream."
            raise ApiError(400, message, param="stream")
        query = "SELECT * FROM events WHERE response = ? AND number > ? ORDER BY number LIMIT ?"
        events = list(map(_event, db.execute(query, [job.id, after, _PAGE])))
        return events, len(events) < _PAGE and not _is_unfinished(db, job)

    @transaction
    def expire(self, db: Connection) -> None:
        """Deletes the responses that are a month old, and the locks of all that have ended."""
        unfinished = {name for (name,) in db.execute("SELECT id FROM jobs")}
        for lock in self.database.folder.path.glob("locks/resp_*"):
            if lock.name not in unfinished:
                lock.unlink(missing_ok=True)
        query = "SELECT id FROM responses WHERE pinned = 1 AND used_at < ?"
        for (response_id,) in db.execute(query, [time.time() - _LIFETIME]).fetchall():
            delete_response(db, response_id)

    async def _write_soon(self) -> None:
        await asyncio.sleep(_COMMIT_SPACING)
        waiting, self._waiting, self._writing = self._waiting, [], None
        await self._write(waiting)

    @transaction
    def _write(self, db: Connection, waiting: Sequence[tuple[Job, Sequence[Json]]]) -> None:
        for job, events in waiting:
            if _is_unfinished(db, job):
                _append(db, job, events)


def _is_unfinished(db: Connection, job: Job) -> bool:
    return db.execute("SELECT 1 FROM jobs WHERE id = ? AND tenant = ?", job).fetchone() is not None


def _unfinished(db: Connection, job: Job) -> Row | None:
    if not _is_unfinished(db, job):
        return None
    return verified("responses", find_response(db, job.tenant, job.id))


def _end(db: Connection, job: Job, row: Row, response: Json, **columns: object) -> None:
    update(db, "responses", row, body=orjson.dumps(response), **columns)
    db.execute("DELETE FROM jobs WHERE id = ?", [job.id])
    if _event_count(db, job):
        # The API has no event for a cancellation.
        kind = "incomplete" if response["status"] == "cancelled" else response["status"]
        _append(db, job, [{"type": f"response.{kind}", "response": response}])


def _event_count(db: Connection, job: Job) -> int:
    query = "SELECT ifnull(max(number) + 1, 0) FROM events WHERE response = ?"
    count: int = db.execute(query, [job.id]).fetchone()[0]
    return count


def _append(db: Connection, job: Job, events: Sequence[Json]) -> None:
    for number, event in enumerate(events, _event_count(db, job)):
        data = orjson.dumps(event | {"sequence_number": number})
        insert(db, "events", response=job.id, number=number, tenant=job.tenant, data=data)


def _event(row: Row) -> Json:
    event: Json = orjson.loads(verified("events", row)["data"])
    return event

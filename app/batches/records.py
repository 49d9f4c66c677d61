"""Each key's batches, as stored: OpenAI's object, and every change of its status."""

import time
from collections.abc import Collection
from sqlite3 import Connection, Row
from typing import NamedTuple

import orjson

from headrace.app.batches.files import LONGEST_LIFETIME, Draft, Files, insert_file, new_id
from headrace.app.batches.ledger import drop_lines, pin_weights, read_tally
from headrace.app.batches.lines import Json
from headrace.app.errors import ApiError
from headrace.app.storage.database import transaction

ENDED = ("completed", "failed", "expired", "cancelled")

_STATUSES = ("in_progress", "finalizing", "cancelling", *ENDED)  # after "validating"
_WINDOW = 24 * 3600  # seconds
_MOST_UNFINISHED = 100  # batches of a key


class Batch(NamedTuple):
    """What never changes."""

    id: str
    tenant: str
    input_file_id: str
    endpoint: str
    model: str
    expires_at: int


class Records:
    def __init__(self, files: Files) -> None:
        self.database = files.database
        self._files = files

    @transaction
    def create(
        self,
        db: Connection,
        tenant: str,
        request: Json,
        output_lifetime: int,
        models: Collection[str],
    ) -> Batch:
        """`request` has the fields of the object that the caller chooses.

        `models` are the names served now, for which its lines will wait if they go missing.
        """
        file_id = request["input_file_id"]
        if self._files.find(db, tenant, file_id, "input_file_id")["purpose"] != "batch":
            raise ApiError(400, "The file's purpose must be batch.", param="input_file_id")
        unfinished = "SELECT count(*) FROM batches WHERE tenant = ? AND ended_at IS NULL"
        if db.execute(unfinished, [tenant]).fetchone()[0] >= _MOST_UNFINISHED:
            message = f"This key may have {_MOST_UNFINISHED} unfinished batches."
            raise ApiError(429, message, code="too_many_batches", retry_after=60)
        now, batch_id = int(time.time()), new_id("batch_")
        document = {"id": batch_id, "object": "batch", **request, "status": "validating"}
        document |= {"created_at": now, "expires_at": now + _WINDOW}
        document |= dict.fromkeys(("errors", "output_file_id", "error_file_id"))
        document |= dict.fromkeys(f"{status}_at" for status in _STATUSES)
        row = [batch_id, tenant, file_id, output_lifetime, orjson.dumps(document).decode()]
        db.execute("INSERT INTO batches VALUES (?, ?, ?, ?, NULL, ?)", row)
        pin_weights(db, batch_id, dict.fromkeys(models))
        return _batch(_find(db, tenant, batch_id))

    @transaction
    def get(self, db: Connection, tenant: str, batch_id: str) -> Json:
        return _describe(db, _find(db, tenant, batch_id))

    @transaction
    def page(self, db: Connection, tenant: str, after: str | None, limit: int) -> list[Json]:
        rows = db.execute(
            "SELECT * FROM batches WHERE tenant = :tenant AND (:after IS NULL OR id < :after)"
            " ORDER BY id DESC LIMIT :limit",
            {"tenant": tenant, "after": after, "limit": limit},
        )
        return [_describe(db, row) for row in rows.fetchall()]

    @transaction
    def unfinished(self, db: Connection) -> dict[Batch, str]:
        """Returns them with their statuses, oldest first."""
        rows = db.execute("SELECT * FROM batches WHERE ended_at IS NULL ORDER BY id")
        return {_batch(row): orjson.loads(row["document"])["status"] for row in rows}

    @transaction
    def advance(
        self,
        db: Connection,
        tenant: str,
        batch_id: str,
        before: Collection[str],
        status: str,
        errors: list[Json] | None = None,
    ) -> str:
        """Move on to `status` if the batch's is one of `before`. Returns the one that it has."""
        document = orjson.loads(_find(db, tenant, batch_id)["document"])
        if document["status"] in before:
            _save(db, document, status, errors)
        return str(document["status"])

    @transaction
    def end(self, db: Connection, batch: Batch, status: str, outputs: dict[str, Draft]) -> None:
        """The output files appear and the stored answers go, all or none."""
        row = _find(db, batch.tenant, batch.id)
        document = orjson.loads(row["document"])
        for kind, draft in outputs.items():
            name = f"{batch.id}_{kind}.jsonl"
            insert_file(db, batch.tenant, draft, name, "batch_output", row["output_lifetime"])
            document[f"{kind}_file_id"] = draft.id
        _save(db, document, status, None)

    @transaction
    def expire(self, db: Connection) -> None:
        db.execute("DELETE FROM batches WHERE ended_at < ?", [time.time() - LONGEST_LIFETIME])
        db.execute("DELETE FROM tallies WHERE batch NOT IN (SELECT id FROM batches)")


def no_such_batch(batch_id: str) -> ApiError:
    return ApiError(404, f"This key has no batch {batch_id!r}.", code="batch_not_found")


def _find(db: Connection, tenant: str, batch_id: str) -> Row:
    query = "SELECT * FROM batches WHERE id = ? AND tenant = ?"
    row: Row | None = db.execute(query, [batch_id, tenant]).fetchone()
    if row is None:
        raise no_such_batch(batch_id)
    return row


def _save(db: Connection, document: Json, status: str, errors: list[Json] | None) -> None:
    now = int(time.time())
    document |= {"status": status, f"{status}_at": now}
    if errors:
        document["errors"] = {"object": "list", "data": errors}
    if status in ENDED:
        drop_lines(db, document["id"])
        db.execute("DELETE FROM weights WHERE batch = ?", [document["id"]])
    db.execute(
        "UPDATE batches SET document = ?, ended_at = ? WHERE id = ?",
        [orjson.dumps(document).decode(), now if status in ENDED else None, document["id"]],
    )


def _batch(row: Row) -> Batch:
    fields = orjson.loads(row["document"]) | {"tenant": row["tenant"]}
    return Batch(*(fields[name] for name in Batch._fields))


def _describe(db: Connection, row: Row) -> Json:
    tally = read_tally(db, row["id"])
    usage, document = tally.usage, dict(orjson.loads(row["document"]))
    counts = tally._asdict() if tally.scanned else {}
    document["request_counts"] = {n: counts.get(n, 0) for n in ("total", "completed", "failed")}
    document["usage"] = {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
    return document

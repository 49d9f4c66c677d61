"""Each key's files: a row in the database, and the content in a plain file."""

import os
import time
import uuid
from collections import Counter
from pathlib import Path
from sqlite3 import Connection, Row
from typing import IO

from headrace.app.batches.lines import Json
from headrace.app.errors import ApiError
from headrace.app.storage.data_dir import sync_folder
from headrace.app.storage.database import Database, transaction

LONGEST_LIFETIME = 30 * 24 * 3600  # seconds

_ENTRY_BYTES = 4096  # what a file or a batch counts for itself, so that their number is bounded
_IN_USE = "id IN (SELECT input_file_id FROM batches WHERE ended_at IS NULL)"


class Draft:
    """A file that is being written. Until it has a row, nobody sees it, and a start removes it."""

    def __init__(self, folder: Path) -> None:
        self.id = new_id("file-")
        self._path = folder / self.id
        self.file = self._path.open("wb")
        self.size = 0

    def seal(self) -> None:
        self.size = self.file.tell()
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()
        sync_folder(self._path.parent)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
        self.file.raw.close()  # what is still buffered may not fit on the disk


class Files:
    def __init__(self, database: Database, quota: int) -> None:
        self.database = database
        self.folder = database.folder.path / "files"
        self.quota = quota  # bytes for each key
        self.arriving: Counter[str] = Counter()  # bytes of each key's unfinished uploads

    @transaction
    def draft(self, db: Connection) -> Draft:
        return Draft(self.folder)

    @transaction
    def add(self, db: Connection, tenant: str, draft: Draft, filename: str, lifetime: int) -> Json:
        if self._room(db, tenant) < draft.size + _ENTRY_BYTES:
            raise self.over_quota()
        insert_file(db, tenant, draft, filename, "batch", lifetime)
        return _describe(find_file(db, tenant, draft.id))

    @transaction
    def get(self, db: Connection, tenant: str, file_id: str) -> Json:
        return _describe(find_file(db, tenant, file_id))

    @transaction
    def open(self, db: Connection, tenant: str, file_id: str) -> IO[bytes]:
        """It stays readable if it is deleted meanwhile."""
        return (self.folder / str(find_file(db, tenant, file_id)["id"])).open("rb")

    @transaction
    def page(
        self,
        db: Connection,
        tenant: str,
        after: str | None,
        limit: int,
        purpose: str | None,
        *,
        newest_first: bool,
    ) -> list[Json]:
        # The order is that of the ids, so `after` may name a file that has just been deleted.
        order, beyond = ("DESC", "<") if newest_first else ("ASC", ">")
        now = time.time()
        rows = db.execute(
            f"SELECT * FROM files WHERE tenant = :tenant AND (expires_at > :now OR {_IN_USE})"
            " AND (:purpose IS NULL OR purpose = :purpose)"
            f" AND (:after IS NULL OR id {beyond} :after) ORDER BY id {order} LIMIT :limit",
            {"tenant": tenant, "now": now, "purpose": purpose, "after": after, "limit": limit},
        )
        return [_describe(row) for row in rows]

    @transaction
    def delete(self, db: Connection, tenant: str, file_id: str) -> None:
        find_file(db, tenant, file_id)
        if db.execute(f"SELECT 1 FROM files WHERE id = ? AND {_IN_USE}", [file_id]).fetchone():
            message = "A batch is still reading this file. Cancel it, or wait until it ends."
            raise ApiError(409, message, code="file_in_use", headers={"x-should-retry": "false"})
        self._remove(db, file_id)

    @transaction
    def room(self, db: Connection, tenant: str) -> int:
        """Bytes that the key may still store."""
        return self._room(db, tenant)

    def over_quota(self) -> ApiError:
        limit = f"{self.quota} bytes of files and answers (--max-stored-bytes)"
        message = f"This key may store {limit}. Delete some files."
        return ApiError(413, message, code="storage_quota_exceeded")

    @transaction
    def expire(self, db: Connection) -> None:
        query = f"SELECT id FROM files WHERE expires_at <= ? AND NOT {_IN_USE}"
        for (file_id,) in db.execute(query, [time.time()]).fetchall():
            self._remove(db, file_id)

    @transaction
    def recover(self, db: Connection) -> None:
        """Clear away what a crash left half written or half deleted."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        known = {file_id for (file_id,) in db.execute("SELECT id FROM files")}
        present = {path.name for path in self.folder.glob("file-" + "[0-9a-f]" * 32)}
        for file_id in known ^ present:
            self._remove(db, file_id)

    def _remove(self, db: Connection, file_id: str) -> None:
        (self.folder / file_id).unlink(missing_ok=True)  # first: a full disk cannot take the commit
        db.execute("DELETE FROM files WHERE id = ?", [file_id])

    def _room(self, db: Connection, tenant: str) -> int:
        used: int = db.execute(
            "SELECT (SELECT ifnull(sum(bytes + :entry), 0) FROM files WHERE tenant = :tenant)"
            " + (SELECT ifnull(sum(ifnull(bytes, 0) + :entry), 0)"
            " FROM batches LEFT JOIN tallies ON batch = id WHERE tenant = :tenant)",
            {"tenant": tenant, "entry": _ENTRY_BYTES},
        ).fetchone()[0]
        return self.quota - used


def new_id(prefix: str) -> str:
    """Ids sort by age."""
    return f"{prefix}{time.time_ns():016x}{uuid.uuid4().hex[-16:]}"


def no_such_file(file_id: str, param: str | None = None) -> ApiError:
    message = f"This key has no file {file_id!r}. It may have expired."
    return ApiError(404, message, param=param, code="file_not_found")


def find_file(db: Connection, tenant: str, file_id: str, param: str | None = None) -> Row:
    query = f"SELECT * FROM files WHERE id = ? AND tenant = ? AND (expires_at > ? OR {_IN_USE})"
    row: Row | None = db.execute(query, [file_id, tenant, time.time()]).fetchone()
    if row is None:
        raise no_such_file(file_id, param)
    return row


def insert_file(
    db: Connection, tenant: str, draft: Draft, filename: str, purpose: str, lifetime: int
) -> None:
    now = int(time.time())
    row = [draft.id, tenant, filename, purpose, draft.size, now, now + lifetime]
    db.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", row)


def _describe(row: Row) -> Json:
    shown = ("id", "bytes", "created_at", "expires_at", "filename", "purpose")
    return {"object": "file", "status": "processed"} | {name: row[name] for name in shown}

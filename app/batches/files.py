"""Each key's files: a row in the database, and the content in a plain file."""

import asyncio
import logging
import os
import time
import uuid
from collections import Counter
from contextlib import suppress
from itertools import islice
from sqlite3 import Connection, Row
from typing import IO

from headrace.app.batches.lines import Json
from headrace.app.errors import ApiError
from headrace.app.storage.data_dir import DataDir, StorageError, sync_folder
from headrace.app.storage.database import Database, transaction
from headrace.app.storage.quota import StorageQuota

logger = logging.getLogger("headrace")

LONGEST_LIFETIME = 30 * 24 * 3600  # seconds

_ENTRY_BYTES = 4096  # what a file or a batch counts for itself, so that their number is bounded
_IN_USE = "id IN (SELECT input_file_id FROM batches WHERE ended_at IS NULL)"


class Draft:
    """A file that is being written, which nobody sees until it has a row.

    A lock of its name marks it meanwhile. If that outlives its process, the content is half an
    upload and can go. Content that merely has no row may be all that a lost database left.
    """

    def __init__(self, folder: DataDir) -> None:
        self.id = new_id("file-")
        self._path = folder.path / "files" / self.id
        self._mark = folder.lock_for(self.id)
        self._mark.try_acquire()
        self.file = self._path.open("wb")
        self.size = 0

    def seal(self) -> None:
        self.size = self.file.tell()
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()
        sync_folder(self._path.parent)

    def keep(self) -> None:
        """Removes the mark, once the row has been committed."""
        self._mark.remove()

    def abandon(self) -> None:
        """Leaves it to `Files.recover`, when it is not known whether the row was committed."""
        self._mark.close()

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
        self._mark.remove()
        self.file.raw.close()  # what is still buffered may not fit on the disk


class Files:
    """A file exists while it has both a row and its content."""

    def __init__(self, database: Database, quota: StorageQuota) -> None:
        self.database = database
        self.folder = database.folder.path / "files"
        self.quota = quota
        self.arriving: Counter[str] = Counter()  # bytes of each key's unfinished uploads
        self._adding = asyncio.Lock()
        quota.meters.append(self._used)

    @transaction
    def draft(self, db: Connection) -> Draft:
        return Draft(self.database.folder)

    async def add(self, tenant: str, draft: Draft, filename: str, lifetime: int) -> Json:
        """Makes a sealed draft a file, or else discards it."""
        try:
            async with self._adding:
                await self.quota.check(tenant, draft.size + _ENTRY_BYTES)
                described = await self._insert(tenant, draft, filename, lifetime)
        except asyncio.CancelledError:
            draft.abandon()
            raise
        except Exception:
            draft.discard()
            raise
        draft.keep()
        return described

    @transaction
    def get(self, db: Connection, tenant: str, file_id: str) -> Json:
        return _describe(self.find(db, tenant, file_id))

    @transaction
    def open(self, db: Connection, tenant: str, file_id: str) -> IO[bytes]:
        """It stays readable if it is deleted meanwhile."""
        return (self.folder / str(self.find(db, tenant, file_id)["id"])).open("rb")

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
            f" AND (:after IS NULL OR id {beyond} :after) ORDER BY id {order}",
            {"tenant": tenant, "now": now, "purpose": purpose, "after": after},
        )
        present = (row for row in rows.fetchall() if (self.folder / row["id"]).exists())
        return [_describe(row) for row in islice(present, limit)]

    async def delete(self, tenant: str, file_id: str) -> None:
        """Deletes the content, which a full disk allows. The row may have to go later."""
        await self._delete_content(tenant, file_id)
        with suppress(StorageError):
            await self._delete_row(file_id)

    def find(self, db: Connection, tenant: str, file_id: str, param: str | None = None) -> Row:
        """Looks a file up within a transaction, or raises a 404."""
        query = f"SELECT * FROM files WHERE id = ? AND tenant = ? AND (expires_at > ? OR {_IN_USE})"
        row: Row | None = db.execute(query, [file_id, tenant, time.time()]).fetchone()
        if row is None or not (self.folder / row["id"]).exists():
            raise no_such_file(file_id, param)
        return row

    @transaction
    def expire(self, db: Connection) -> None:
        """Deletes the content of expired files, and every row whose content is gone."""
        query = f"SELECT id FROM files WHERE expires_at <= ? AND NOT {_IN_USE}"
        for (file_id,) in db.execute(query, [time.time()]).fetchall():
            (self.folder / file_id).unlink(missing_ok=True)
        gone = _known(db) - self._present()
        db.executemany("DELETE FROM files WHERE id = ?", [(file_id,) for file_id in gone])

    @transaction
    def recover(self, db: Connection) -> None:
        """Clears away the drafts that a crash left, and reports content that has no row."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        folder, known = self.database.folder, _known(db)
        marks = {mark.name for mark in folder.path.glob("locks/file-*")}
        for file_id in marks:
            with folder.lock_for(file_id) as mark:
                if mark.try_acquire():
                    if file_id not in known:
                        (self.folder / file_id).unlink(missing_ok=True)
                    mark.remove()
        if strays := self._present() - known - marks:
            fields = {"path": str(self.folder), "files": len(strays)}
            logger.warning("files without a record are left alone", extra={"fields": fields})

    @transaction
    def _insert(self, db: Connection, tenant: str, draft: Draft, name: str, lifetime: int) -> Json:
        insert_file(db, tenant, draft, name, "batch", lifetime)
        return _describe(self.find(db, tenant, draft.id))

    @transaction
    def _delete_content(self, db: Connection, tenant: str, file_id: str) -> None:
        self.find(db, tenant, file_id)
        if db.execute(f"SELECT 1 FROM files WHERE id = ? AND {_IN_USE}", [file_id]).fetchone():
            message = "A batch is still reading this file. Cancel it, or wait until it ends."
            raise ApiError(409, message, code="file_in_use", headers={"x-should-retry": "false"})
        (self.folder / file_id).unlink()

    @transaction
    def _delete_row(self, db: Connection, file_id: str) -> None:
        db.execute("DELETE FROM files WHERE id = ?", [file_id])

    def _present(self) -> set[str]:
        return {path.name for path in self.folder.iterdir()}

    async def _used(self, tenant: str) -> int:
        return await self._count(tenant) if self.database.exists() else 0

    @transaction
    def _count(self, db: Connection, tenant: str) -> int:
        used: int = db.execute(
            "SELECT (SELECT ifnull(sum(bytes + :entry), 0) FROM files WHERE tenant = :tenant)"
            " + (SELECT ifnull(sum(ifnull(bytes, 0) + :entry), 0)"
            " FROM batches LEFT JOIN tallies ON batch = id WHERE tenant = :tenant)",
            {"tenant": tenant, "entry": _ENTRY_BYTES},
        ).fetchone()[0]
        return used


def new_id(prefix: str) -> str:
    """Ids sort by age."""
    return f"{prefix}{time.time_ns():016x}{uuid.uuid4().hex[-16:]}"


def no_such_file(file_id: str, param: str | None = None) -> ApiError:
    message = f"This key has no file {file_id!r}. It may have expired."
    return ApiError(404, message, param=param, code="file_not_found")


def insert_file(
    db: Connection, tenant: str, draft: Draft, filename: str, purpose: str, lifetime: int
) -> None:
    now = int(time.time())
    row = [draft.id, tenant, filename, purpose, draft.size, now, now + lifetime]
    db.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", row)


def _known(db: Connection) -> set[str]:
    return {file_id for (file_id,) in db.execute("SELECT id FROM files")}


def _describe(row: Row) -> Json:
    shown = ("id", "bytes", "created_at", "expires_at", "filename", "purpose")
    return {"object": "file", "status": "processed"} | {name: row[name] for name in shown}

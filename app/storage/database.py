"""A versioned SQLite file with a thread of its own, so that no disk stalls the event loop."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import wraps
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from headrace.app.storage.data_dir import DataDir, StorageError, storage_errors

_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")


class Database:
    """Its first transaction opens it, or makes it. If that fails, the next tries again."""

    def __init__(self, folder: DataDir, name: str, schema: str, version: int) -> None:
        self.folder = folder
        self._path = folder.path / name
        self._schema = schema
        self._version = version
        self._thread = ThreadPoolExecutor(1, "headrace-storage")
        self._connection: sqlite3.Connection | None = None

    def exists(self) -> bool:
        with storage_errors():
            return self._connection is not None or self._path.exists()

    def submit(self, work: Callable[[sqlite3.Connection], _Result]) -> Future[_Result]:
        """One transaction, after all before it. It is on the disk when the future is done."""
        return self._thread.submit(self._transact, work)

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._disconnect))

    def _transact(self, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
        with storage_errors():
            self._connection = self._connection or self._connect()
            with self._connection:
                return work(self._connection)

    def _connect(self) -> sqlite3.Connection:
        self.folder.claim()
        with ExitStack() as on_failure:
            db = on_failure.enter_context(closing(sqlite3.connect(self._path)))
            db.row_factory = sqlite3.Row
            # The folder is ours alone, and then the log needs no shared memory, which NFS lacks.
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > self._version:
                known = f"this release reads up to {self._version}"
                raise StorageError(f"{self._path.name} has format version {version}, and {known}")
            if not version:
                db.execute("PRAGMA auto_vacuum = FULL")
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA journal_size_limit = 4194304")
            if not version:
                stamp = f"PRAGMA user_version = {self._version}"
                db.executescript(f"BEGIN; {self._schema}; {stamp}; COMMIT")
            on_failure.pop_all()
        return db

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


class _HasDatabase(Protocol):
    database: Database


_Owner = TypeVar("_Owner", bound=_HasDatabase)


def transaction(
    method: Callable[Concatenate[_Owner, sqlite3.Connection, _Arguments], _Result],
) -> Callable[Concatenate[_Owner, _Arguments], Awaitable[_Result]]:
    """Runs a method on its owner's database thread. Callers leave out the connection."""

    @wraps(method)
    def submit(
        self: _Owner, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> Awaitable[_Result]:
        running = self.database.submit(lambda db: method(self, db, *args, **kwargs))
        return asyncio.wrap_future(running)

    return submit

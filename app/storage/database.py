"""A versioned SQLite file with a thread of its own, so that no disk stalls the event loop."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import wraps
from typing import Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from headrace.app.storage.data_dir import DataDir, StorageError, storage_errors
from headrace.app.storage.salvage import READ_ERRORS, check_integrity, is_damage, salvage

_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")

_BUSY_TIMEOUT = 30.0  # seconds to wait for another server's transaction


class Format(NamedTuple):
    """Describes one file. With an `audit`, the first to open it checks it, and mends damage."""

    name: str
    migrations: Sequence[str]  # the SQL that makes each version from the one before
    audit: Callable[[sqlite3.Connection], None] | None = None


class Database:
    """Its first transaction opens it, or makes it. If that fails, the next tries again."""

    def __init__(self, folder: DataDir, format: Format) -> None:
        self.folder = folder
        self.format = format
        self._path = folder.path / format.name
        self._thread = ThreadPoolExecutor(1, "headrace-storage")
        self._connection: sqlite3.Connection | None = None
        self._held = ExitStack()  # the connection, and the lock that tells others of it

    def exists(self) -> bool:
        self.folder.check_enabled()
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
            return _atomically(self._connection, work)

    def _connect(self) -> sqlite3.Connection:
        self.folder.claim()
        with ExitStack() as held:
            lock = held.enter_context(self.folder.lock_for(self.format.name))
            if lock.try_acquire():  # nobody else has the file open
                try:
                    self._prepare()
                except READ_ERRORS as error:
                    if not (self.format.audit and is_damage(error)):
                        raise
                    salvage(self._path, self.format.migrations, error)
                    self._prepare()
            lock.share()
            db = held.enter_context(self._open_file())
            if self._version(db) < len(self.format.migrations):
                raise StorageError(f"an earlier release is using {self.format.name}")
            _configure(db)
            self._held = held.pop_all()
        return db

    def _prepare(self) -> None:
        """Makes the file or brings it up to date, and audits it."""
        migrations = self.format.migrations
        with self._open_file() as db:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")  # then a WAL needs no shared memory
            if not (version := self._version(db)):
                db.execute("PRAGMA auto_vacuum = FULL")
            _configure(db)
            if steps := migrations[version:]:
                stamp = f"PRAGMA user_version = {len(migrations)}"
                db.executescript(";".join(["BEGIN", *steps, stamp, "COMMIT"]))
            if self.format.audit:
                check_integrity(db, migrations)
                _atomically(db, self.format.audit)

    def _open_file(self) -> "closing[sqlite3.Connection]":
        db = sqlite3.connect(self._path, _BUSY_TIMEOUT, isolation_level=None)
        db.row_factory = sqlite3.Row
        return closing(db)

    def _version(self, db: sqlite3.Connection) -> int:
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if not 0 <= version <= (latest := len(self.format.migrations)):
            known = f"this release reads up to {latest}"
            raise StorageError(f"{self.format.name} has format version {version}, and {known}")
        return version

    def _disconnect(self) -> None:
        self._held.close()
        self._connection = None


def _configure(db: sqlite3.Connection) -> None:
    # Not WAL: between processes it needs shared memory, which NFS lacks.
    db.execute("PRAGMA journal_mode = PERSIST")
    db.execute("PRAGMA synchronous = FULL")
    db.execute("PRAGMA journal_size_limit = 4194304")


def _atomically(db: sqlite3.Connection, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
    with db:
        db.execute("BEGIN IMMEDIATE")  # so that what it reads still holds when it writes
        return work(db)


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

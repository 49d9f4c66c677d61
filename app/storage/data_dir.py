"""The folder of --data-dir. It is made when first needed, and servers may share it."""

import errno
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.app.errors import ApiError
from headrace.app.storage.locks import FileLock


class StorageError(ApiError):
    """Its message goes to clients, so it holds no path."""

    def __init__(self, cause: str, *, full: bool = False) -> None:
        status, code = (507, "disk_full") if full else (503, "storage_unavailable")
        super().__init__(
            status, f"The data folder (--data-dir) cannot be used: {cause}.", code=code
        )
        self.cause = cause


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise StorageError(error.strerror or type(error).__name__, full=full) from error
    except sqlite3.DatabaseError as error:
        full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        raise StorageError(str(error), full=full) from error


def sync_folder(path: Path) -> None:
    """A new file's name survives a power cut only once its folder has been flushed."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class DataDir:
    """Unless `shared`, no other process may use it. Unless `enabled`, every use is refused."""

    def __init__(self, path: Path, *, shared: bool = True, enabled: bool = True) -> None:
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises with no home)
        self.enabled = enabled
        self._shared = shared
        self._lock: FileLock | None = None
        self._claiming = threading.Lock()

    def check_enabled(self) -> None:
        if not self.enabled:
            message = (
                "This server stores no files, batches, responses or conversations (--no-storage), "
                "since the next call may reach another replica. On Kubernetes, "
                "deploy/kubernetes/overlays/batches keeps them."
            )
            raise ApiError(400, message, code="storage_disabled")

    def claim(self) -> None:
        """Makes the folder and locks it. Release 0.1.0 locks it alone, and so cannot share it."""
        self.check_enabled()
        with self._claiming:
            if self._lock is not None:
                return
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = FileLock(self.path / "lock")
            if not lock.try_acquire(shared=self._shared):
                lock.close()
                raise StorageError("another process is using it")
            self._lock = lock

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def try_lock(self, name: str) -> FileLock | None:
        """Returns the lock on `name`, held, or None if another server holds it."""
        lock = self.lock_for(name)
        with storage_errors():
            if lock.try_acquire():
                return lock
        lock.close()
        return None

    def lock_for(self, name: str) -> FileLock:
        """Opens the lock by which the folder's servers agree on who works on `name`."""
        with storage_errors():
            (self.path / "locks").mkdir(mode=0o700, exist_ok=True)
            return FileLock(self.path / "locks" / name)

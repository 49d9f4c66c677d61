"""The folder of --data-dir. It is made when first needed, and has one owner at a time."""

import errno
import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.app.errors import ApiError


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


def default_path(port: int) -> Path:
    """By port, so that two servers on one machine do not meet."""
    base = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return Path(base, "headrace", f"port-{port}")


def sync_folder(path: Path) -> None:
    """A new file's name survives a power cut only once its folder has been flushed."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class DataDir:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises with no home)
        self._lock_file: int | None = None
        self._claiming = threading.Lock()

    def claim(self) -> None:
        """The kernel drops the lock with the process, so a crash leaves none behind."""
        with self._claiming:
            if self._lock_file is not None:
                return
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                os.close(descriptor)
                if isinstance(error, BlockingIOError):
                    raise StorageError("another process is using it") from None
                raise
            self._lock_file = descriptor

    def release(self) -> None:
        if self._lock_file is not None:
            os.close(self._lock_file)
            self._lock_file = None

"""Locks between processes. The kernel drops one with its process, so a crash leaves none behind."""

import fcntl
import os
from pathlib import Path
from typing import Self


class FileLock:
    """Opens or makes the file at `path`, without locking it yet. Closing it lets go."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)

    def try_acquire(self, *, shared: bool = False) -> bool:
        try:
            fcntl.flock(self._file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def share(self) -> None:
        """Takes the lock together with others, and waits while one of them has it alone."""
        fcntl.flock(self._file, fcntl.LOCK_SH)

    def remove(self) -> None:
        """Deletes the file and lets go, once what it guarded is over for good."""
        self._path.unlink(missing_ok=True)
        self.close()

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

"""Blocks on disk, a file for each. docs/kv-cache.md describes the format.

Nothing is synced and there is no index to keep in step: a file that a crash cut short, or that
the disk has spoiled, fails its checksum and is a miss.
"""

import errno
import fcntl
import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from headrace.engine.cache.events import BlockKey
from headrace.engine.tiers.blocks import CHECKSUM_BYTES, Fill, Meter, checksum
from headrace.engine.tiers.disk_files import FOLDER, delete_blocks, list_blocks, tenant_folder
from headrace.engine.worker.block_io import Bytes

logger = logging.getLogger("headrace")

_MAGIC = b"HRBLOCK\x01"  # ends in the format's version
_HEADER_BYTES = len(_MAGIC) + CHECKSUM_BYTES
_PAGE = 4096  # bytes; a file takes whole ones
_BYTES_PER_SECOND = 1e9
_SECONDS_PER_FILE = 50e-6
_RESTAMP_SECONDS = 60.0  # a file's time orders eviction after a restart, and may lag by this


@dataclass(slots=True)
class _File:
    size: int
    stamped_at: float = 0.0


class DiskStore:
    """Implements `BlockStore` in a folder. Other fingerprints' files take room, and are not read.

    It raises `BlockingIOError` if another process has the folder.
    """

    def __init__(self, folder: Path, limit: int, block_bytes: int, fingerprint: bytes) -> None:
        self._file_size = file_size(block_bytes)
        self.capacity = limit // self._file_size
        self.meter = Meter("disk", _SECONDS_PER_FILE + block_bytes / _BYTES_PER_SECOND)
        self.used_bytes = 0
        self._root = folder / FOLDER
        self._limit = limit
        self._fingerprint = fingerprint.hex()
        self._files: OrderedDict[str, _File] = OrderedDict()  # least recently used first
        self._changing = threading.Lock()  # of `_files`; never held while the disk works
        self._row = np.empty(block_bytes, np.uint8)  # the writer's
        self._failing = False

        self._locked_folder = self._lock_folder()
        try:
            self._scan()
        except OSError:
            self.close()
            raise
        with suppress(OSError):  # a read-only disk still gives its blocks
            self._root.chmod(0o700)
            self._make_room(0)

    def has(self, key: BlockKey) -> bool:
        return self._name(key) in self._files

    def read(self, keys: Sequence[BlockKey], row: Bytes) -> Iterator[BlockKey]:
        for index, key in enumerate(keys):
            if not self._load(self._name(key), row):
                # The rest may be damaged too. All will be computed now, and so written again.
                for name in map(self._name, keys[index:]):
                    with suppress(OSError):
                        self._remove(name)
                    self._forget(name)
                return
            yield key

    def write(self, key: BlockKey, fill: Fill) -> bool:
        if not fill(self._row):
            return False
        name = self._name(key)
        try:
            self._make_room(self._file_size)
            self._store(name, self._row)
        except OSError as error:
            if not self._failing:
                cause = error.strerror
                logger.warning("blocks cannot be written to %s for now: %s", self._root, cause)
            self._failing = True
            with suppress(OSError):
                self._remove(name)
            return False
        self._failing = False
        self._note(name, self._file_size)
        return True

    def touch(self, key: BlockKey) -> None:
        with self._changing:
            if (file := self._files.get(name := self._name(key))) is None:
                return
            self._files.move_to_end(name)
        if (now := time.time()) - file.stamped_at > _RESTAMP_SECONDS:
            file.stamped_at = now
            with suppress(OSError):
                os.utime(self._root / name, (now, now))

    def clear(self, tenant: str) -> None:
        """Deletes a tenant's files, of every fingerprint. Any that remain are no longer used."""
        folder = tenant_folder(tenant)
        with self._changing:
            names = [name for name in self._files if name.startswith(folder)]
        for name in names:
            self._forget(name)
        delete_blocks(self._root, tenant)

    def close(self) -> None:
        os.close(self._locked_folder)

    def _name(self, key: BlockKey) -> str:
        return f"{tenant_folder(key.tenant)}/{self._fingerprint}-{key.digest.hex()}-{key.group}"

    def _load(self, name: str, row: Bytes) -> bool:
        try:
            with (self._root / name).open("rb", buffering=0) as file:
                header, size = file.read(_HEADER_BYTES), file.readinto(row.data)
        except OSError:
            return False
        return size == row.nbytes and header == _header(name, row)

    def _store(self, name: str, row: Bytes) -> None:
        path = self._root / name
        try:
            descriptor = _create(path)
        except FileNotFoundError:  # a key's first block, or someone has deleted a folder
            self._reclaim()
            path.parent.mkdir(mode=0o700, exist_ok=True)
            descriptor = _create(path)
        try:  # in one call, since each costs a turn at the GIL
            if os.writev(descriptor, [_header(name, row), row.data]) < _HEADER_BYTES + row.nbytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        finally:
            os.close(descriptor)

    def _reclaim(self) -> None:
        """Makes the folder again if it was deleted, locks it, and forgets the files that went."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self._root.stat(), os.fstat(self._locked_folder)):
                return
        locked = self._lock_folder()
        os.close(self._locked_folder)
        self._locked_folder = locked
        with self._changing:
            self._files.clear()
            self.used_bytes = 0

    def _lock_folder(self) -> int:
        self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._root.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # ends with the process
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def _scan(self) -> None:
        root = self._root
        found = [file for folder in root.iterdir() for file in list_blocks(root, folder.name)]
        for name, status in sorted(found, key=lambda file: file[1].st_mtime_ns):
            self._note(name, _in_pages(status.st_size))

    def _make_room(self, size: int) -> None:
        while True:
            with self._changing:
                if not self._files or self.used_bytes + size <= self._limit:
                    return
                oldest = next(iter(self._files))
            self._remove(oldest)

    def _remove(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)
        self._forget(name)

    def _note(self, name: str, size: int) -> None:
        with self._changing:
            self._files[name] = _File(size)
            self.used_bytes += size

    def _forget(self, name: str) -> None:
        with self._changing:
            if file := self._files.pop(name, None):
                self.used_bytes -= file.size


def file_size(block_bytes: int) -> int:
    return _in_pages(_HEADER_BYTES + block_bytes)


def _header(name: str, row: Bytes) -> bytes:
    return _MAGIC + checksum(name.encode(), row)


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)


def _in_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE

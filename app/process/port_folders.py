"""Moves what release 0.1.0 left in its default folders, one for each port, into today's."""

import asyncio
import logging
import shutil
import sqlite3
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from headrace.app.batches.schema import EXPECT_ANY_ADAPTER
from headrace.app.storage.data_dir import DataDir, StorageError, storage_errors, sync_folder
from headrace.app.storage.database import Database
from headrace.app.storage.default_folder import default_root
from headrace.app.storage.salvage import copy_row

logger = logging.getLogger("headrace")

_OF_BATCHES = "batch IN (SELECT id FROM batches WHERE {mine})"
_OF_RESPONSES = """id IN (
    WITH RECURSIVE links (id) AS (
        SELECT history FROM responses WHERE {mine}
        UNION SELECT earlier FROM links JOIN histories USING (id)
    ) SELECT id FROM links
)"""
# For each file of format version 1, the rows that a server takes. A table precedes its owner.
_ROWS = {
    "batches.sqlite3": {
        **dict.fromkeys(("answers", "lines", "tallies"), _OF_BATCHES),
        **dict.fromkeys(("batches", "files"), "{mine}"),
    },
    "responses.sqlite3": {"histories": _OF_RESPONSES, "responses": "{mine}"},
}


class PortFolders:
    """Finds the old folders that are this server's to take.

    A server without keys takes the keyless data of every port. One with keys takes the keys' data
    of its own port alone, since nothing else says whether a key of the same name is the same key.
    """

    def __init__(self, port: int, *, keyed: bool) -> None:
        self._mine = "tenant != 'anonymous'" if keyed else "tenant = 'anonymous'"
        self._pending = [p for p in self.left() if not keyed or p.name == f"port-{port}"]
        self._reported: set[Path] = set()

    async def move_into(self, *targets: Database) -> None:
        """Takes each folder that can be taken now. The others are tried at the next call."""
        for path in list(self._pending):
            try:
                await self._move_folder(DataDir(path, shared=False), targets)
            except StorageError as error:
                if path not in self._reported:
                    fields = {"path": str(path), "cause": error.cause}
                    logger.warning("an old data folder is left for now", extra={"fields": fields})
                self._reported.add(path)
            else:
                self._pending.remove(path)

    @staticmethod
    def left() -> list[Path]:
        """Returns the old folders that still hold data."""
        with suppress(OSError):
            return sorted({file.parent for file in default_root().glob("port-*/*.sqlite3")})
        return []

    async def _move_folder(self, old: DataDir, targets: tuple[Database, ...]) -> None:
        with storage_errors(), ExitStack() as stack:
            if targets := tuple(t for t in targets if (old.path / t.format.name).exists()):
                old.claim()
                stack.callback(old.release)
            for target in targets:
                await asyncio.wrap_future(target.submit(partial(self._move_rows, old.path, target)))
            if not any(old.path.glob("*.sqlite3")):
                with suppress(OSError):  # anything else in it stays
                    (old.path / "lock").unlink(missing_ok=True)
                    with suppress(FileNotFoundError):
                        (old.path / "files").rmdir()
                    old.path.rmdir()

    def _move_rows(self, source: Path, target: Database, new: sqlite3.Connection) -> None:
        """Copies, commits, and only then deletes, so that a move cut short can be repeated."""
        path = source / target.format.name
        tables = {t: rows.format(mine=self._mine) for t, rows in _ROWS[path.name].items()}
        with closing(sqlite3.connect(path)) as old:
            old.execute("PRAGMA locking_mode = EXCLUSIVE")  # as it was written
            if old.execute("PRAGMA user_version").fetchone() != (1,):
                return  # it has since been given as --data-dir
            for table, rows in tables.items():
                for row in old.execute(f"SELECT * FROM {table} WHERE {rows}"):
                    copy_row(new, table, row)
                    if table == "files":
                        _move_file(source / "files" / row[0], target.folder.path / "files")
            if target.format.audit:
                target.format.audit(new)
            if "batches" in tables:
                new.execute(EXPECT_ANY_ADAPTER)
            new.commit()
            with old:
                for table, rows in tables.items():
                    old.execute(f"DELETE FROM {table} WHERE {rows}")
            emptied = not any(old.execute(f"SELECT 1 FROM {t}").fetchone() for t in tables)
        if emptied:
            path.unlink()


def _move_file(file: Path, folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    if file.exists():
        shutil.move(file, folder / file.name)
        sync_folder(folder)

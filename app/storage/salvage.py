"""Finds damage in a SQLite file, and replaces the file with the rows that can still be read."""

import logging
import shutil
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from headrace.app.storage.data_dir import sync_folder

logger = logging.getLogger("headrace")

READ_ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError)  # SQLite's message may quote bad bytes

_NOT_THE_FILES_FAULT = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
)
_COLUMNS = (
    "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
    " WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite%' ORDER BY t.name, c.cid"
)


def is_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF not in _NOT_THE_FILES_FAULT


def check_integrity(db: sqlite3.Connection, migrations: Sequence[str]) -> None:
    """Raises a `DatabaseError` if pages, indexes or the names of columns are damaged."""
    (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict)
    with closing(sqlite3.connect(":memory:")) as sound:
        sound.executescript(";".join(migrations))
        if list(map(tuple, db.execute(_COLUMNS))) != sound.execute(_COLUMNS).fetchall():
            raise sqlite3.DatabaseError("its tables are not those of its version")


def salvage(path: Path, migrations: Sequence[str], cause: Exception) -> None:
    """Rebuilds the file, which nobody may have open. The damaged one is kept beside it."""
    rebuilt = path.with_name(f"{path.name}.rebuilt")
    kept = path.with_name(f"{path.name}.damaged-{time.time_ns()}")
    rebuilt.unlink(missing_ok=True)
    try:
        shutil.copyfile(path, kept)
    except OSError:
        kept.unlink(missing_ok=True)
        raise
    with closing(sqlite3.connect(rebuilt)) as new:
        stamp = f"PRAGMA user_version = {len(migrations)}"
        new.executescript(";".join(["PRAGMA auto_vacuum = FULL", "BEGIN", *migrations, stamp]))
        tables = dict.fromkeys(table for table, _ in new.execute(_COLUMNS).fetchall())
        with suppress(*READ_ERRORS):
            _restore_definitions(path, new)
        with closing(_open_leniently(path)) as old:
            incomplete = [table for table in tables if not _copy_readable(old, new, table)]
        new.commit()
    for log in ("journal", "wal"):  # SQLite would apply them to the new file
        path.with_name(f"{path.name}-{log}").unlink(missing_ok=True)
    rebuilt.replace(path)
    sync_folder(path.parent)
    fields = {"path": str(kept), "cause": str(cause), "tables_not_read_whole": incomplete}
    logger.error("a damaged database was rebuilt", extra={"fields": fields})


def copy_row(target: sqlite3.Connection, table: str, row: Sequence[object]) -> None:
    """Inserts a row of this or an earlier version, since a migration only appends columns."""
    columns = [column[1] for column in target.execute(f"PRAGMA table_info({table})")][: len(row)]
    values = ", ".join("?" * len(columns))
    insert = f"INSERT OR IGNORE INTO {table} ({', '.join(columns)}) VALUES ({values})"
    target.execute(insert, row[: len(columns)])


def _open_leniently(path: Path) -> sqlite3.Connection:
    """Opens a file so that a definition that does not parse hides only its own table."""
    db = sqlite3.connect(path)
    db.execute("PRAGMA writable_schema = ON")
    return db


def _restore_definitions(path: Path, sound: sqlite3.Connection) -> None:
    """Gives the damaged file's tables their right definitions, so that their rows can be read."""
    tables = sound.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'").fetchall()
    with closing(_open_leniently(path)) as db, db:
        db.executemany(
            "UPDATE sqlite_master SET name = ?1, tbl_name = ?1, sql = ?2"
            " WHERE type = 'table' AND ?1 IN (name, tbl_name)",
            tables,
        )


def _copy_readable(old: sqlite3.Connection, new: sqlite3.Connection, table: str) -> bool:
    """Reads a table up to the damage, and then back from its end. Tells whether it was whole."""
    for order in ("ASC", "DESC"):
        try:
            for row in old.execute(f"SELECT * FROM {table} ORDER BY rowid {order}"):
                copy_row(new, table, row)
        except READ_ERRORS as error:
            if not is_damage(error):
                raise
        else:
            return True
    return False

"""Which lines of a batch have been answered, and how. A line can hold only one answer."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from itertools import islice
from sqlite3 import Connection
from typing import IO, NamedTuple

from headrace.app.batches.lines import Answer, Json, Line, LineError, Usage
from headrace.app.storage.data_dir import storage_errors
from headrace.app.storage.database import Database, transaction

_PAGE = 500  # lines in a transaction; others wait for the database meanwhile
_LINE_BYTES = 200  # of a line's row and index entry, less its custom_id and its prefix
_MOST_ERRORS = 100  # to list; the output has them all
_COLUMNS = ", ".join(f"lines.{name}" for name in Line._fields)


class Tally(NamedTuple):
    scanned: bool = False
    total: int = 0
    completed: int = 0
    failed: int = 0
    usage: Usage = Usage()


def read_tally(db: Connection, batch: str) -> Tally:
    row = db.execute("SELECT * FROM tallies WHERE batch = ?", [batch]).fetchone()
    if row is None:
        return Tally()
    usage = Usage(*(row[name] for name in Usage._fields))
    return Tally(bool(row["scanned"]), row["total"], row["completed"], row["failed"], usage)


def drop_lines(db: Connection, batch: str) -> None:
    """The tally stays, and counts as failed the lines that have no answer."""
    db.execute("DELETE FROM lines WHERE batch = ?", [batch])
    db.execute("DELETE FROM answers WHERE batch = ?", [batch])
    db.execute("UPDATE tallies SET bytes = 0, failed = total - completed WHERE batch = ?", [batch])


def pin_weights(db: Connection, batch: str, digests: Mapping[str, str | None]) -> None:
    rows = [(batch, name, digest) for name, digest in digests.items()]
    db.executemany("INSERT OR REPLACE INTO weights VALUES (?, ?, ?)", rows)


class Ledger:
    def __init__(self, database: Database, batch: str) -> None:
        self.database = database
        self._batch = batch

    async def fill(self, scanned: Iterator[tuple[Line, LineError | None]]) -> list[Json]:
        """Start again with these lines, and answer the bad ones. Returns the first errors."""
        await self._reset()
        errors: list[Json] = []
        with storage_errors():
            while page := await asyncio.to_thread(lambda: list(islice(scanned, _PAGE))):
                await self._add_lines(page)
                errors += [error.describe(line.number) for line, error in page if error]
                del errors[_MOST_ERRORS:]
        await self._mark_scanned()
        return errors

    @transaction
    def tally(self, db: Connection) -> Tally:
        return read_tally(db, self._batch)

    @transaction
    def has_company(self, db: Connection) -> bool:
        """Whether the database has answers of the model's for some other batch."""
        query = "SELECT 1 FROM tallies WHERE batch != ? AND completed"
        return db.execute(query, [self._batch]).fetchone() is not None

    @transaction
    def pins(self, db: Connection) -> dict[str, str | None]:
        """Returns the digest of each model's weights, or None if any weights will still do."""
        if not read_tally(db, self._batch).completed:
            forget = "UPDATE weights SET digest = NULL WHERE batch = ? AND digest NOT NULL"
            db.execute(forget, [self._batch])
        return dict(db.execute("SELECT name, digest FROM weights WHERE batch = ?", [self._batch]))

    @transaction
    def pin(self, db: Connection, digests: Mapping[str, str | None]) -> None:
        pin_weights(db, self._batch, digests)

    async def unanswered(self) -> AsyncGenerator[Line, None]:
        """In the order in which to run them."""
        after = (b"", 0)
        while page := await self._unanswered_after(*after):
            for line in page:
                yield line
            after = (page[-1].prefix, page[-1].number)

    @transaction
    def record(self, db: Connection, answers: Iterable[Answer]) -> None:
        self._add_answers(db, answers)

    async def export(
        self, successes: IO[bytes], failures: IO[bytes], unanswered: LineError | None = None
    ) -> None:
        """Write a record for each line, in the order of the input."""
        after: int | None = 0
        while after is not None:
            after = await self._export_after(after, successes, failures, unanswered)

    @transaction
    def _reset(self, db: Connection) -> None:
        drop_lines(db, self._batch)
        db.execute("INSERT OR REPLACE INTO tallies (batch) VALUES (?)", [self._batch])

    @transaction
    def _add_lines(self, db: Connection, page: list[tuple[Line, LineError | None]]) -> None:
        rows = [(self._batch, *line) for line, _ in page]
        db.executemany("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)", rows)
        size = sum(_LINE_BYTES + len(ln.custom_id or "") + 2 * len(ln.prefix) for ln, _ in page)
        self._count(db, total=len(page), bytes=size)
        self._add_answers(db, [Answer.of_error(line, error) for line, error in page if error])

    @transaction
    def _mark_scanned(self, db: Connection) -> None:
        self._count(db, scanned=1)

    @transaction
    def _unanswered_after(self, db: Connection, prefix: bytes, number: int) -> list[Line]:
        rows = db.execute(
            f"SELECT {_COLUMNS} FROM lines LEFT JOIN answers USING (batch, number)"
            " WHERE batch = ? AND (prefix, lines.number) > (?, ?) AND ok IS NULL"
            " ORDER BY prefix, lines.number LIMIT ?",
            [self._batch, prefix, number, _PAGE],
        )
        return [Line(*row) for row in rows]

    @transaction
    def _export_after(
        self,
        db: Connection,
        after: int,
        successes: IO[bytes],
        failures: IO[bytes],
        unanswered: LineError | None,
    ) -> int | None:
        last = None
        for ok, record, *columns in db.execute(
            f"SELECT ok, record, {_COLUMNS} FROM lines LEFT JOIN answers USING (batch, number)"
            " WHERE batch = ? AND lines.number > ? ORDER BY lines.number LIMIT ?",
            [self._batch, after, _PAGE],
        ):
            line = Line(*columns)
            if record is not None:
                (successes if ok else failures).write(record)
            elif unanswered:
                failures.write(Answer.of_error(line, unanswered).record)
            last = line.number
        return last

    def _add_answers(self, db: Connection, answers: Iterable[Answer]) -> None:
        insert = "INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)"
        new = [a for a in answers if db.execute(insert, [self._batch, *a[:3]]).rowcount]
        completed = sum(answer.ok for answer in new)
        size = sum(len(answer.record) for answer in new)
        usage = Usage(*map(sum, zip(*(answer.usage for answer in new), strict=True)))
        self._count(
            db, completed=completed, failed=len(new) - completed, bytes=size, **usage._asdict()
        )

    def _count(self, db: Connection, **amounts: int) -> None:
        sums = ", ".join(f"{name} = {name} + ?" for name in amounts)
        db.execute(f"UPDATE tallies SET {sums} WHERE batch = ?", [*amounts.values(), self._batch])

"""The stored format of responses and conversations. A change to it is one more migration."""

import logging
import zlib
from sqlite3 import Connection, Row

import orjson
from pydantic import TypeAdapter

from headrace.app.chat.conversation import Message, Tool
from headrace.app.errors import ApiError
from headrace.app.storage.database import Format
from headrace.engine.errors import InvalidRequestError

logger = logging.getLogger("headrace")

# The names of these classes' fields are part of the stored format.
MESSAGES = TypeAdapter(list[Message])
TOOLS = TypeAdapter(list[Tool])
ITEMS = TypeAdapter(dict[str, Message])

ROW_BYTES = 400  # what a row counts for itself, so that their number is bounded

_VERSION_1 = """
CREATE TABLE histories (id TEXT PRIMARY KEY, earlier TEXT, messages BLOB, tools BLOB);
CREATE INDEX histories_by_earlier ON histories (earlier);
CREATE TABLE responses (id TEXT PRIMARY KEY, tenant TEXT, history TEXT, body BLOB, items BLOB);
CREATE INDEX responses_by_history ON responses (history)
"""

# A pinned row counts against its key's --max-stored-bytes. The others share
# --responses-store-bytes, and are evicted. Triggers keep the totals in `usage`.
_CHARGED = ("histories", "responses", "events", "conversations", "conversation_items")
_CHARGE = """
INSERT INTO usage VALUES ({0}.tenant, {0}.pinned, {1}{0}.bytes)
    ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
"""
_ADD, _TAKE = _CHARGE.format("new", "+"), _CHARGE.format("old", "-")
_TRIGGERS = ";".join(
    f"CREATE TRIGGER {table}_{change.split()[0].lower()} AFTER {change} ON {table} BEGIN {body} END"
    for table in _CHARGED
    for change, body in (("INSERT", _ADD), ("DELETE", _TAKE), ("UPDATE OF bytes", _TAKE + _ADD))
)
_VERSION_2 = f"""
ALTER TABLE histories ADD tenant TEXT DEFAULT '';
ALTER TABLE histories ADD pinned INTEGER DEFAULT 0;
ALTER TABLE histories ADD bytes INTEGER DEFAULT 0;
ALTER TABLE histories ADD checksum INTEGER;
ALTER TABLE responses ADD input BLOB;
ALTER TABLE responses ADD pinned INTEGER DEFAULT 0;
ALTER TABLE responses ADD bytes INTEGER DEFAULT 0;
ALTER TABLE responses ADD checksum INTEGER;
ALTER TABLE responses ADD used_at REAL DEFAULT 0;
CREATE INDEX responses_by_use ON responses (pinned, tenant, used_at);

CREATE TABLE output_items (id TEXT PRIMARY KEY, response TEXT);
CREATE INDEX output_items_by_response ON output_items (response);

CREATE TABLE jobs (  -- background responses that have not ended
    id TEXT PRIMARY KEY, tenant TEXT, request BLOB, checksum INTEGER
);
CREATE TABLE events (  -- of background responses that stream
    response TEXT, number INTEGER, data BLOB,
    tenant TEXT, pinned INTEGER DEFAULT 1, bytes INTEGER, checksum INTEGER,
    PRIMARY KEY (response, number)
);

CREATE TABLE conversations (
    id TEXT PRIMARY KEY, body BLOB,
    tenant TEXT, pinned INTEGER DEFAULT 1, bytes INTEGER, checksum INTEGER
);
CREATE TABLE conversation_items (
    position INTEGER PRIMARY KEY, conversation TEXT, id TEXT, body BLOB,
    tenant TEXT, pinned INTEGER DEFAULT 1, bytes INTEGER, checksum INTEGER,
    UNIQUE (id, conversation)
);
CREATE INDEX conversation_items_in_order ON conversation_items (conversation, position);

CREATE TABLE usage (tenant TEXT, pinned INTEGER, bytes INTEGER, PRIMARY KEY (tenant, pinned));
{_TRIGGERS}
"""

# SQLite has no checksums of its own, so a flipped bit in a text would pass for what was said.
_SUMMED = {
    "histories": ("id", "tenant", "earlier", "messages", "tools"),
    "responses": ("id", "tenant", "history", "body", "items", "input"),
    "jobs": ("id", "tenant", "request"),
    "events": ("response", "tenant", "number", "data"),
    "conversations": ("id", "tenant", "body"),
    "conversation_items": ("id", "tenant", "conversation", "body"),
}
_HISTORIES_OF_RESPONSES = """
WITH RECURSIVE owned (id, tenant) AS (
    SELECT history, tenant FROM responses WHERE checksum IS NULL
    UNION SELECT earlier, owned.tenant FROM owned JOIN histories USING (id)
) SELECT tenant, id FROM owned
"""


def insert(db: Connection, table: str, **row: object) -> None:
    """Adds a row, with its checksum and the size that it is charged."""
    row |= _bookkeeping(table, row)
    names, values = ", ".join(row), ", ".join("?" * len(row))
    db.execute(f"INSERT INTO {table} ({names}) VALUES ({values})", list(row.values()))


def update(db: Connection, table: str, row: Row, **changes: object) -> None:
    """Changes a row that has been read, in a table whose key is `id`."""
    changes |= _bookkeeping(table, dict(row) | changes)
    assignments = ", ".join(f"{name} = ?" for name in changes)
    db.execute(f"UPDATE {table} SET {assignments} WHERE id = ?", [*changes.values(), row["id"]])


def verified(table: str, row: Row | None) -> Row:
    """Returns a row that must exist, or raises a 500 if it is lost or damaged."""
    if row is None or not _is_intact(table, row):
        message = f"One of the stored {table.replace('_', ' ')} that this needs is damaged on disk."
        raise ApiError(500, message, code="data_damaged", headers={"x-should-retry": "false"})
    return row


def audit(db: Connection) -> None:
    """Completes the rows that version 1 wrote, logs the damaged, and counts the totals anew."""
    owners = list(map(tuple, db.execute(_HISTORIES_OF_RESPONSES)))
    db.executemany("UPDATE histories SET tenant = ? WHERE id = ? AND checksum IS NULL", owners)
    for table in ("histories", "responses"):
        for (number,) in db.execute(f"SELECT rowid FROM {table} WHERE checksum IS NULL").fetchall():
            _complete(db, table, number)
    for table in _SUMMED:
        rows = db.execute(f"SELECT * FROM {table}")
        if damaged := [str(row[_SUMMED[table][0]]) for row in rows if not _is_intact(table, row)]:
            fields = {"table": table, "ids": damaged[:100], "count": len(damaged)}
            logger.error("stored rows cannot be read", extra={"fields": fields})
    charged = " UNION ALL ".join(f"SELECT tenant, pinned, bytes FROM {t}" for t in _CHARGED)
    totals = f"SELECT tenant, pinned, sum(bytes) FROM ({charged}) GROUP BY 1, 2"
    counted, kept = (
        {tuple(r) for r in db.execute(q) if r[2]} for q in (totals, "SELECT * FROM usage")
    )
    if counted != kept:  # a sound file is not written to, and so opens on a full disk
        db.execute("DELETE FROM usage")
        db.executemany("INSERT INTO usage VALUES (?, ?, ?)", counted)


def _complete(db: Connection, table: str, number: int) -> None:
    """Gives a row of version 1 its checksum, unless it does not parse."""
    row = db.execute(f"SELECT * FROM {table} WHERE rowid = ?", [number]).fetchone()
    try:
        if table == "histories":
            MESSAGES.validate_json(row["messages"])
            TOOLS.validate_json(row["tools"])
        else:
            orjson.loads(row["body"])
            pairs = [(item, row["id"]) for item in ITEMS.validate_json(row["items"])]
            db.executemany("INSERT OR IGNORE INTO output_items VALUES (?, ?)", pairs)
    except (ValueError, InvalidRequestError):
        return
    update(db, table, row)


def _is_intact(table: str, row: Row) -> bool:
    return bool(row["checksum"] == _bookkeeping(table, dict(row))["checksum"])


def _bookkeeping(table: str, row: dict[str, object]) -> dict[str, int]:
    checksum, size = 0, ROW_BYTES
    for value in map(row.get, _SUMMED[table]):
        data = value if isinstance(value, bytes) else repr(value).encode()
        checksum, size = zlib.crc32(data, checksum), size + len(data)
    return {"checksum": checksum, "bytes": size} if table in _CHARGED else {"checksum": checksum}


FORMAT = Format("responses.sqlite3", (_VERSION_1, _VERSION_2), audit)

"""The turns that lead up to a response, as a chain whose links later responses share."""

import uuid
from collections.abc import Iterator, Sequence
from functools import cached_property
from sqlite3 import Connection, Row

from headrace.app.chat.conversation import Message, Tool
from headrace.app.openai.responses.schema import MESSAGES, ROW_BYTES, TOOLS, insert, verified


class History:
    """What one response added to the history before it. `tools` came with its input items."""

    def __init__(
        self, before: "History | None", messages: Sequence[Message], tools: Sequence[Tool] = ()
    ) -> None:
        self.id = uuid.uuid4().hex
        self.before = before
        self.own_messages = messages
        self.own_tools = tools

    def messages(self) -> list[Message]:
        return [message for link in reversed(list(self.links())) for message in link.own_messages]

    def tools(self) -> list[Tool]:
        return [tool for link in reversed(list(self.links())) for tool in link.own_tools]

    def links(self) -> Iterator["History"]:
        """Yields this link, and then each earlier one."""
        link: History | None = self
        while link:
            yield link
            link = link.before

    @cached_property
    def encoded(self) -> tuple[bytes, bytes]:
        return MESSAGES.dump_json(list(self.own_messages)), TOOLS.dump_json(list(self.own_tools))

    def size(self) -> int:
        """Returns the bytes of the whole chain."""
        return sum(ROW_BYTES + sum(map(len, link.encoded)) for link in self.links())


def read_history(db: Connection, last: str) -> History:
    rows = [verified("histories", _find(db, last))]
    while earlier := rows[-1]["earlier"]:
        rows.append(verified("histories", _find(db, earlier)))
    history = None
    for row in reversed(rows):
        encoded = row["messages"], row["tools"]
        history = History(
            history, MESSAGES.validate_json(encoded[0]), TOOLS.validate_json(encoded[1])
        )
        history.id, history.encoded = row["id"], encoded
    assert history is not None
    return history


def write_history(db: Connection, tenant: str, history: History, *, pinned: bool = False) -> None:
    """Writes each link once, however many responses continue it."""
    for link in history.links():
        if db.execute("SELECT 1 FROM histories WHERE id = ?", [link.id]).fetchone():
            return
        (messages, tools), earlier = link.encoded, link.before and link.before.id
        row = {"id": link.id, "earlier": earlier, "messages": messages, "tools": tools}
        insert(db, "histories", tenant=tenant, pinned=pinned, **row)


def release_history(db: Connection, last: str | None) -> None:
    """Deletes the links of a chain that no response needs any more."""
    needed = (
        "SELECT 1 FROM responses WHERE history = :id"
        " UNION ALL SELECT 1 FROM histories WHERE earlier = :id"
    )
    while last and not db.execute(needed, {"id": last}).fetchone():
        row = db.execute("SELECT earlier FROM histories WHERE id = ?", [last]).fetchone()
        db.execute("DELETE FROM histories WHERE id = ?", [last])
        last = row and row["earlier"]


def _find(db: Connection, name: str) -> Row | None:
    row: Row | None = db.execute("SELECT * FROM histories WHERE id = ?", [name]).fetchone()
    return row

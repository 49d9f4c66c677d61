"""Finished responses, kept in memory for `previous_response_id`, references and retrieval."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from headrace.app.chat.conversation import Message, Tool
from headrace.app.errors import ApiError

_OVERHEAD = 400  # bytes of Python objects around a response, a message, a part or a call


class History:
    """What one response added to the history before it, which it shares and may outlive."""

    def __init__(
        self, before: "History | None", messages: Sequence[Message], tools: Sequence[Tool] = ()
    ) -> None:
        """`tools` are those that input items brought."""
        self.before = before
        self.own_messages = messages
        self.own_tools = tools
        self.own_size = sum(map(_size, messages)) + sum(_OVERHEAD + len(repr(t)) for t in tools)
        self.whole_size: int = self.own_size + (before.whole_size if before else 0)
        self.holders = 0  # its stored response, and the held histories that continue it

    def messages(self) -> list[Message]:
        return [message for link in self._from_start() for message in link.own_messages]

    def tools(self) -> list[Tool]:
        return [tool for link in self._from_start() for tool in link.own_tools]

    def _from_start(self) -> Iterator["History"]:
        links = [self]
        while links[-1].before:
            links.append(links[-1].before)
        return reversed(links)


@dataclass(frozen=True)
class Stored:
    body: bytes  # the response as JSON
    history: History  # every turn up to its end
    items: Mapping[str, Message] = field(default_factory=dict)  # its output, by id

    @property
    def own_size(self) -> int:
        return _OVERHEAD * (1 + len(self.items)) + len(self.body)


class ResponseStore:
    """A key sees only its own. When full, the key that holds the most loses its stalest."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._shelves: dict[str, OrderedDict[str, Stored]] = {}
        self._owners: dict[tuple[str, str], str] = {}  # from a key and an item to its response
        self._sizes: Counter[str] = Counter()

    def put(self, tenant: str, response_id: str, stored: Stored) -> None:
        if stored.own_size + stored.history.whole_size > self._capacity:
            return
        added = stored.own_size + _hold(stored.history)
        while self._sizes.total() + added > self._capacity:
            greediest = max(self._shelves, key=self._sizes.__getitem__)
            self.delete(greediest, next(iter(self._shelves[greediest])))
        self._shelves.setdefault(tenant, OrderedDict())[response_id] = stored
        self._owners.update({(tenant, item_id): response_id for item_id in stored.items})
        self._sizes[tenant] += added

    def get(self, tenant: str, response_id: str, param: str | None = None) -> Stored:
        shelf = self._shelves.get(tenant)
        if shelf is None or response_id not in shelf:
            message = f"No response {response_id!r} is stored for this key. It may have expired."
            code = "previous_response_not_found" if param else "response_not_found"
            raise ApiError(404, message, param=param, code=code)
        shelf.move_to_end(response_id)
        return shelf[response_id]

    def item(self, tenant: str, item_id: str) -> Message:
        if (response_id := self._owners.get((tenant, item_id))) is None:
            message = (
                f"No item {item_id!r} is stored for this key. It may have expired, or `store` was "
                "false; send the item itself."
            )
            raise ApiError(404, message, param="input", code="item_not_found")
        return self.get(tenant, response_id).items[item_id]

    def delete(self, tenant: str, response_id: str) -> None:
        stored = self.get(tenant, response_id)
        self._sizes[tenant] -= stored.own_size + _release(stored.history)
        for item_id in stored.items:
            del self._owners[tenant, item_id]
        del self._shelves[tenant][response_id]
        if not self._shelves[tenant]:
            del self._shelves[tenant]


def _hold(history: History | None) -> int:
    """The bytes that were not held yet."""
    size = 0
    while history is not None:
        history.holders += 1
        if history.holders > 1:
            break
        size, history = size + history.own_size, history.before
    return size


def _release(history: History | None) -> int:
    """The bytes that nothing holds any more."""
    size = 0
    while history is not None:
        history.holders -= 1
        if history.holders:
            break
        size, history = size + history.own_size, history.before
    return size


def _size(message: Message) -> int:
    texts = [part if isinstance(part, str) else part.url for part in message.parts]
    texts += [call.id + call.name + call.arguments for call in message.calls]
    texts.append(message.reasoning + (message.call_id or ""))
    return sum(_OVERHEAD + len(text) * (1 if text.isascii() else 4) for text in texts)

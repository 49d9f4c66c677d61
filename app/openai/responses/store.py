"""Finished responses, kept in memory for `previous_response_id` and for retrieval."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.app.chat.conversation import Message
from headrace.app.errors import ApiError

_OVERHEAD = 400  # bytes of Python objects around a response, a message, a part or a call


@dataclass(frozen=True)
class Stored:
    body: bytes  # the response as JSON
    history: Sequence[Message]  # every turn up to it, so that it outlives those before it
    size: int


class ResponseStore:
    """A key sees only its own. When full, the key that holds the most loses its stalest."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._shelves: dict[str, OrderedDict[str, Stored]] = {}
        self._sizes: Counter[str] = Counter()

    def put(self, tenant: str, response_id: str, body: bytes, history: Sequence[Message]) -> None:
        size = _OVERHEAD + len(body) + sum(map(_size, history))
        if size > self._capacity:
            return
        while self._sizes.total() + size > self._capacity:
            ((greediest, _),) = self._sizes.most_common(1)
            self.delete(greediest, next(iter(self._shelves[greediest])))
        self._shelves.setdefault(tenant, OrderedDict())[response_id] = Stored(body, history, size)
        self._sizes[tenant] += size

    def get(self, tenant: str, response_id: str, param: str | None = None) -> Stored:
        shelf = self._shelves.get(tenant)
        if shelf is None or response_id not in shelf:
            message = f"No response {response_id!r} is stored for this key. It may have expired."
            code = "previous_response_not_found" if param else "response_not_found"
            raise ApiError(404, message, param=param, code=code)
        shelf.move_to_end(response_id)
        return shelf[response_id]

    def delete(self, tenant: str, response_id: str) -> None:
        self._sizes[tenant] -= self.get(tenant, response_id).size
        del self._shelves[tenant][response_id]


def _size(message: Message) -> int:
    texts = [part if isinstance(part, str) else part.url for part in message.parts]
    texts += [call.id + call.name + call.arguments for call in message.calls]
    texts.append(message.reasoning + (message.call_id or ""))
    return sum(_OVERHEAD + len(text) * (1 if text.isascii() else 4) for text in texts)

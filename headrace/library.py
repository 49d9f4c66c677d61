"""`headrace.Engine`: the engine's blocking calls, and chat on the code that HTTP uses."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from headrace.engine.frontend import engine
from headrace.engine.frontend.arguments import read_items, read_params
from headrace.engine.frontend.async_engine import DEFAULT_PARAMS
from headrace.engine.params import SamplingParams

if TYPE_CHECKING:  # only a program that chats needs the gateway's packages
    from headrace.app.library import Chat, ChatResult

Message = Mapping[str, Any]


class Engine(engine.Engine):
    __doc__ = engine.Engine.__doc__

    def chat(
        self,
        conversations: Sequence[Message] | Iterable[Sequence[Message]],
        params: SamplingParams | Iterable[SamplingParams] = DEFAULT_PARAMS,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        progress: bool | None = None,
        **fields: Any,
    ) -> list["ChatResult"]:
        """Answer one list of messages or several, blocking. Returns a result for each.

        Messages, `tools` and `fields` such as `tool_choice` are those of a chat completion.
        """
        listed = read_items(conversations, "conversations", "messages")
        listed = [listed] if isinstance(listed[0], Mapping) else listed
        read = self._chat.read(listed, {"tools": list(tools), **fields})
        pairs = zip(read, read_params(params, len(read)), strict=True)
        items = [partial(self._chat.answer, *pair) for pair in pairs]
        return self._run_items("conversations", items, progress)

    @cached_property
    def _chat(self) -> "Chat":
        from headrace.app.library import Chat

        return Chat(self)

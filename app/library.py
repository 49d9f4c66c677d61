"""Chat for the Python API: the chat route's own function, without HTTP."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from headrace.app.chat.conversation import ToolCall
from headrace.app.chat.events import Finish, Reply
from headrace.app.gateway.catalog import Catalog
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.keys import Keyring
from headrace.app.openai.chat import begin_chat
from headrace.app.openai.chat_request import ChatRequest, ConversationFields
from headrace.app.settings import Settings
from headrace.engine.errors import InvalidRequestError
from headrace.engine.frontend.async_engine import AsyncEngine
from headrace.engine.frontend.offline import blaming
from headrace.engine.outputs import Output, PromptReport
from headrace.engine.params import SamplingParams


@dataclass(frozen=True)
class ChatChoice:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: Finish | None
    output: Output  # before it was parsed: token ids and logprobs

    @property
    def message(self) -> dict[str, Any]:
        """To append to the conversation."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {
            k: v for k, v in optional.items() if v
        }


@dataclass(frozen=True)
class ChatResult:
    prompt: PromptReport
    choices: list[ChatChoice]

    @property
    def text(self) -> str:
        """The first choice's."""
        return self.choices[0].text


class Chat:
    def __init__(self, engine: AsyncEngine) -> None:
        settings = Settings(**vars(engine.options))
        self._gateway = Gateway(Catalog.of(engine, settings), settings, Keyring())

    def read(self, conversations: Sequence[Any], fields: Mapping[str, Any]) -> list[ChatRequest]:
        if unknown := sorted(fields.keys() - ConversationFields.model_fields.keys()):
            raise InvalidRequestError(f"chat takes no argument {unknown[0]}", unknown[0])
        read = []
        for index, messages in enumerate(conversations):
            with blaming("conversations", index):
                read.append(_validate({**fields, "messages": messages}))
                read[-1].conversation()  # so that a bad one is refused before any is answered
        return read

    async def answer(self, request: ChatRequest, params: SamplingParams) -> ChatResult:
        with RequestContext(self._gateway, "python", "chat", None) as ctx:
            ctx.tenant = ""  # that of the engine's other calls, so that they share a cache
            turn = await begin_chat(ctx, request, params)
            choices = []
            for piece in await turn.whole():
                reply = Reply().add(piece.events)
                said = (reply.text, reply.reasoning, reply.calls)
                choices.append(ChatChoice(*said, piece.finish_reason, piece.output))
            return ChatResult(turn.generation.prompts[0], choices)


def _validate(fields: dict[str, Any]) -> ChatRequest:
    try:
        return ChatRequest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InvalidRequestError(f"{place}: {first['msg']}", str(first["loc"][0])) from None

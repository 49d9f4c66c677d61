"""One Responses request, with all that it refers to looked up."""

from dataclasses import dataclass

import orjson

from headrace.app.chat.conversation import Conversation, Message
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.turn import Turn, begin_turn
from headrace.app.openai.responses.history import History
from headrace.app.openai.responses.items import InputItem, join_replies
from headrace.app.openai.responses.listing import Json
from headrace.app.openai.responses.request import ResponsesRequest
from headrace.app.openai.responses.store import Stored

_FIELDS = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}


@dataclass(frozen=True)
class Exchange:
    request: ResponsesRequest
    history: History  # its last link is this request's input
    items: list[Json]  # that input, as it is listed back

    def conversation(self) -> Conversation:
        return self.request.conversation(self.history.messages(), self.history.tools())

    def tool_items(self) -> list[Json]:
        """Returns the input items that bring tools."""
        kinds = ("additional_tools", "tool_search_output")
        return [item for item in self.items if item["type"] in kinds]

    async def begin(self, ctx: RequestContext, conversation: Conversation) -> Turn:
        request = self.request
        return await begin_turn(
            ctx,
            conversation,
            request.to_params(),
            streamed=request.stream,
            priority=request.priority,
            fields=_FIELDS,
        )

    def to_stored(self, response: Json) -> Stored:
        items, history = output_messages(response), self.history
        said = [*history.own_messages, *join_replies(items.values())]
        after = History(history.before, said, history.own_tools)
        return Stored(orjson.dumps(response), after, items, orjson.dumps(self.items))


def output_messages(response: Json) -> dict[str, Message]:
    """Returns the message that each output item means, by the item's id."""
    return {item["id"]: InputItem.model_validate(item).to_message() for item in response["output"]}

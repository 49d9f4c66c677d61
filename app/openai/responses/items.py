"""The items of a Responses request's input, and the messages that they mean."""

import json
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from headrace.app.chat.conversation import (
    ImagePart,
    Message,
    Part,
    Role,
    ToolCall,
    qualified,
    unreadable,
)
from headrace.app.chat.custom_tools import custom_arguments
from headrace.app.chat.fields import Many
from headrace.app.http.routing import Schema
from headrace.app.openai.chat_request import Detail
from headrace.app.openai.responses.summaries import summary_message
from headrace.app.openai.responses.tools import OfferedTool, own_tools
from headrace.engine.errors import InvalidRequestError

_UNREADABLE = {"input_file": "a file", "input_audio": "audio", "input_video_reference": "a video"}

# What a hosted tool did earlier in the conversation. The model reads it as JSON.
_HostedAction = Literal[
    "apply_patch_call",
    "clock_call",
    "code_interpreter_call",
    "computer_call",
    "file_search_call",
    "image_generation_call",
    "local_shell_call",
    "mcp_approval_request",
    "mcp_call",
    "program",
    "shell_call",
    "tool_search_call",
    "video_metadata_call",
    "video_read_call",
    "web_search_call",
]
_HostedReport = Literal[
    "apply_patch_call_output",
    "clock_call_output",
    "computer_call_output",
    "current_time_reminder",
    "local_shell_call_output",
    "mcp_approval_response",
    "mcp_list_tools",
    "program_output",
    "reasoning_deadline",
    "shell_call_output",
    "video_metadata_call_output",
    "video_read_call_output",
]
_HOSTED_ROLES: dict[str, Role] = {
    **dict.fromkeys(get_args(_HostedAction), "assistant"),
    **dict.fromkeys(get_args(_HostedReport), "user"),
}
_MEDIA_FIELDS = {
    "computer_call_output": "output",
    "image_generation_call": "result",
    "video_read_call_output": "output",
}
_REFUSED = {
    "compaction_trigger": "call /v1/responses/compact",
    "configuration_update": "set tools, text and reasoning on the request itself",
}


class InputPart(Schema):
    type: Literal[
        "input_text",
        "output_text",
        "text",
        "reasoning_text",
        "summary_text",
        "refusal",
        "input_image",
        "input_file",
        "input_audio",
        "input_video_reference",
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    file_id: str | None = None
    detail: Detail = "auto"

    def to_part(self, *, in_result: bool) -> Part:
        if self.type in _UNREADABLE or self.file_id is not None:
            what = _UNREADABLE.get(self.type, "an uploaded file")
            return unreadable(what, "input", in_result=in_result)
        name = {"input_image": "image_url", "refusal": "refusal"}.get(self.type, "text")
        value: str = _required(self, name)
        return ImagePart(value, self.detail) if self.type == "input_image" else value


Content = str | Many[InputPart]
# The JSON that a model was made from, which its validator puts in, to be stored.
Given = Annotated[SkipJsonSchema[Any], Field(exclude=True, repr=False)]


class InputItem(Schema):
    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "reasoning",
        "item_reference",
        "compaction",
        "additional_tools",
        "tool_search_output",
        _HostedAction,
        _HostedReport,
    ] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content = ""
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: Content | None = None
    encrypted_content: str = ""
    tools: Many[OfferedTool] = Field(default_factory=list)
    given: Given = None

    @model_validator(mode="before")
    @classmethod
    def _read_type(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kind = str(data.get("type"))
        if kind in _REFUSED:
            raise InvalidRequestError(f"an item of type {kind} is not supported: {_REFUSED[kind]}")
        if kind in _HOSTED_ROLES:
            hidden = ("id", "status", _MEDIA_FIELDS.get(kind))
            shown = {name: value for name, value in data.items() if name not in hidden}
            content = json.dumps(shown, ensure_ascii=False)
            return {"type": kind, "role": _HOSTED_ROLES[kind], "content": content, "given": data}
        if data.get("type") is None and "id" in data and "role" not in data:
            return data | {"type": "item_reference"}
        return data | {"given": data}

    def to_message(self) -> Message:
        """Not for a reference, or an item that only brings tools."""
        if self.type in ("function_call", "custom_tool_call"):
            name = qualified(self.namespace, _required(self, "name"))
            custom = self.type == "custom_tool_call"
            arguments = custom_arguments(self.input) if custom else self.arguments
            return Message(
                "assistant", calls=[ToolCall(_required(self, "call_id"), name, arguments)]
            )
        if self.type in ("function_call_output", "custom_tool_call_output"):
            parts = _parts(_required(self, "output"), in_result=True)
            return Message("tool", parts, call_id=self.call_id)
        if self.type == "compaction":
            return summary_message(self.encrypted_content)
        if self.type == "reasoning":
            thought = Message("assistant", _parts(self.content or self.summary))
            return Message("assistant", reasoning=thought.text)
        role: Role = "system" if self.role == "developer" else _required(self, "role")
        return Message(role, _parts(_required(self, "content")))


def messages_of(items: Iterable[InputItem], stored_item: Callable[[str], Message]) -> list[Message]:
    """Returns what the items say, with each reference looked up by its id."""
    messages = []
    for item in items:
        if item.type == "item_reference":
            messages.append(stored_item(item.id or ""))
        elif item.type == "tool_search_output":
            found = ", ".join(tool.name for tool in own_tools(item.tools))
            messages.append(Message("user", [f"The search found these tools: {found}"]))
        elif item.type != "additional_tools":
            messages.append(item.to_message())
    return join_replies(messages)


def join_replies(messages: Iterable[Message]) -> list[Message]:
    """Items that one reply was split into become one message again."""
    joined: list[Message] = []
    parts: list[Part] = []  # of the latest message, which shares these lists
    calls: list[ToolCall] = []
    for message in messages:
        if joined and _continues(joined[-1], message):
            parts += message.parts
            calls += message.calls
        else:
            parts, calls = list(message.parts), list(message.calls)
            joined.append(Message(message.role, parts, calls, message.reasoning, message.call_id))
    return joined


def _continues(before: Message, message: Message) -> bool:
    if not before.role == message.role == "assistant" or message.reasoning:
        return False
    return bool(message.calls or before.calls) or not before.parts


def _parts(content: str | list[InputPart], *, in_result: bool = False) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [part.to_part(in_result=in_result) for part in content]


def _required(item: InputPart | InputItem, name: str) -> Any:
    if (value := getattr(item, name)) is None:
        raise InvalidRequestError(f"input of type {item.type} needs the field {name}", "input")
    return value

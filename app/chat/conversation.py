"""A conversation as plain values: what each protocol translates its requests into."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import Grammar


@dataclass(frozen=True)
class ImagePart:
    url: str
    detail: str | None = None  # "high" asks for close-ups; anything else is one tile


Role = Literal["system", "user", "assistant", "tool"]
Part = str | ImagePart

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class Message:
    role: Role
    parts: Sequence[Part] = ()
    calls: Sequence[ToolCall] = ()
    reasoning: str = ""
    call_id: str | None = None  # of the call that a tool message answers
    name: str | None = None

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema; None: it takes no arguments
    strict: bool = False
    namespace: str | None = None  # then `name` begins with it and a dot
    custom: bool = False  # its input is free text
    grammar: Grammar | None = None  # of that text

    def __post_init__(self) -> None:
        if not TOOL_NAME.fullmatch(self.name):
            raise InvalidRequestError(
                f"a tool's name must be 1 to 128 letters, digits or _.:/-, not {self.name!r}",
                "tools",
            )
        kind = (self.parameters or {}).get("type", "object")
        if "object" not in (kind if isinstance(kind, list) else [kind]):
            message = f"the parameters of the tool {self.name} must be a schema of type object"
            raise InvalidRequestError(message, "tools")

    @property
    def own_name(self) -> str:
        """Within its namespace."""
        return self.name.removeprefix(qualified(self.namespace, ""))


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None  # only these may be called
    parallel: bool = True
    json_only: bool = False  # the protocol cannot carry arguments that are not JSON


@dataclass(frozen=True)
class Thinking:
    """What a request asks of the model's thought. None leaves a choice to the server."""

    enabled: bool | None = None
    effort: str | None = None
    budget: int | None = None  # in tokens; below 0 there is no limit
    hidden: bool = False  # the thought is left out of the reply


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    omitted: Sequence[str] = ()  # what the request held that the model is not shown
    param: str = "messages"  # the request field that holds the messages, for errors

    def __post_init__(self) -> None:
        if not self.messages:
            raise InvalidRequestError("there must be at least one message", self.param)
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise InvalidRequestError("two tools have the same name", "tools")
        for name in self.tool_choice.names or ():
            if name not in names:
                message = f"tool_choice names {name!r}, which is not among the tools"
                raise InvalidRequestError(message, "tool_choice")
        if self.tool_choice.mode == "required" and not self.callable_tools:
            message = "tool_choice requires a call, but there are no tools that the client runs"
            raise InvalidRequestError(message, "tool_choice")
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message and add_generation_prompt cannot both be true",
                "continue_final_message",
            )

    @property
    def callable_tools(self) -> list[Tool]:
        """Those that the reply may call."""
        choice = self.tool_choice
        if choice.mode == "none":
            return []
        if choice.names is None:
            return list(self.tools)
        names = set(choice.names)
        return [tool for tool in self.tools if tool.name in names]

    @property
    def images(self) -> list[ImagePart]:
        return [image for message in self.messages for image in message.images]


def qualified(namespace: str | None, name: str) -> str:
    """The name by which a model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


def unreadable(what: str, param: str, *, in_result: bool) -> str:
    """A note in place of a tool's result, which an agent cannot take back. Elsewhere, a refusal."""
    if not in_result:
        raise InvalidRequestError(f"this model cannot read {what}; send text instead", param)
    return f"[Left out: {what}, which this model cannot read.]"

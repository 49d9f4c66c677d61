"""The tools of a Responses request: functions, custom tools, and namespaces of them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from pydantic import ConfigDict

from headrace.app.chat.conversation import Tool, ToolChoice, qualified
from headrace.app.chat.custom_tools import custom_tool
from headrace.app.chat.fields import Many
from headrace.app.http.routing import Schema
from headrace.app.openai.chat_request import CustomFormat
from headrace.engine.errors import InvalidRequestError

_OwnType = Literal["function", "custom", "namespace"]
# OpenAI runs these, or only its models know their arguments. Offered, they are left out.
_HostedType = Literal[
    "apply_patch",
    "clock",
    "code_interpreter",
    "computer",
    "computer_use",
    "computer_use_preview",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "programmatic_tool_calling",
    "shell",
    "tool_search",
    "video_read",
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
]


class OfferedTool(Schema):
    model_config = ConfigDict(extra="allow")  # a response echoes its tools

    type: Literal[_OwnType, _HostedType]
    name: str | None = None
    namespace: str | None = None  # where it is chosen, and not defined
    description: str | None = None
    parameters: Any = None
    strict: bool = False
    format: CustomFormat | None = None
    tools: Many["OfferedTool"] | None = None

    @property
    def hosted(self) -> bool:
        return self.type not in ("function", "custom", "namespace")

    def to_tools(self) -> list[Tool]:
        if self.hosted:
            return []
        if self.name is None:
            raise InvalidRequestError(f"a tool of type {self.type} needs a name", "tools")
        if self.type == "custom":
            grammar = self.format.to_grammar() if self.format else None
            return [custom_tool(self.name, self.description, grammar)]
        if self.type == "function":
            if not isinstance(self.parameters, dict | None):
                message = f"the parameters of the tool {self.name} must be a JSON schema"
                raise InvalidRequestError(message, "tools")
            return [Tool(self.name, self.description, self.parameters, self.strict)]
        members = [
            replace(tool, name=qualified(self.name, tool.name), namespace=self.name)
            for tool in own_tools(self.tools or ())
        ]
        if members and self.description:  # said once, with the first
            about = f"{members[0].description or ''}\n\nAbout {self.name}: {self.description}"
            members[0] = replace(members[0], description=about.lstrip())
        return members


class ChosenTools(Schema):
    model_config = ConfigDict(extra="allow")

    type: Literal["function", "custom", "allowed_tools", _HostedType]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Many[OfferedTool] | None = None

    def to_choice(self, offered: list[Tool], *, parallel: bool) -> ToolChoice:
        if self.type in ("function", "custom") and self.name is not None:
            return ToolChoice("required", [qualified(self.namespace, self.name)], parallel=False)
        if self.type == "allowed_tools" and self.mode and self.tools is not None:
            spaces = {tool.name for tool in self.tools if tool.type == "namespace"}
            names = [tool.name for tool in offered if tool.namespace and tool.namespace in spaces]
            single = [tool for tool in self.tools if tool.type in ("function", "custom")]
            names += [qualified(tool.namespace, tool.name or "") for tool in single]
            return ToolChoice(self.mode, names, parallel)
        needs = {"function": "name", "custom": "name", "allowed_tools": "mode and tools"}
        message = f"tool_choice of type {self.type} needs {needs.get(self.type)}"
        if self.type not in needs:
            message = f"tool_choice cannot force {self.type}: this server runs no hosted tools"
        raise InvalidRequestError(message, "tool_choice")


def own_tools(offered: Iterable[OfferedTool]) -> list[Tool]:
    """Those that the client runs."""
    return [tool for given in offered for tool in given.to_tools()]


def hosted_types(offered: Iterable[OfferedTool]) -> list[str]:
    return [
        kind
        for tool in offered
        for kind in ([tool.type] if tool.hosted else hosted_types(tool.tools or ()))
    ]

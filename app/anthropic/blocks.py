"""The content blocks and tools of a Messages request, and what they mean."""

import json
from typing import Any, Literal

from pydantic import Field, model_validator

from headrace.app.chat.conversation import ImagePart, Message, Part, Tool, ToolCall, unreadable
from headrace.app.chat.fields import Many
from headrace.app.http.routing import Schema
from headrace.engine.errors import InvalidRequestError

# What a hosted tool did earlier in the conversation. The model reads it as JSON.
_RECORDS = {
    "advisor_tool_result",
    "bash_code_execution_tool_result",
    "browser_state",
    "code_execution_tool_result",
    "container_upload",
    "mcp_tool_listing",
    "mcp_tool_result",
    "mcp_tool_use",
    "server_tool_use",
    "text_editor_code_execution_tool_result",
    "tool_search_tool_result",
    "web_fetch_tool_result",
    "web_search_tool_result",
}
# Anthropic runs these tools, or only its models know their arguments. Offered, they are left out.
_HOSTED_TYPE = r"[a-z0-9_]{1,64}_\d{8}|tool_search_tool_(bm25|regex)|mcp_toolset"
_OPAQUE_FIELDS = {"cache_control", "encrypted_content", "encrypted_stdout"}


class Cacheable(Schema):
    cache_control: dict[str, Any] | None = None


class InputTool(Cacheable):
    type: str = Field("custom", pattern=f"^(custom|{_HOSTED_TYPE})$")
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Many[Any] = Field(default_factory=list)
    strict: bool = False

    def to_tool(self) -> Tool:
        if self.name is None or self.input_schema is None:
            raise InvalidRequestError("a tool needs a name and an input_schema", "tools")
        about = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            about = f"{about or ''}\nExamples of its arguments: {examples}".lstrip()
        return Tool(self.name, about, self.input_schema, self.strict)


class Source(Schema):
    type: Literal["base64", "url", "text", "content", "file"]
    media_type: str = "image/png"
    data: str = ""
    url: str = ""
    content: "str | Many[PlainBlock]" = ""


class PlainBlock(Cacheable):
    """One that may stand anywhere, a tool's result included."""

    type: Literal["text", "image", "document", "search_result", "tool_reference"]
    text: str | None = None
    source: Source | str | None = None
    title: str = ""
    context: str = ""
    tool_name: str = ""
    content: "str | Many[PlainBlock]" = ""

    @model_validator(mode="before")
    @classmethod
    def _record_as_text(cls, data: Any) -> Any:
        if not isinstance(data, dict) or str(data.get("type")) not in _RECORDS:
            return data
        text = json.dumps(_legible(data), ensure_ascii=False)
        return {"type": "text", "text": text, "cache_control": data.get("cache_control")}

    def to_parts(self, *, in_result: bool) -> list[Part]:
        kind, source = self.type, self.source
        if kind == "text" and self.text is not None:
            return [self.text]
        if kind == "tool_reference":
            return [f"The tool {self.tool_name} is available."]
        if kind == "search_result" and isinstance(source, str):
            return [self.title, source, *to_parts(self.content, in_result=in_result)]
        if kind in ("image", "document") and isinstance(source, Source):
            return self._from_source(source, in_result=in_result)
        if kind in ("text", "image", "document", "search_result"):
            needed = "text" if kind == "text" else "source"
            raise InvalidRequestError(f"a block of type {kind} needs `{needed}`", "messages")
        return []

    def _from_source(self, source: Source, *, in_result: bool) -> list[Part]:
        heading = [line for line in (self.title, self.context) if line]
        if source.type in ("text", "content"):
            return [*heading, *to_parts(source.content or source.data, in_result=in_result)]
        if source.type == "file" or self.type == "document":
            what = "an uploaded file" if source.type == "file" else "a PDF"
            return [*heading, unreadable(what, "messages", in_result=in_result)]
        inline = f"data:{source.media_type};base64,{source.data}"
        return [ImagePart(source.url if source.type == "url" else inline, "auto")]


class ChangedTool(Schema):
    """A tool that is added or removed in the middle of a conversation."""

    type: Literal[
        "tool_reference", "tool_definition", "mcp_tool_reference", "mcp_toolset_reference"
    ]
    name: str = ""
    definition: InputTool | None = None


class Block(PlainBlock):
    type: Literal[  # type: ignore[assignment]
        "text",
        "image",
        "document",
        "search_result",
        "tool_reference",
        "tool_use",
        "tool_result",
        "thinking",
        "redacted_thinking",
        "compaction",
        "fallback",
        "tool_addition",
        "tool_removal",
    ]
    thinking: str = ""
    id: str = ""
    name: str | None = None
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    is_error: bool = False
    tool: ChangedTool | None = None
    tool_changes: "Many[Block]" = Field(default_factory=list)

    @property
    def summarizes(self) -> bool:
        """Whether it stands for all that came before it. A compaction that failed has no text."""
        return self.type == "compaction" and bool(self.content)

    def to_parts(self, *, in_result: bool) -> list[Part]:
        return to_parts(self.content) if self.summarizes else super().to_parts(in_result=in_result)

    def to_call(self) -> ToolCall:
        if self.name is None:
            raise InvalidRequestError("a tool_use block needs a name", "messages")
        return ToolCall(self.id, self.name, json.dumps(self.input, ensure_ascii=False))

    def to_result(self) -> Message:
        failed: list[Part] = ["Error: "] if self.is_error else []
        parts = to_parts(self.content, in_result=True)
        return Message("tool", failed + parts, call_id=self.tool_use_id)


def to_parts(
    content: str | list[Block] | list[PlainBlock], *, in_result: bool = False
) -> list[Part]:
    """Text blocks are separate paragraphs, so a line break stands between two."""
    if isinstance(content, str):
        return [content]
    parts: list[Part] = []
    for part in (part for block in content for part in block.to_parts(in_result=in_result)):
        follows_text = isinstance(part, str) and parts and isinstance(parts[-1], str)
        parts.append(f"\n{part}" if follows_text else part)
    return parts


def _legible(value: Any) -> Any:
    if isinstance(value, list):
        return [_legible(item) for item in value]
    if not isinstance(value, dict):
        return value
    hidden = _OPAQUE_FIELDS | ({"data"} if value.get("type") == "base64" else set())
    return {name: _legible(item) for name, item in value.items() if name not in hidden}

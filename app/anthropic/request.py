"""The body of a Messages request, and the conversation that it means."""

import json
from typing import Any, ClassVar, Literal

from pydantic import Field

from headrace.app.chat.conversation import (
    Conversation,
    ImagePart,
    Message,
    Part,
    Tool,
    ToolCall,
    ToolChoice,
    effort_kwargs,
)
from headrace.app.chat.fields import Many
from headrace.app.http.routing import Schema
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import Grammar, SamplingParams


class Cacheable(Schema):
    cache_control: dict[str, Any] | None = None


class Source(Schema):
    type: Literal["base64", "url"]
    media_type: str = "image/png"
    data: str = ""
    url: str = ""


class PlainBlock(Cacheable):
    type: Literal["text", "image"]
    text: str | None = None
    source: Source | None = None


class Block(Cacheable):
    type: Literal["text", "image", "tool_use", "tool_result", "thinking", "redacted_thinking"]
    text: str | None = None
    source: Source | None = None
    thinking: str = ""
    id: str = ""
    name: str | None = None
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: str | Many[PlainBlock] = ""
    is_error: bool = False

    def to_call(self) -> ToolCall:
        if self.name is None:
            raise InvalidRequestError("a tool_use block needs a name", "messages")
        return ToolCall(self.id, self.name, json.dumps(self.input, ensure_ascii=False))

    def to_result(self) -> Message:
        failed: list[Part] = ["Error: "] if self.is_error else []
        return Message("tool", failed + _parts(self.content), call_id=self.tool_use_id)


class InputMessage(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Block]

    def to_messages(self) -> list[Message]:
        """Each tool result is a message of its own, before what else the user says."""
        blocks = [] if isinstance(self.content, str) else self.content
        results = [block.to_result() for block in blocks if block.type == "tool_result"]
        calls = [block.to_call() for block in blocks if block.type == "tool_use"]
        if (calls and self.role != "assistant") or (results and self.role != "user"):
            message = "tool_use belongs in an assistant message, and tool_result in a user message"
            raise InvalidRequestError(message, "messages")
        parts, thought = _parts(self.content), "".join(block.thinking for block in blocks)
        if results and not parts:
            return results
        return [*results, Message(self.role, parts, calls, thought)]


class InputTool(Cacheable):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class ChosenTool(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def to_choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", [self.name or ""], parallel=False)
        mode: Literal["auto", "none", "required"] = "required" if self.type == "any" else self.type
        return ToolChoice(mode, None, not self.disable_parallel_tool_use, json_only=True)


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Schema):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Schema):
    format: OutputFormat | None = None
    effort: str | None = None


class CountRequest(Cacheable):
    unhonoured: ClassVar = {"container": (), "mcp_servers": ([],)}

    model: str | None = None
    system: str | Many[PlainBlock] = ""
    messages: Many[InputMessage] = Field(min_length=1)
    tools: Many[InputTool] = Field(default_factory=list)
    tool_choice: ChosenTool = ChosenTool()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def conversation(self) -> Conversation:
        messages = [Message("system", _parts(self.system))] if self.system else []
        messages += [message for given in self.messages for message in given.to_messages()]
        last = messages[-1]
        prefilled = last.role == "assistant" and not last.calls
        if prefilled and not last.text and len(messages) > 1:
            messages, prefilled = messages[:-1], False
        kwargs = effort_kwargs(self.output_config.effort)
        if self.thinking:
            kwargs["enable_thinking"] = self.thinking.type != "disabled"
        return Conversation(
            messages=messages,
            tools=[Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools],
            tool_choice=self.tool_choice.to_choice(),
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            template_kwargs=kwargs | self.chat_template_kwargs,
        )


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=1)
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = None
    top_k: int | None = Field(None, lt=1 << 63)
    stop_sequences: Many[str] = Field(default_factory=list)
    output_format: OutputFormat | None = None  # the older place of output_config.format

    @property
    def asks_for_caching(self) -> bool:
        contents = [self.system, *(message.content for message in self.messages)]
        blocks = [
            block for content in contents if not isinstance(content, str) for block in content
        ]
        return any(item.cache_control for item in (self, *self.tools, *blocks))

    def to_params(self) -> SamplingParams:
        wanted = self.output_config.format or self.output_format
        grammar = None
        if wanted is not None:
            source = json.dumps(wanted.schema_, ensure_ascii=False)
            grammar = Grammar("json", source, "output_config.format")
        return SamplingParams(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=tuple(self.stop_sequences),
            grammar=grammar,
        )


def _parts(content: str | list[Block] | list[PlainBlock]) -> list[Part]:
    """Text blocks are separate paragraphs, so a line break stands between two."""
    if isinstance(content, str):
        return [content]
    parts: list[Part] = []
    for block in content:
        if block.type == "text" and block.text is not None:
            parts.append(f"\n{block.text}" if parts and isinstance(parts[-1], str) else block.text)
        elif block.type == "image" and (source := block.source):
            inline = f"data:{source.media_type};base64,{source.data}"
            parts.append(ImagePart(source.url if source.type == "url" else inline, "auto"))
        elif block.type in ("text", "image"):
            needed = "text" if block.type == "text" else "source"
            raise InvalidRequestError(f"a block of type {block.type} needs `{needed}`", "messages")
    return parts

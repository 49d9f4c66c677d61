"""The body of a Messages request, and the conversation that it means."""

import json
import re
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from headrace.app.anthropic.blocks import Block, Cacheable, InputTool, PlainBlock, to_parts
from headrace.app.chat.conversation import Conversation, Message, ToolChoice
from headrace.app.chat.fields import Many
from headrace.app.http.routing import Schema
from headrace.app.http.thinking_fields import ThinkingOptions
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import Grammar, SamplingParams

# Claude Code changes it from call to call, so it would spoil the cache of all that follows.
_BILLING = "x-anthropic-billing-header"
_BILLING_LINE = re.compile(rf"\A{_BILLING}:.*\n*")


class OutputFormat(Schema):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Schema):
    format: OutputFormat | None = None
    effort: str | None = None


class InputMessage(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Block] = ""
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "system":
            raise InvalidRequestError(f"a {self.role} message needs content", "messages")
        return self

    @property
    def blocks(self) -> list[Block]:
        return [] if isinstance(self.content, str) else self.content

    def to_messages(self) -> list[Message]:
        """Each tool result is a message of its own, before what else the user says."""
        blocks = self.blocks
        results = [block.to_result() for block in blocks if block.type == "tool_result"]
        calls = [block.to_call() for block in blocks if block.type == "tool_use"]
        if (calls and self.role != "assistant") or (results and self.role != "user"):
            message = "tool_use belongs in an assistant message, and tool_result in a user message"
            raise InvalidRequestError(message, "messages")
        parts, thought = to_parts(self.content), "".join(block.thinking for block in blocks)
        if (results or self.role == "system") and not any(parts):
            return results
        return [*results, Message(self.role, parts, calls, thought)]


class ChosenTool(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def to_choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", [self.name or ""], parallel=False)
        mode: Literal["auto", "none", "required"] = "required" if self.type == "any" else self.type
        return ToolChoice(mode, None, not self.disable_parallel_tool_use, json_only=True)


class CountRequest(Cacheable):
    unhonoured: ClassVar = {"compaction": (), "container": (), "mcp_servers": ([],), "thread": ()}

    model: str | None = None
    system: str | Many[PlainBlock] = ""
    messages: Many[InputMessage] = Field(min_length=1)
    tools: Many[InputTool] = Field(default_factory=list)
    tool_choice: ChosenTool = ChosenTool()
    thinking: ThinkingOptions = ThinkingOptions(type="disabled")
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def conversation(self) -> Conversation:
        system, omitted = to_parts(self.system), []
        if system and isinstance(system[0], str) and system[0].startswith(f"{_BILLING}:"):
            whole = Message("system", system)
            system, omitted = [_BILLING_LINE.sub("", whole.text), *whole.images], [_BILLING]
        tools = self._current_tools()
        omitted += [tool.type for tool in tools if tool.type != "custom"]
        messages = [Message("system", system)] if any(system) else []
        messages += [message for given in self._shown() for message in given.to_messages()]
        last = messages[-1] if messages else Message("user")
        prefilled = last.role == "assistant" and not last.calls
        if prefilled and not last.text and len(messages) > 1:
            messages, prefilled = messages[:-1], False
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        efforts = [None, *(config.effort for config in configs if config and config.effort)]
        return Conversation(
            messages=messages,
            tools=[tool.to_tool() for tool in tools if tool.type == "custom"],
            tool_choice=self.tool_choice.to_choice(),
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            thinking=self.thinking.to_thinking(efforts[-1]),
            template_kwargs=self.chat_template_kwargs,
            omitted=omitted,
        )

    def _shown(self) -> list[InputMessage]:
        """Returns the messages from the latest summary on, without those that have been cleared."""
        shown: list[InputMessage] = []
        for message in self.messages:
            if summaries := [at for at, block in enumerate(message.blocks) if block.summarizes]:
                rest = message.blocks[summaries[-1] :]
                message, shown = message.model_copy(update={"content": rest}), []
            shown.append(message)
        asked = max((at for at, message in enumerate(shown) if message.role == "user"), default=0)
        return [m for at, m in enumerate(shown) if m.clear_at == "never" or at >= asked]

    def _current_tools(self) -> list[InputTool]:
        """Returns the tools on offer, after those that the messages add and remove."""
        added: dict[str | None, InputTool] = {}
        removed: set[str | None] = set()
        blocks = (block for message in self.messages for block in message.blocks)
        for change in (change for block in blocks for change in (block, *block.tool_changes)):
            if (tool := change.tool) is None or tool.type.startswith("mcp"):
                continue
            name = tool.definition.name if tool.definition else tool.name
            (removed.add if change.type == "tool_removal" else removed.discard)(name)
            if tool.definition:
                added[name] = tool.definition
        kept = [tool for tool in self.tools if tool.name not in added]
        return [tool for tool in (*kept, *added.values()) if tool.name not in removed]


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=0)
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = None
    top_k: int | None = Field(None, lt=1 << 63)
    stop_sequences: Many[str] = Field(default_factory=list)
    cache_salt: str = Field("", max_length=1024)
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
            cache_salt=self.cache_salt,
        )

"""The body of a Responses request, and the conversation that it means."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from headrace.app.chat.conversation import Conversation, Message, Tool, ToolChoice, effort_kwargs
from headrace.app.chat.fields import Many
from headrace.app.http.routing import Schema
from headrace.app.openai.chat_request import Effort, Verbosity
from headrace.app.openai.responses.items import InputItem, join_replies
from headrace.app.openai.responses.tools import ChosenTools, OfferedTool, hosted_types, own_tools
from headrace.app.openai.sampling import JsonSchemaFormat, ResponseFormat, SamplingRequest, Texts
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import Grammar, SamplingParams


class TextFormat(JsonSchemaFormat):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Schema):
    verbosity: Verbosity | None = None
    format: TextFormat = TextFormat(schema=None)


class ReasoningOptions(Schema):
    effort: Effort | None = None


class ResponsesRequest(SamplingRequest):
    unhonoured: ClassVar = SamplingRequest.unhonoured | {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "n": (1,),
        "prompt": (),
        "prompt_logprobs": (),
        "return_token_ids": (False,),
    }

    input: str | Many[InputItem] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = Field(default_factory=dict)
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Many[OfferedTool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Texts = Field(default_factory=list)
    top_logprobs: int = Field(0, ge=0)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def messages(self, stored_item: Callable[[str], Message]) -> list[Message]:
        """The input, with each reference looked up by its id."""
        if isinstance(self.input, str):
            return [Message("user", [self.input])]
        messages = []
        for item in self.input:
            if item.type == "item_reference":
                messages.append(stored_item(item.id or ""))
            elif item.type == "tool_search_output":
                found = ", ".join(tool.name for tool in own_tools(item.tools))
                messages.append(Message("user", [f"The search found these tools: {found}"]))
            elif item.type != "additional_tools":
                messages.append(item.to_message())
        return join_replies(messages)

    def brought_tools(self) -> list[OfferedTool]:
        """Those in the input's items."""
        items = [] if isinstance(self.input, str) else self.input
        return [tool for item in items for tool in item.tools]

    def conversation(self, history: Sequence[Message], brought: Sequence[Tool]) -> Conversation:
        """`history` and `brought` include those of this request's input."""
        instructions = [Message("system", [self.instructions])] if self.instructions else []
        tools = own_tools(self.tools)
        named = {tool.name for tool in tools}
        tools += {tool.name: tool for tool in brought if tool.name not in named}.values()
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        hints = effort_kwargs(self.reasoning.effort, self.text.verbosity)
        return Conversation(
            messages=[*instructions, *history],
            tools=tools,
            tool_choice=ToolChoice(choice, None, parallel)
            if isinstance(choice, str)
            else choice.to_choice(tools, parallel=parallel),
            template_kwargs=hints | self.chat_template_kwargs,
            omitted=hosted_types([*self.tools, *self.brought_tools()]),
            param="input",
        )

    def to_grammar(self) -> Grammar | None:
        wanted, other = self.text.format, super().to_grammar()
        if wanted.type == "text":
            return other
        if other is not None:
            raise InvalidRequestError(f"give either text.format or {other.param}", other.param)
        if wanted.type == "json_schema" and wanted.schema_ is None:
            raise InvalidRequestError("text.format needs a schema", "text.format")
        grammar = ResponseFormat(type=wanted.type, json_schema=wanted).to_grammar()
        return grammar and replace(grammar, param="text.format")

    def to_params(self, **overrides: Any) -> SamplingParams:
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        values = {
            "max_tokens": self.max_output_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if scored else None,
        }
        return super().to_params(**values | overrides)

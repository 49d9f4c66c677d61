"""The body of a Responses request, and the conversation that it means."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from headrace.app.chat.conversation import Conversation, Message, Tool, ToolChoice
from headrace.app.chat.fields import Many
from headrace.app.http.routing import Schema
from headrace.app.http.thinking_fields import ThinkingFields
from headrace.app.openai.chat_request import Verbosity, verbosity_kwargs
from headrace.app.openai.responses.items import Given, InputItem
from headrace.app.openai.responses.tools import ChosenTools, OfferedTool, hosted_types, own_tools
from headrace.app.openai.sampling import JsonSchemaFormat, ResponseFormat, SamplingRequest, Texts
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import Grammar, SamplingParams


class TextFormat(JsonSchemaFormat):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Schema):
    verbosity: Verbosity | None = None
    format: TextFormat = TextFormat(schema=None)


class ConversationReference(Schema):
    id: str


class ResponsesRequest(ThinkingFields, SamplingRequest):
    unhonoured: ClassVar = SamplingRequest.unhonoured | {
        **ThinkingFields.unhonoured,
        "context_management": ([],),
        "moderation": (),
        "n": (1,),
        "prompt": (),
        "prompt_logprobs": (),
        "return_token_ids": (False,),
    }

    input: str | Many[InputItem] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    within: str | ConversationReference | None = Field(None, alias="conversation")
    background: bool = False
    store: bool = True
    metadata: dict[str, str] = Field(default_factory=dict)
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Many[OfferedTool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: Texts = Field(default_factory=list)
    top_logprobs: int = Field(0, ge=0)
    given: Given = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _keep_given(cls, data: Any) -> Any:
        return data | {"given": data} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.conversation_id is not None and self.previous_response_id:
            message = "give either conversation or previous_response_id"
            raise InvalidRequestError(message, "conversation")
        if self.background and not self.store:
            raise InvalidRequestError("a background response needs store to be true", "store")
        return self

    @property
    def conversation_id(self) -> str | None:
        return self.within.id if isinstance(self.within, ConversationReference) else self.within

    def items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [InputItem.model_validate({"role": "user", "content": self.input})]
        return self.input

    def brought_tools(self) -> list[OfferedTool]:
        """Those in the input's items."""
        return [tool for item in self.items() for tool in item.tools]

    def conversation(self, history: Sequence[Message], brought: Sequence[Tool]) -> Conversation:
        """`history` and `brought` include those of this request's input."""
        instructions = [Message("system", [self.instructions])] if self.instructions else []
        tools = own_tools(self.tools)
        named = {tool.name for tool in tools}
        tools += {tool.name: tool for tool in brought if tool.name not in named}.values()
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        return Conversation(
            messages=[*instructions, *history],
            tools=tools,
            tool_choice=ToolChoice(choice, None, parallel)
            if isinstance(choice, str)
            else choice.to_choice(tools, parallel=parallel),
            thinking=self.to_thinking(),
            template_kwargs=verbosity_kwargs(self.text.verbosity) | self.chat_template_kwargs,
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

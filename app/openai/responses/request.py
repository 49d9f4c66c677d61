"""The body of a Responses request, and the conversation that it means."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from headrace.app.chat.conversation import (
    Conversation,
    ImagePart,
    Message,
    Part,
    Role,
    ToolCall,
    ToolChoice,
    effort_kwargs,
)
from headrace.app.chat.fields import Many
from headrace.app.http.routing import Schema
from headrace.app.openai.chat_request import Detail, Effort, Function
from headrace.app.openai.sampling import JsonSchemaFormat, ResponseFormat, SamplingRequest, Texts
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import Grammar, SamplingParams


class InputPart(Schema):
    unhonoured: ClassVar = {"file_id": ()}

    type: Literal[
        "input_text",
        "output_text",
        "text",
        "reasoning_text",
        "summary_text",
        "refusal",
        "input_image",
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: Detail = "auto"

    def to_part(self) -> Part:
        name = {"input_image": "image_url", "refusal": "refusal"}.get(self.type, "text")
        value: str = _required(self, name)
        return ImagePart(value, self.detail) if self.type == "input_image" else value


Content = str | Many[InputPart]


class InputItem(Schema):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content = ""
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""
    output: Content | None = None

    def to_message(self) -> Message:
        if self.type == "function_call":
            call = ToolCall(_required(self, "call_id"), _required(self, "name"), self.arguments)
            return Message("assistant", calls=[call])
        if self.type == "function_call_output":
            parts = _parts(_required(self, "output"))
            return Message("tool", parts, call_id=_required(self, "call_id"))
        if self.type == "reasoning":
            thought = Message("assistant", _parts(self.content or self.summary))
            return Message("assistant", reasoning=thought.text)
        role: Role = "system" if self.role == "developer" else _required(self, "role")
        return Message(role, _parts(_required(self, "content")))


class _OfTypeFunction(Schema):
    type: Literal["function"]


class FunctionTool(Function, _OfTypeFunction):
    """The last base's fields are checked first, so a hosted tool is refused for its type."""


class ChosenTools(Schema):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Many[FunctionTool] | None = None


class TextFormat(JsonSchemaFormat):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Schema):
    unhonoured: ClassVar = {"verbosity": ("medium",)}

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
    tools: Many[FunctionTool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Texts = Field(default_factory=list)
    top_logprobs: int = Field(0, ge=0)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def messages(self) -> list[Message]:
        """The input. Items that one reply was split into become one message again."""
        if isinstance(self.input, str):
            return [Message("user", [self.input])]
        messages: list[Message] = []
        for message in (item.to_message() for item in self.input):
            before = messages[-1] if messages else None
            if before and _continues(before, message):
                parts, calls = [*before.parts, *message.parts], [*before.calls, *message.calls]
                messages[-1] = replace(before, parts=parts, calls=calls)
            else:
                messages.append(message)
        return messages

    def conversation(self, history: Sequence[Message]) -> Conversation:
        """`history` includes this request's input."""
        instructions = [Message("system", [self.instructions])] if self.instructions else []
        return Conversation(
            messages=[*instructions, *history],
            tools=[tool.to_tool() for tool in self.tools],
            tool_choice=self._tool_choice(),
            template_kwargs=effort_kwargs(self.reasoning.effort) | self.chat_template_kwargs,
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

    def _tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return ToolChoice(choice, None, parallel)
        if choice.type == "function":
            return ToolChoice(
                "required", [_required(choice, "name", "tool_choice")], parallel=False
            )
        names = [tool.name for tool in _required(choice, "tools", "tool_choice")]
        return ToolChoice(_required(choice, "mode", "tool_choice"), names, parallel)


def _continues(before: Message, message: Message) -> bool:
    if not before.role == message.role == "assistant" or message.reasoning:
        return False
    return bool(message.calls or before.calls) or not before.parts


def _parts(content: str | list[InputPart]) -> list[Part]:
    return [content] if isinstance(content, str) else [part.to_part() for part in content]


def _required(item: InputPart | InputItem | ChosenTools, name: str, param: str = "input") -> Any:
    if (value := getattr(item, name)) is None:
        raise InvalidRequestError(f"{param} of type {item.type} needs the field {name}", param)
    return value

"""The body of a chat completion request, and the conversation that it means."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from headrace.app.chat.conversation import (
    Conversation,
    ImagePart,
    Message,
    Part,
    Role,
    Tool,
    ToolCall,
    ToolChoice,
    unreadable,
)
from headrace.app.chat.custom_tools import custom_arguments, custom_tool
from headrace.app.chat.fields import Many
from headrace.app.http.routing import Schema
from headrace.app.http.thinking_fields import ThinkingFields
from headrace.app.openai.sampling import SamplingRequest
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import Grammar, SamplingParams

Detail = Literal["auto", "low", "high", "original"]
Verbosity = Literal["low", "medium", "high"]

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def verbosity_kwargs(verbosity: Verbosity | None) -> dict[str, Any]:
    return {"verbosity": verbosity} if verbosity else {}


class ImageUrl(Schema):
    url: str
    detail: Detail = "auto"


class ContentPart(Schema):
    type: Literal["text", "image_url", "refusal", "input_audio", "file"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None

    def to_part(self, *, in_result: bool) -> Part:
        if self.type in ("input_audio", "file"):
            what = "a file" if self.type == "file" else "audio"
            return unreadable(what, "messages", in_result=in_result)
        value: ImageUrl | str | None = getattr(self, self.type)
        if value is None:
            message = f"a content part of type {self.type} needs the field {self.type}"
            raise InvalidRequestError(message, "messages")
        if isinstance(value, ImageUrl):
            return ImagePart(value.url, value.detail)
        return ImagePart(value, "auto") if self.type == "image_url" else value


class FunctionCall(Schema):
    name: str
    arguments: str = ""


class CustomCall(Schema):
    name: str
    input: str = ""


class MessageToolCall(Schema):
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def to_call(self) -> ToolCall:
        if self.type == "function" and self.function:
            return ToolCall(self.id, self.function.name, self.function.arguments)
        if self.type == "custom" and self.custom:
            return ToolCall(self.id, self.custom.name, custom_arguments(self.custom.input))
        raise InvalidRequestError(f"a tool call needs the field {self.type}", "messages")


class ChatMessage(Schema):
    unhonoured: ClassVar = {"audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Many[ContentPart] | None = None
    name: str | None = None
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Many[MessageToolCall] = Field(default_factory=list)
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None

    def to_message(self) -> Message:
        role = _ROLES[self.role]
        if self.content is None and role in ("system", "user"):
            raise InvalidRequestError(f"a {self.role} message needs content", "messages")
        calls = [call.to_call() for call in self.tool_calls]
        if older := self.function_call:
            calls.append(ToolCall("", older.name, older.arguments))
        if calls and role != "assistant":
            raise InvalidRequestError("only an assistant message can have tool_calls", "messages")
        content = self.content or self.refusal
        return Message(
            role,
            [content]
            if isinstance(content, str)
            else [part.to_part(in_result=role == "tool") for part in content],
            calls,
            self.reasoning_content or self.reasoning,
            self.tool_call_id,
            self.name,
        )


class Function(Schema):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class CustomGrammar(Schema):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomFormat(CustomGrammar):
    """Chat nests the grammar's fields, and Responses does not."""

    type: Literal["text", "grammar"]
    grammar: CustomGrammar | None = None

    def to_grammar(self) -> Grammar | None:
        if self.type == "text":
            return None
        given = self.grammar or self
        if not given.definition:
            raise InvalidRequestError("a custom tool's grammar needs a definition", "tools")
        return Grammar("regex" if given.syntax == "regex" else "grammar", given.definition, "tools")


class Custom(Schema):
    name: str
    description: str | None = None
    format: CustomFormat = CustomFormat(type="text")

    def to_tool(self) -> Tool:
        return custom_tool(self.name, self.description, self.format.to_grammar())


class ChatTool(Schema):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    def to_tool(self) -> Tool:
        if (given := self.function if self.type == "function" else self.custom) is None:
            raise InvalidRequestError(f"a tool of type {self.type} needs that field", "tools")
        return given.to_tool()


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Many[ChatTool]


class ChosenTools(Schema):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    function: Function | None = None
    custom: Custom | None = None
    allowed_tools: AllowedTools | None = None


class ConversationFields(ThinkingFields):
    """All that decides the prompt."""

    messages: Many[ChatMessage]
    tools: Many[ChatTool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    verbosity: Verbosity | None = None
    add_generation_prompt: bool | None = None  # unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def conversation(self) -> Conversation:
        opens = self.add_generation_prompt
        return Conversation(
            messages=[message.to_message() for message in self.messages],
            tools=[tool.to_tool() for tool in self.tools],
            tool_choice=self._tool_choice(),
            add_generation_prompt=not self.continue_final_message if opens is None else opens,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            thinking=self.to_thinking(),
            template_kwargs=verbosity_kwargs(self.verbosity) | self.chat_template_kwargs,
        )

    def _tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return ToolChoice(choice, None, parallel)
        if named := {"function": choice.function, "custom": choice.custom}.get(choice.type):
            return ToolChoice("required", [named.name], parallel=False)
        if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
            return ToolChoice(allowed.mode, [t.to_tool().name for t in allowed.tools], parallel)
        raise InvalidRequestError(f"tool_choice needs the field {choice.type}", "tool_choice")


class ChatRequest(ConversationFields, SamplingRequest):
    unhonoured: ClassVar = SamplingRequest.unhonoured | {
        **ThinkingFields.unhonoured,
        "audio": (),
        "chat_template": ("",),
        "documents": ([],),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "mm_processor_kwargs": ({},),
        "modalities": (["text"], []),
        "moderation": (),
        "web_search_options": (),
    }

    max_completion_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = None
    max_tokens: int | None = Field(None, ge=-1)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0)
    echo: bool = False

    def to_params(self, **overrides: Any) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        values = {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }
        return super().to_params(**values | overrides)

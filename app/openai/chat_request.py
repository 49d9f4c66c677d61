"""The body of a chat completion request, and the conversation that it means."""

from typing import Any, ClassVar, Literal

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
    effort_kwargs,
)
from headrace.app.chat.fields import Many
from headrace.app.http.routing import Schema
from headrace.app.openai.sampling import SamplingRequest
from headrace.engine.errors import InvalidRequestError
from headrace.engine.params import SamplingParams

Detail = Literal["auto", "low", "high"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class ImageUrl(Schema):
    url: str
    detail: Detail = "auto"


class ContentPart(Schema):
    type: Literal["text", "image_url", "refusal"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None

    def to_part(self) -> Part:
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


class MessageToolCall(Schema):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Schema):
    unhonoured: ClassVar = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Many[ContentPart] | None = None
    name: str | None = None
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Many[MessageToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None

    def to_message(self) -> Message:
        role = _ROLES[self.role]
        if self.content is None and role in ("system", "user"):
            raise InvalidRequestError(f"a {self.role} message needs content", "messages")
        if self.tool_calls and role != "assistant":
            raise InvalidRequestError("only an assistant message can have tool_calls", "messages")
        content = self.content or self.refusal
        return Message(
            role,
            [content] if isinstance(content, str) else [part.to_part() for part in content],
            [ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls],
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


class ChatTool(Schema):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Many[ChatTool]


class ChosenTools(Schema):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ConversationFields(Schema):
    """All that decides the prompt."""

    messages: Many[ChatMessage]
    tools: Many[ChatTool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None  # unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def conversation(self) -> Conversation:
        opens = self.add_generation_prompt
        return Conversation(
            messages=[message.to_message() for message in self.messages],
            tools=[tool.function.to_tool() for tool in self.tools],
            tool_choice=self._tool_choice(),
            add_generation_prompt=not self.continue_final_message if opens is None else opens,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            template_kwargs=effort_kwargs(self.reasoning_effort) | self.chat_template_kwargs,
        )

    def _tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return ToolChoice(choice, None, parallel)
        if choice.type == "function" and choice.function:
            return ToolChoice("required", [choice.function.name], parallel=False)
        if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
            return ToolChoice(allowed.mode, [t.function.name for t in allowed.tools], parallel)
        raise InvalidRequestError(f"tool_choice needs the field {choice.type}", "tool_choice")


class ChatRequest(ConversationFields, SamplingRequest):
    unhonoured: ClassVar = SamplingRequest.unhonoured | {
        "audio": (),
        "chat_template": ("",),
        "documents": ([],),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "include_reasoning": (True,),
        "mm_processor_kwargs": ({},),
        "modalities": (["text"], []),
        "moderation": (),
        "thinking_token_budget": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=0)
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

"""The fields by which clients steer thinking, in every server's spelling."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from headrace.app.chat.conversation import Thinking
from headrace.app.http.routing import Schema

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ReasoningOptions(Schema):
    """OpenAI's, with what OpenRouter adds."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: int | None = Field(default=None, ge=-1)
    exclude: bool | None = None


class ThinkingOptions(Schema):
    """Anthropic's, which DeepSeek's and Z.ai's chat APIs take too."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "enabled"
    budget_tokens: int | None = Field(default=None, ge=0)

    def to_thinking(self, effort: str | None = None) -> Thinking:
        enabled = self.type != "disabled" and self.budget_tokens != 0
        return Thinking(enabled, effort, self.budget_tokens)


class ThinkingFields(Schema):
    unhonoured: ClassVar = {
        "reasoning_budget_message": ("",),
        "reasoning_format": ("auto", "deepseek", "parsed"),
        "separate_reasoning": (True,),
    }

    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    enable_thinking: bool | None = None  # Qwen's
    think: bool | Effort | None = None  # Ollama's
    thinking: bool | ThinkingOptions | None = None
    include_reasoning: bool = True
    thinking_token_budget: int | None = Field(default=None, ge=-1)  # vLLM's
    thinking_budget: int | None = Field(default=None, ge=-1)  # Qwen's
    reasoning_budget: int | None = Field(default=None, ge=-1)  # llama-server's, as are the next two
    reasoning_budget_tokens: int | None = Field(default=None, ge=-1)
    thinking_budget_tokens: int | None = Field(default=None, ge=-1)

    def to_thinking(self) -> Thinking:
        reasoning, think, given = self.reasoning, self.think, self.thinking
        options = given.to_thinking() if isinstance(given, ThinkingOptions) else Thinking(given)
        effort = (
            self.reasoning_effort or reasoning.effort or (think if type(think) is str else None)
        )
        budget = _first(
            self.thinking_token_budget,
            self.thinking_budget,
            self.reasoning_budget,
            self.reasoning_budget_tokens,
            self.thinking_budget_tokens,
            options.budget,
            reasoning.max_tokens,
        )
        enabled = _first(
            False if budget == 0 else None,
            self.enable_thinking,
            think if isinstance(think, bool) else None,
            options.enabled,
            reasoning.enabled,
            effort and effort != "none",
            True if reasoning.max_tokens else None,
        )
        return Thinking(enabled, effort, budget, reasoning.exclude or not self.include_reasoning)


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)

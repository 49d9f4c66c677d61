"""One model as the server offers it: its names, its engine, and how its text is read."""

from collections.abc import Callable
from dataclasses import replace

from headrace.app.chat.templates import ChatTemplate
from headrace.app.gateway.decode_time import DecodeTimeEstimator
from headrace.app.gateway.limits import check_limit
from headrace.app.gateway.vocabulary import Vocabulary
from headrace.app.settings import Settings
from headrace.engine.errors import ContextLengthError
from headrace.engine.frontend.async_engine import AsyncEngine
from headrace.engine.params import SamplingParams


class ServedModel:
    """Holds all that differs from one model to another. A request finds its own in `ctx.model`."""

    def __init__(self, engine: AsyncEngine, settings: Settings) -> None:
        self.engine = engine
        self.settings = settings
        self.name = settings.served_model_name or settings.model
        self.names = tuple(dict.fromkeys([self.name, *settings.model_aliases]))
        self.vocabulary = Vocabulary(engine.tokenizer)
        self.chat_template = ChatTemplate(
            engine.tokenizer,
            settings.chat_template,
            settings.tool_call_parser,
            settings.reasoning_parser,
            settings.default_chat_template_kwargs,
            settings.reasoning_budget,
        )
        self.decode_time = DecodeTimeEstimator()
        engine.observe(self.decode_time)

    async def start(self, on_stop_signal: Callable[[], None]) -> None:
        """Connects to the engine, and does the one-time work that would later stall streams."""
        await self.engine.client.connect(on_stop_signal=on_stop_signal)
        await self.engine.prepare_grammars()
        _ = self.vocabulary.longest_token

    def answers_to(self, name: str) -> bool:
        """Tells whether this is a name of the model, or of one of its adapters."""
        return name in self.names or name in self.engine.adapters.loaded

    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        """Fills in what the request left to the server's flags."""
        if params.logprobs_mode is None and self.settings.logprobs_mode == "processed_logprobs":
            return replace(params, logprobs_mode="processed")
        return params

    def vocabulary_for(self, as_token_ids: bool | None) -> Vocabulary:
        """Returns the vocabulary for a request with this `return_tokens_as_token_ids`."""
        if as_token_ids is None:
            as_token_ids = self.settings.return_tokens_as_token_ids
        return self.vocabulary.named_by_id() if as_token_ids else self.vocabulary

    def check_text(self, characters: int, param: str, *, must_fit: bool = True) -> None:
        """Refuses, before the work of tokenizing, a text too long for the limit or the context."""
        check_limit(self.settings, "max_prompt_chars", characters, "characters of text", param)
        context = self.engine.limits.max_model_len
        if must_fit and context < characters > context * self.vocabulary.longest_token:
            need = f"and a prompt of {characters} characters needs more"
            raise ContextLengthError(context, need, param)

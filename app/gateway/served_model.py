"""One model as the server offers it: its names, its engine, and how its text is read."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from headrace.app.chat.templates import ChatTemplate
from headrace.app.gateway.decode_time import DecodeTimeEstimator
from headrace.app.gateway.limits import check_limit
from headrace.app.gateway.vocabulary import Vocabulary
from headrace.app.settings import Settings
from headrace.engine.errors import AdapterError, ContextLengthError
from headrace.engine.frontend.async_engine import AsyncEngine
from headrace.engine.frontend.generation import Observer
from headrace.engine.info import AdapterInfo, Limits, ModelInfo
from headrace.engine.params import SamplingParams

logger = logging.getLogger("headrace")

Job = Literal["generate", "embed", "score", "classify"]


class ServedModel:
    """Holds all that differs from one model to another. A request finds its own in `ctx.model`.

    Until an engine is attached, it knows only what a `Forecast` says.
    """

    engine: AsyncEngine  # the latest, whose process may have ended
    vocabulary: Vocabulary
    chat_template: ChatTemplate

    def __init__(
        self, settings: Settings, info: ModelInfo, limits: Limits, takes_images: bool = False
    ) -> None:
        self.settings = settings
        self.name = settings.name
        self.names = tuple(dict.fromkeys([self.name, *settings.model_aliases]))
        self.info, self.limits, self.takes_images = info, limits, takes_images
        self.adapters = {  # by name; a digest is known only from the first load on
            name: AdapterInfo(name, str(source), b"")
            for name, source in (settings.lora_modules or {}).items()
        }
        self.is_loaded = False
        self.loads = 0
        self.on_attach: list[Callable[[], None]] = []
        self.decode_time = DecodeTimeEstimator()
        self._observers: list[Observer] = [self.decode_time]

    def attach(self, engine: AsyncEngine) -> None:
        """Takes a new engine, which `start` puts to use. Probing its template takes a while."""
        settings = self.settings
        self.chat_template = ChatTemplate(
            engine.tokenizer,
            settings.chat_template,
            settings.tool_call_parser,
            settings.reasoning_parser,
            settings.default_chat_template_kwargs,
            settings.reasoning_budget,
        )
        self.engine, self.vocabulary = engine, Vocabulary(engine.tokenizer)
        self.info, self.limits = engine.info, engine.limits
        self.takes_images = engine.info.vision is not None
        if not self.loads:
            self.adapters = engine.adapters.loaded
        for observer in self._observers:
            engine.observe(observer)
        for callback in self.on_attach:
            callback()
        self.loads += 1

    async def start(self, on_stop_signal: Callable[[], None] | None) -> None:
        """Connects to the engine, and does the one-time work that would later stall streams."""
        await self.engine.client.connect(on_stop_signal=on_stop_signal)
        if self.info.generates:
            await self.engine.prepare_grammars()
        await asyncio.to_thread(lambda: self.vocabulary.longest_token)
        await self._restore_adapters()
        self.is_loaded = True

    def observe(self, observer: Observer) -> None:
        """It is told of this engine's generations, and of every later one's."""
        self._observers.append(observer)
        if self.loads:
            self.engine.observe(observer)

    def answers_to(self, name: str) -> bool:
        """Tells whether this is a name of the model, or of one of its adapters."""
        return name in self.names or name in self.adapters

    def fitness(self, job: Job) -> int:
        """Returns 2 if it was made for the job, 1 if it can do it, and otherwise 0."""
        info, labels = self.info, len(self.info.classifier.labels) if self.info.classifier else 0
        embeds = not labels and (info.is_embedder or not info.generates)
        return {
            "generate": info.generates * (1 if labels or embeds else 2),
            "embed": 2 if embeds else int(not labels),
            "score": 2 if labels == 1 else int(embeds),
            "classify": min(labels, 2),
        }[job]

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
        context = self.limits.max_model_len
        if must_fit and context < characters > context * self.vocabulary.longest_token:
            need = f"and a prompt of {characters} characters needs more"
            raise ContextLengthError(context, need, param)

    async def _restore_adapters(self) -> None:
        """Repeats on a new engine what admin keys have loaded and unloaded."""
        wanted, adapters = self.adapters, self.engine.adapters
        for name in adapters.loaded.keys() - wanted.keys():
            await adapters.unload(name)
        for name, adapter in wanted.items():
            if name not in adapters.loaded or adapters.loaded[name].source != adapter.source:
                try:
                    await adapters.load(name, adapter.source, replace=True)
                except AdapterError as error:
                    fields = {"model": self.name, "adapter": name, "cause": str(error)}
                    logger.error("an adapter could not be loaded again", extra={"fields": fields})
        self.adapters = adapters.loaded

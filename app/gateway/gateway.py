"""What every protocol shares: the engine, the keys, the metrics, and the open requests."""

import asyncio
import time

from headrace.app.chat.templates import ChatTemplate
from headrace.app.errors import ApiError
from headrace.app.gateway.decode_time import DecodeTimeEstimator
from headrace.app.gateway.keys import Keyring
from headrace.app.gateway.limits import check_limit
from headrace.app.gateway.vocabulary import Vocabulary
from headrace.app.settings import Settings
from headrace.app.telemetry.metrics import Metrics
from headrace.app.telemetry.record import RequestRecord
from headrace.app.telemetry.tracing import Tracing
from headrace.engine.errors import ContextLengthError
from headrace.engine.frontend.async_engine import AsyncEngine

_DRAIN_POLL = 0.02  # seconds


class Gateway:
    def __init__(
        self,
        engine: AsyncEngine,
        settings: Settings,
        keys: Keyring,
        tracing: Tracing | None = None,
    ) -> None:
        self.engine = engine
        self.settings = settings
        self.keys = keys
        self.tracing = tracing
        self.model_name = settings.served_model_name or settings.model
        self.model_names = tuple(dict.fromkeys([self.model_name, *settings.model_aliases]))
        self.started_at = time.time()
        self.vocabulary = Vocabulary(engine.tokenizer)
        self.chat_template = ChatTemplate(
            engine.tokenizer,
            settings.chat_template,
            settings.tool_call_parser,
            settings.reasoning_parser,
        )
        self.metrics = Metrics(engine, self.model_name, keys.names)
        self.decode_time = DecodeTimeEstimator()
        self.requests: set[RequestRecord] = set()  # admitted, and not yet closed
        self.draining = False
        self.closed = False
        engine.observe(self.metrics)
        engine.observe(self.decode_time)

    def check_model(self, name: str | None) -> None:
        """No name means the served model."""
        if name and name not in self.model_names and name not in self.engine.adapters.loaded:
            message = f"The model {name!r} is not served here. This server has {self.model_name!r}."
            message += " /v1/models lists its adapters." if self.engine.adapters.loaded else ""
            raise ApiError(404, message, param="model", code="model_not_found")

    def check_text(self, characters: int, param: str, *, must_fit: bool = True) -> None:
        """Refuse, before the work of tokenizing, a text too long for the limit or the context."""
        check_limit(self.settings, "max_prompt_chars", characters, "characters of text", param)
        context = self.engine.limits.max_model_len
        if must_fit and context < characters > context * self.vocabulary.longest_token:
            need = f"and a prompt of {characters} characters needs more"
            raise ContextLengthError(context, need, param)

    async def drain(self, timeout: float) -> None:
        """Refuse new work, and wait for the admitted. What outlasts `timeout` is aborted."""
        self.draining = True
        deadline = time.monotonic() + timeout
        while self.requests and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL)
        self.close()

    def close(self) -> None:
        """Abort all work. Each client is told with an error."""
        self.closed = True
        self.engine.close()

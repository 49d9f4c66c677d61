"""A generation as OpenAI's text completion, streamed or whole."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import orjson
from starlette.responses import Response

from headrace.app.gateway.context import RequestContext
from headrace.app.http.replies import JsonReply
from headrace.app.http.streams import DONE, Envelope, EventStream
from headrace.app.openai.logprobs import Offsets, completion_logprobs, offsets_in, prompt_logprobs
from headrace.app.openai.sampling import SamplingRequest
from headrace.app.openai.usage import usage
from headrace.engine.frontend.generation import Generation
from headrace.engine.outputs import Output, PromptReport
from headrace.engine.params import SamplingParams

_DEFAULT_MAX_TOKENS = 16
_MANY_TOKENS = 256  # more are formatted off the event loop


class CompletionOptions(SamplingRequest):
    """A completions request without its prompt."""

    unhonoured: ClassVar = SamplingRequest.unhonoured | {"suffix": ("",)}

    logprobs: int | None = None
    echo: bool = False
    max_completion_tokens: int | None = None

    def to_params(self, **overrides: Any) -> SamplingParams:
        limits = (self.max_completion_tokens, self.max_tokens)
        default = max(_DEFAULT_MAX_TOKENS, self.min_tokens)
        values = {
            "max_tokens": next((limit for limit in limits if limit is not None), default),
            "logprobs": self.logprobs,
        }
        if self.echo and self.logprobs is not None and (self.prompt_logprobs or 0) >= 0:
            values["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return super().to_params(**values | overrides)


@dataclass
class _Opening:
    """What a prompt adds to the first piece of each of its choices."""

    text: str = ""
    logprobs: dict[str, list[Any]] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)


class CompletionReply:
    """`texts` are the prompts as they were typed, for `echo`. `extra` joins the top level."""

    def __init__(
        self,
        ctx: RequestContext,
        options: CompletionOptions,
        generation: Generation,
        *,
        texts: Sequence[str] = (),
        extra: dict[str, Any] | None = None,
    ) -> None:
        self._ctx = ctx
        self._options = options
        self._generation = generation
        self._texts = texts
        self._tokenizer = ctx.model.engine.tokenizer
        self._vocabulary = ctx.model.vocabulary_for(options.return_tokens_as_token_ids)
        self._shared = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": ctx.model_name,
            **(extra or {}),
        }
        self._shows_prompt = options.echo or options.prompt_logprobs is not None
        self._openings: dict[int, _Opening] = {}  # by prompt
        self._offsets: dict[int, Offsets | None] = {}  # by choice, once it has begun

    async def response(self) -> Response:
        if self._options.stream:
            return EventStream(self._ctx, self._events())
        generation = self._generation
        outputs = [output for result in await generation.results() for output in result.outputs]
        if self._is_heavy(outputs):
            # A choice at a time, since orjson holds the GIL while it works.
            choices: list[Any] = await asyncio.to_thread(
                lambda: [orjson.Fragment(orjson.dumps(self._choice(o))) for o in outputs]
            )
        else:
            choices = [self._choice(output) for output in outputs]
        counts = usage(generation, sum(len(output.token_ids) for output in outputs))
        return JsonReply({**self._shared, "choices": choices, "usage": counts})

    async def _events(self) -> AsyncIterator[bytes]:
        generation, wanted = self._generation, self._options.stream_options
        envelope, sent = Envelope(**self._shared), 0
        plain = not self._shows_prompt and self._options.logprobs is None
        async for output in generation:
            sent += len(output.token_ids)
            if plain or not self._is_heavy([output]):
                chunk: dict[str, Any] = {"choices": [self._choice(output)]}
            else:
                chunk = {"choices": [await asyncio.to_thread(self._choice, output)]}
            if wanted.continuous_usage_stats:
                chunk["usage"] = usage(generation, sent)
            elif wanted.include_usage:
                chunk["usage"] = None
            yield envelope.event(chunk)
        if wanted.include_usage:
            yield envelope.event({"choices": [], "usage": usage(generation, sent)})
        yield DONE

    def _is_heavy(self, outputs: list[Output]) -> bool:
        tokens = sum(len(output.logprobs or ()) for output in outputs)
        if self._shows_prompt:
            prompts, n = self._generation.prompts, self._generation.n
            new = (output for output in outputs if output.index not in self._offsets)
            tokens += sum(len(prompts[output.index // n].token_ids) for output in new)
        return tokens > _MANY_TOKENS

    def _choice(self, output: Output) -> dict[str, Any]:
        options = self._options
        choice: dict[str, Any] = {
            "index": output.index,
            "text": output.text,
            "logprobs": None,
            "finish_reason": output.finish_reason,
        }
        if output.finish_reason:
            choice["stop_reason"] = output.stop_reason
        if options.return_token_ids:
            choice["token_ids"] = output.token_ids
        opening = None if output.index in self._offsets else self._begin(output.index)
        if offsets := self._offsets[output.index]:
            choice["logprobs"] = completion_logprobs(
                output.token_ids,
                output.logprobs or (),
                offsets.advance(output.token_ids),
                self._vocabulary,
                options.logprobs or 0,
            )
        if opening:
            choice |= {"text": opening.text + output.text, **opening.fields}
            for name, values in opening.logprobs.items():
                choice["logprobs"][name] = values + choice["logprobs"][name]
        return choice

    def _begin(self, choice: int) -> _Opening:
        options, index = self._options, choice // self._generation.n
        if (opening := self._openings.get(index)) is None:
            opening = self._openings[index] = self._opening(index, self._generation.prompts[index])
        unseen = self._tokenizer.special_tokens if options.skip_special_tokens else {}
        scored = options.logprobs is not None
        offsets = Offsets(self._vocabulary, len(opening.text), unseen) if scored else None
        self._offsets[choice] = offsets
        return opening

    def _opening(self, index: int, prompt: PromptReport) -> _Opening:
        options, vocabulary, opening = self._options, self._vocabulary, _Opening()
        if options.return_token_ids:
            opening.fields["prompt_token_ids"] = prompt.token_ids
        if options.prompt_logprobs is not None:
            scores = prompt_logprobs(prompt, vocabulary, options.prompt_logprobs)
            opening.fields["prompt_logprobs"] = orjson.Fragment(orjson.dumps(scores))
        if options.echo:
            typed = self._texts and options.truncate_prompt_tokens is None
            opening.text = self._texts[index] if typed else self._tokenizer.decode(prompt.token_ids)
        if options.echo and options.logprobs is not None:
            offsets = offsets_in(opening.text, prompt.token_ids, vocabulary)
            opening.logprobs = completion_logprobs(
                prompt.token_ids, prompt.logprobs or (), offsets, vocabulary, options.logprobs
            )
        return opening

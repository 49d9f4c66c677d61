"""One turn of a conversation: render it, submit it, and parse what comes back."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from headrace.app.chat.conversation import Conversation
from headrace.app.chat.events import Event, Finish
from headrace.app.chat.parser import ReplyParser
from headrace.app.chat.reasoning import ThoughtCounter
from headrace.app.chat.tool_grammar import tool_grammar
from headrace.app.chat.tool_parser import ToolParser
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.media import attach_images
from headrace.engine.errors import InvalidRequestError
from headrace.engine.frontend.generation import Generation
from headrace.engine.inputs import Prompt
from headrace.engine.outputs import Output
from headrace.engine.params import Reasoning, SamplingParams

_LONG_TEXT = 2000  # characters; more are rendered off the event loop
_MANY_MESSAGES = 16
_BANNED = -100.0


@dataclass(frozen=True)
class ChatPrompt:
    prompt: Prompt
    reasoning: Reasoning | None


class Piece(NamedTuple):
    """A part of one choice, or all of it, and what its text was parsed into."""

    output: Output
    events: list[Event]
    finish_reason: Finish | None


class Turn:
    """Iterate for pieces as they come, or await `whole`."""

    def __init__(
        self,
        gateway: Gateway,
        conversation: Conversation,
        params: SamplingParams,
        generation: Generation,
        *,
        anchored: bool,
    ) -> None:
        self.generation = generation
        self.completion_tokens = 0  # so far
        self._token_text = gateway.vocabulary.token_text
        layout, think = gateway.chat_template.tool_format, params.reasoning
        names = {tool.name for tool in conversation.callable_tools}
        forced = conversation.tool_choice.mode == "required"
        self._parsers: dict[int, ReplyParser] = defaultdict(
            lambda: ReplyParser(
                think,
                ToolParser(layout, names, anchored=anchored, forced=forced) if names else None,
            )
        )
        self._thoughts = [ThoughtCounter(think) for _ in range(params.n)] if think else []

    @property
    def reasoning_tokens(self) -> int:
        return sum(counter.count for counter in self._thoughts)

    async def __aiter__(self) -> AsyncIterator[Piece]:
        async for output in self.generation:
            yield self._parse(output)

    async def whole(self) -> list[Piece]:
        """A piece for each choice, in order."""
        (result,) = await self.generation.results()
        if sum(len(output.text) for output in result.outputs) > _LONG_TEXT:
            return await asyncio.to_thread(lambda: [self._parse(o) for o in result.outputs])
        return [self._parse(output) for output in result.outputs]

    def _parse(self, output: Output) -> Piece:
        self.completion_tokens += len(output.token_ids)
        if self._thoughts and not (counter := self._thoughts[output.index]).done:
            counter.push(map(self._token_text, output.token_ids))
        parser = self._parsers[output.index]
        return Piece(output, parser.push(output.text, output.finish_reason), parser.finish_reason)


async def render_prompt(
    gateway: Gateway, conversation: Conversation, *, must_fit: bool = False
) -> ChatPrompt:
    """With `must_fit`, a text that is plainly too long for the context is refused unread."""
    messages, images = conversation.messages, conversation.images
    if images and gateway.engine.info.vision is None:
        raise InvalidRequestError("this model takes no images", conversation.param)
    length = sum(len(message.text) for message in messages)
    gateway.check_text(length, conversation.param, must_fit=must_fit)
    extras = bool(conversation.tools or conversation.template_kwargs)
    extras = extras or any(message.calls or message.reasoning for message in messages)
    if extras or length > _LONG_TEXT or len(messages) > _MANY_MESSAGES:
        rendered = await asyncio.to_thread(gateway.chat_template.render, conversation)
    else:
        rendered = gateway.chat_template.render(conversation)
    if images:
        prompt = await attach_images(gateway, rendered.token_ids, images)
        return ChatPrompt(prompt, rendered.reasoning)
    return ChatPrompt(Prompt(rendered.token_ids), rendered.reasoning)


async def begin_turn(
    ctx: RequestContext,
    conversation: Conversation,
    params: SamplingParams,
    *,
    streamed: bool,
    priority: int = 0,
    fields: Mapping[str, str],
    cap_output: bool = False,
) -> Turn:
    """Returns at the first token. `fields` has the protocol's own names for engine parameters.

    With `cap_output`, a `max_tokens` beyond the end of the context is lowered instead of refused.
    """
    gateway, anchored = ctx.gateway, params.grammar is not None
    try:
        ctx.check(params)
        chat = await render_prompt(
            gateway, conversation, must_fit=params.truncate_prompt_tokens is None
        )
        if params.grammar and conversation.continue_final_message:
            prefill = conversation.messages[-1].text
            params = replace(params, grammar=replace(params.grammar, prefill=prefill))
        if conversation.tools:
            params = await asyncio.to_thread(_with_tools, gateway, conversation, params)
        # Offered a think block that it was never taught, a model could escape a grammar into it.
        if params.grammar is None or gateway.chat_template.thinks:
            params = replace(params, reasoning=chat.reasoning)
        ends = gateway.chat_template.end_token_ids - gateway.engine.info.eos_token_ids
        if ends and not params.ignore_eos:
            params = replace(params, stop_token_ids=[*params.stop_token_ids, *ends])
        room = gateway.engine.limits.max_model_len - len(chat.prompt.token_ids)
        if cap_output and (params.max_tokens or 0) > room:
            params = replace(params, max_tokens=None)
        generation = await ctx.submit([chat.prompt], params, priority=priority, streamed=streamed)
    except InvalidRequestError as error:
        error.param = {"prompt": conversation.param, **fields}.get(error.param or "", error.param)
        raise
    return Turn(gateway, conversation, params, generation, anchored=anchored)


def _with_tools(
    gateway: Gateway, conversation: Conversation, params: SamplingParams
) -> SamplingParams:
    layout = gateway.chat_template.tool_format
    if not conversation.callable_tools:
        marker = gateway.engine.tokenizer.backend.token_to_id(layout.marker)
        if marker is None:
            return params
        return replace(params, logit_bias={**params.logit_bias, marker: _BANNED})
    forced = conversation.tool_choice.mode == "required"
    return replace(
        params,
        grammar=tool_grammar(conversation, layout, params.grammar),
        kept_special_tokens=f"{layout.marker} {layout.closing}".split(),
        stop=() if forced else params.stop,  # they end an answer, and there will be none
    )

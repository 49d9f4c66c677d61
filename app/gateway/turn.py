"""One turn of a conversation: render it, submit it, and parse what comes back."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from headrace.app.chat.conversation import Conversation, ImagePart, Message, unreadable
from headrace.app.chat.custom_tools import CustomCalls
from headrace.app.chat.events import Event, Finish, Parser
from headrace.app.chat.parser import ReplyParser
from headrace.app.chat.reasoning import ThoughtCounter
from headrace.app.chat.tool_grammar import reply_grammar
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.media import attach_images
from headrace.app.gateway.served_model import ServedModel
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
    banned_token_ids: tuple[int, ...]


class Piece(NamedTuple):
    """A part of one choice, or all of it, and what its text was parsed into."""

    output: Output
    events: list[Event]
    finish_reason: Finish | None


class Turn:
    """Iterate for pieces as they come, or await `whole`."""

    def __init__(
        self,
        model: ServedModel,
        conversation: Conversation,
        params: SamplingParams,
        generation: Generation,
        *,
        anchored: bool,
    ) -> None:
        """`anchored` says that a grammar shapes the answer, in which a call is then only text."""
        self.generation = generation
        self.completion_tokens = 0  # so far
        self._token_text = model.vocabulary.token_text
        self.tools = {tool.name: tool for tool in conversation.callable_tools}
        self._hides_thoughts = conversation.thinking.hidden
        think = params.reasoning
        custom = {name for name, tool in self.tools.items() if tool.custom}

        def new_parser() -> Parser:
            parser = ReplyParser(
                model.chat_template.reply_format,
                think,
                self.tools,
                forced=conversation.tool_choice.mode == "required",
                bound=params.grammar is not None,
                anchored=anchored,
                continued=conversation.continue_final_message,
            )
            return CustomCalls(parser, custom) if custom else parser

        self._parsers: dict[int, Parser] = defaultdict(new_parser)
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
        events = parser.push(output.text, output.finish_reason)
        if self._hides_thoughts:
            events = [event for event in events if event.kind != "reasoning"]
        return Piece(output, events, parser.finish_reason)


def omission_headers(conversation: Conversation) -> dict[str, str]:
    omitted = ", ".join(dict.fromkeys(conversation.omitted))
    return {"x-prompt-omitted": omitted} if omitted else {}


async def render_prompt(
    model: ServedModel, conversation: Conversation, *, must_fit: bool = False
) -> ChatPrompt:
    """With `must_fit`, a text that is plainly too long for the context is refused unread."""
    if conversation.images and model.engine.info.vision is None:
        conversation = replace(conversation, messages=[*map(_blind, conversation.messages)])
        if conversation.images:
            raise InvalidRequestError("this model takes no images", conversation.param)
    messages, images = conversation.messages, conversation.images
    length = sum(len(part) for m in messages for part in m.parts if isinstance(part, str))
    model.check_text(length, conversation.param, must_fit=must_fit)
    # References to stored items can repeat these far beyond the size of the body.
    aside = sum(len(m.reasoning) + sum(len(c.arguments) for c in m.calls) for m in messages)
    model.check_text(length + aside, conversation.param, must_fit=False)
    render = partial(model.chat_template.render, conversation)
    extras = aside or conversation.tools or conversation.template_kwargs
    if extras or length > _LONG_TEXT or len(messages) > _MANY_MESSAGES:
        rendered = await asyncio.to_thread(render)
    else:
        rendered = render()
    ids = rendered.token_ids
    prompt = await attach_images(model, ids, images) if images else Prompt(ids)
    return ChatPrompt(prompt, rendered.reasoning, rendered.banned_token_ids)


def _blind(message: Message) -> Message:
    """A tool's result with a note in place of each image."""
    if message.role != "tool":
        return message
    note = unreadable("an image", "", in_result=True)
    return replace(message, parts=[note if isinstance(p, ImagePart) else p for p in message.parts])


async def begin_turn(
    ctx: RequestContext,
    conversation: Conversation,
    params: SamplingParams,
    *,
    streamed: bool,
    priority: int = 0,
    fields: Mapping[str, str],
    too_long: Callable[[int, int], Exception] | None = None,
) -> Turn:
    """Returns at the first token. `fields` has the protocol's own names for engine parameters.

    `too_long` words the protocol's own error, from the prompt's length and the context's.
    """
    model, anchored = ctx.model, params.grammar is not None
    try:
        ctx.check(params)
        must_fit = params.truncate_prompt_tokens is None and too_long is None
        chat = await render_prompt(model, conversation, must_fit=must_fit)
        length, context = len(chat.prompt.token_ids), model.engine.limits.max_model_len
        if too_long and length >= context:
            raise too_long(length, context)
        shape = partial(_shaped, model, conversation, chat, params)
        params = await asyncio.to_thread(shape) if conversation.tools else shape()
        if (kept_length := params.truncate_prompt_tokens) is not None:
            length = min(length, max(kept_length, 1))  # -1 cuts the prompt to make room
        if (params.max_tokens or 0) > context - length:  # agents send the largest they know
            params = replace(params, max_tokens=None)
        if (think := params.reasoning) and (think.budget or 0) >= (
            params.max_tokens or context - length
        ):
            # It cannot be reached, and a request that has one cannot run ahead.
            params = replace(params, reasoning=replace(think, budget=None))
        generation = await ctx.submit([chat.prompt], params, priority=priority, streamed=streamed)
    except InvalidRequestError as error:
        error.param = {"prompt": conversation.param, **fields}.get(error.param or "", error.param)
        raise
    return Turn(model, conversation, params, generation, anchored=anchored)


def _shaped(
    model: ServedModel, conversation: Conversation, chat: ChatPrompt, params: SamplingParams
) -> SamplingParams:
    """Returns the parameters with all that the model's reply format adds to them."""
    template, answer = model.chat_template, params.grammar
    if answer and conversation.continue_final_message:
        answer = replace(answer, prefill=conversation.messages[-1].text)
    grammar = reply_grammar(conversation, template.reply_format, answer)
    # Offered a think block that it was never taught, a model could escape a grammar into it.
    may_think = grammar is None or template.reply_format.thinks
    kept = template.reply_tokens + (template.call_tokens if conversation.callable_tools else [])
    ends = () if params.ignore_eos else template.end_token_ids - model.engine.info.eos_token_ids
    return replace(
        params,
        grammar=grammar,
        reasoning=params.reasoning or (chat.reasoning if may_think else None),
        kept_special_tokens=[*params.kept_special_tokens, *kept],
        logit_bias={**params.logit_bias, **dict.fromkeys(chat.banned_token_ids, _BANNED)},
        # Stop strings end an answer, and a forced call has none.
        stop=() if conversation.tool_choice.mode == "required" else params.stop,
        stop_token_ids=[*params.stop_token_ids, *ends],
    )

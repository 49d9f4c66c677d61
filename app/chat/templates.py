"""Turns a conversation into token ids with the model's chat template."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2

from headrace.app.chat.control_tokens import ControlTokens
from headrace.app.chat.conversation import Conversation, Thinking
from headrace.app.chat.known_formats import check_parser_names
from headrace.app.chat.markup import markers
from headrace.app.chat.rendering import (
    Entry,
    TemplateTraits,
    adapt,
    adapt_definitions,
    as_definition,
    as_entry,
    finish,
)
from headrace.app.chat.template_probe import probe_template
from headrace.app.chat.verification import Loss, Skeleton, adapt_further
from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.errors import InvalidRequestError, StartupError
from headrace.engine.params import Reasoning

_REMEMBERED_SHAPES = 4096


@dataclass(frozen=True)
class Rendered:
    token_ids: list[int]
    reasoning: Reasoning | None  # None if no think block can follow this prompt
    banned_token_ids: tuple[int, ...] = ()  # they would begin what the request has turned off


class ChatTemplate:
    """Safe to use from several threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str | None = None,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        default_kwargs: Mapping[str, Any] | None = None,
        reasoning_budget: int = -1,
    ) -> None:
        """`source` is a file or Jinja text, in place of the model's own template.

        `default_kwargs` and `reasoning_budget` hold where a request does not say.
        """
        check_parser_names(tool_call_parser, reasoning_parser)
        self._tokenizer = tokenizer
        self.source = _read(source) if source else tokenizer.pretrained.chat_template
        # Some models ship several templates by name.
        named = self.source if isinstance(self.source, dict) else {"": self.source or ""}
        text = "\n".join(named.values())
        arguments = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}
        self._default_kwargs = default_kwargs or {}
        if clash := self._reserved & self._default_kwargs.keys():
            raise StartupError(f"--default-chat-template-kwargs cannot set {min(clash)}")
        self._default_budget = reasoning_budget
        if source:
            self._check_syntax()

        described = None if source else getattr(tokenizer.pretrained, "response_template", None)
        found = probe_template(self._call, text, described, tool_call_parser, reasoning_parser)
        self._traits, self._thinking = found.traits, found.thinking
        self.reply_format = reply = found.traits.reply
        self._controls = ControlTokens(tokenizer, f"{text} {reply.markup} {reply.calls.markup}")
        self._losses: dict[bytes, set[Loss]] = {}  # by a skeleton's digest

        special = tokenizer.special_tokens
        # Tokens that end a turn and that the model may not name, and those that a parser must see.
        self.end_token_ids = frozenset(i for i, t in special.items() if t == found.end_of_calls)
        self.end_token_ids |= tokenizer.end_token_ids(text) if source else frozenset()
        self.reply_tokens = [token for token in special.values() if token in reply.markup]
        self.call_tokens = [token for token in special.values() if token in reply.calls.markup]
        added = tokenizer.backend.get_added_tokens_decoder()
        self._call_opener = () if reply.framed else _token_within(reply.calls.marker, added)
        self._thought_opener = _token_within(reply.thought.start, added) if reply.thought else ()

    def render(self, conversation: Conversation) -> Rendered:
        if not self.source:
            raise InvalidRequestError(
                "This model has no chat template. Start the server with --chat-template and a "
                "Jinja file, or use /v1/completions.",
                conversation.param,
            )
        if clash := self._reserved & conversation.template_kwargs.keys():
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {min(clash)}", "chat_template_kwargs"
            )
        thinking, kwargs = self._thinking.resolve(
            conversation.thinking,
            conversation.template_kwargs,
            self._default_kwargs,
            self._default_budget,
        )
        conversation = replace(conversation, template_kwargs=kwargs)
        try:
            text = self._write_verified(conversation, self._traits)
        except Exception as error:  # a template is a program, and may raise anything
            cause = self._controls.reveal(str(error)).partition("\n")[0][:300]
            raise InvalidRequestError(
                f"the chat template cannot render this conversation: {cause}", conversation.param
            ) from error
        reasoning = self._reasoning_after(text, conversation, thinking)
        banned = self._call_opener if conversation.tools and not conversation.callable_tools else ()
        unwanted = thinking.enabled is False and not self._thinking.switchable
        if (
            unwanted
            and reasoning
            and self.reply_format.thinks
            and conversation.add_generation_prompt
        ):
            if reasoning.opened or self.reply_format.framed:
                text, reasoning = _with_empty_thought(text, reasoning), None
            elif self._thought_opener:
                banned += self._thought_opener
            else:
                reasoning = replace(reasoning, budget=0)
        token_ids = self._controls.encode(text)
        if conversation.add_special_tokens and token_ids[:1] != self._bos:
            token_ids = self._bos + token_ids
        return Rendered(token_ids, reasoning, banned)

    def _write_verified(self, conversation: Conversation, start: TemplateTraits) -> str:
        """Adapts the conversation a step at a time, until the template takes it and loses none."""
        entries, definitions = self._as_data(conversation)
        skeleton, faults = Skeleton(entries, definitions), []
        traits: TemplateTraits | None = start
        while traits is not None:
            losses: set[Loss] = set()
            try:
                losses = self._find_losses(skeleton, conversation, traits)
                if not losses:
                    return self._apply(entries, definitions, conversation, traits)
            except Exception as error:  # refusing is one way of not rendering
                faults.append(error)
            traits = adapt_further(traits, losses)
        raise faults[0] if faults else ValueError("it leaves out the messages' text")

    def _find_losses(
        self, skeleton: Skeleton, conversation: Conversation, traits: TemplateTraits
    ) -> set[Loss]:
        ending = (conversation.add_generation_prompt, conversation.continue_final_message)
        key = skeleton.digest(traits, ending, conversation.template_kwargs)
        if (losses := self._losses.get(key)) is None:
            text = self._apply(skeleton.entries, skeleton.definitions, conversation, traits)
            if len(self._losses) >= _REMEMBERED_SHAPES:
                self._losses.clear()
            losses = self._losses[key] = skeleton.losses(text)
        return losses

    def _as_data(self, conversation: Conversation) -> tuple[list[Entry], list[dict[str, Any]]]:
        """Its messages and its tools' definitions, with control tokens disarmed."""
        disarm, reply = self._controls.disarm, self.reply_format
        # An assistant's own think block is markup, which templates look for and clients prefill.
        thought = None if reply.framed else reply.thought
        own = (thought.start, thought.end, *markers(thought.start)) if thought else ()
        entries = [
            disarm(as_entry(message), own if message.role == "assistant" else ())
            for message in conversation.messages
        ]
        # Shown a tool, a model whose calls have no marker makes one, and no token can be banned.
        bare = not (reply.calls.marker or reply.framed)
        shown = conversation.callable_tools if bare else conversation.tools
        return entries, disarm([as_definition(tool) for tool in shown])

    def _apply(
        self,
        entries: list[Entry],
        definitions: list[dict[str, Any]],
        conversation: Conversation,
        traits: TemplateTraits,
    ) -> str:
        may_call, continued = bool(conversation.callable_tools), conversation.continue_final_message
        text = self._call(
            adapt(entries, definitions, traits, may_call=may_call, continued=continued),
            tools=adapt_definitions(definitions, traits),
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=continued,
            **self._controls.disarm(conversation.template_kwargs),
        )
        return finish(text, traits.reply.calls)

    def _call(self, entries: list[Entry], /, **arguments: Any) -> str:
        text: str = self._tokenizer.pretrained.apply_chat_template(
            entries,
            chat_template=self.source if isinstance(self.source, str) else None,
            tokenize=False,
            **arguments,
        )
        return text

    def _reasoning_after(
        self, prompt: str, conversation: Conversation, thinking: Thinking
    ) -> Reasoning | None:
        reply = self.reply_format
        if (thought := reply.thought) is None:
            return None
        if reply.text_start or thinking.budget is not None:
            thought = replace(thought, answer=reply.text_start, budget=thinking.budget)
        if conversation.continue_final_message:
            begun = conversation.messages[-1].text.lstrip()
            if begun.startswith(thought.start) and thought.end not in begun and not reply.framed:
                return replace(thought, opened=True)
            if begun or reply.framed:
                return None
        tail = prompt.rstrip()
        # Where a thought is a message, every message ends as it does.
        if reply.thinks and not reply.framed and tail.endswith(thought.end):
            return None
        opened = reply.thinks and tail.endswith(thought.start)
        return replace(thought, opened=True) if opened else thought

    @functools.cached_property
    def _bos(self) -> list[int]:
        """The token that the tokenizer puts first, if it does."""
        first = self._tokenizer.encode("a")[:1]
        return first if first == [self._tokenizer.pretrained.bos_token_id] else []

    def _check_syntax(self) -> None:
        try:
            self._call([{"role": "user", "content": ""}])
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template, line {error.lineno}: {error.message}") from error
        except Exception:  # it compiles, and may well suit other conversations
            return


def check_template_flags(source: str | None, tool_call_parser: str, reasoning_parser: str) -> None:
    """What `ChatTemplate` would refuse whatever the model, so that it need not be loaded first."""
    check_parser_names(tool_call_parser, reasoning_parser)
    if source:
        _read(source)


def _with_empty_thought(prompt: str, thought: Reasoning) -> str:
    """Turns thinking off for a template that has no switch for it."""
    if not thought.opened:
        return f"{prompt}{thought.start}{thought.end}"
    return f"{prompt}\n{thought.end}\n\n" if prompt.endswith("\n") else prompt + thought.end


def _token_within(marker: str, added: dict[int, Any]) -> tuple[int, ...]:
    """Returns the id of the longest added token in a marker, if it has one."""
    found = [i for i, token in added.items() if token.content.strip() and token.content in marker]
    return (max(found, key=lambda i: len(added[i].content)),) if found else ()


def _read(source: str) -> str:
    if "{{" in source or "{%" in source:
        return source
    try:
        return Path(source).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise StartupError(
            f"--chat-template is neither Jinja nor a readable file: {error}"
        ) from error

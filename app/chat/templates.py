"""Turns a conversation into token ids with the model's chat template."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import jinja2

from headrace.app.chat import harmony
from headrace.app.chat.control_tokens import ControlTokens
from headrace.app.chat.conversation import Conversation, Message, Tool, ToolCall
from headrace.app.chat.events import Reply
from headrace.app.chat.parser import call_parser
from headrace.app.chat.rendering import Entry, TemplateTraits, adapt, as_definition, as_entry
from headrace.app.chat.response_template import ResponseTemplate
from headrace.app.chat.tool_formats import HERMES, TOOL_FORMATS, ToolFormat
from headrace.app.chat.verification import Loss, Skeleton, adapt_further
from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.errors import InvalidRequestError, StartupError
from headrace.engine.params import Reasoning

_T = TypeVar("_T")

# By the names that --reasoning-parser takes.
_THINK_FORMATS = {
    "qwen3": Reasoning(),
    "deepseek_r1": Reasoning(),
    "mistral": Reasoning("[THINK]", "[/THINK]"),
    "none": None,
}
_REMEMBERED_SHAPES = 4096


@dataclass(frozen=True)
class Rendered:
    token_ids: list[int]
    reasoning: Reasoning | None  # None if no think block can follow this prompt
    opening: str | None = None  # the reply so far, if the `response_template` is to parse it


class ChatTemplate:
    """Safe to use from several threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str | None = None,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        """`source` is a file or Jinja text, in place of the model's own template."""
        self._tokenizer = tokenizer
        self.source = _read(source) if source else tokenizer.pretrained.chat_template
        # Some models ship several templates by name.
        named = self.source if isinstance(self.source, dict) else {"": self.source or ""}
        text = "\n".join(named.values())

        own = _choose(_THINK_FORMATS, reasoning_parser, "--reasoning-parser")
        if reasoning_parser == "auto":
            known = filter(None, _THINK_FORMATS.values())
            own = next((k for k in known if k.start in text or k.end in text), None)
        self.thinks = own is not None  # any model may open a think block; this one is meant to
        self._think = None if reasoning_parser == "none" else own or Reasoning()

        self.is_harmony = harmony.is_harmony(text) and reasoning_parser != "none"

        markers = " ".join(layout.markup for layout in TOOL_FORMATS.values())
        self._controls = ControlTokens(tokenizer, f"{text} {markers}")
        arguments = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}
        self.end_token_ids = frozenset[int]()  # of a turn, by a template that is not the model's
        if source:
            self._check_syntax()
            self.end_token_ids = tokenizer.end_token_ids(text)
        self._traits = self._probe(_choose(TOOL_FORMATS, tool_call_parser, "--tool-call-parser"))
        if self.is_harmony:
            self._traits = replace(self._traits, renders_tools=True)
            self.end_token_ids |= {
                token_id
                for token_id, t in tokenizer.special_tokens.items()
                if t == harmony.CALL_END
            }
        self.tool_format = self._traits.tool_format
        self._losses: dict[bytes, set[Loss]] = {}  # by a skeleton's digest

        self.response_template = None
        spec = getattr(tokenizer.pretrained, "response_template", None)
        if (
            spec
            and not (source or self.is_harmony)
            and tool_call_parser == reasoning_parser == "auto"
        ):
            reader = ResponseTemplate(spec)
            # A format that we know is better served by our parser, which streams arguments.
            if not self._traits.renders_tools or (reader.thinks and not self.thinks):
                self.response_template = reader

    def markup_tokens(self, markup: str) -> list[str]:
        """The special tokens in it, which a parser has to be shown."""
        return [token for token in self._tokenizer.special_tokens.values() if token in markup]

    def render(self, conversation: Conversation, *, constrained: bool = False) -> Rendered:
        """`constrained`: a grammar will shape the reply, so its calls are in `tool_format`."""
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
        traits, reader = self._traits, None if constrained else self.response_template
        if reader and reader.calls:
            traits = replace(traits, renders_tools=True)
        elif conversation.callable_tools:
            reader = None
        try:
            text = self._write_verified(conversation, traits)
        except Exception as error:  # a template is a program, and may raise anything
            cause = self._controls.reveal(str(error)).partition("\n")[0][:300]
            raise InvalidRequestError(
                f"the chat template cannot render this conversation: {cause}", conversation.param
            ) from error
        token_ids = self._controls.encode(text)
        if conversation.add_special_tokens and token_ids[:1] != self._bos:
            token_ids = self._bos + token_ids
        opening = reader.opening(self._controls.reveal(text)) if reader else None
        return Rendered(token_ids, self._reasoning_after(text, conversation), opening)

    def _write_verified(self, conversation: Conversation, start: TemplateTraits) -> str:
        """Adapts the conversation a step at a time, until the template takes it and loses none."""
        entries, definitions = self._as_data(conversation, start.tool_format)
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

    def _write(self, conversation: Conversation, traits: TemplateTraits) -> str:
        return self._apply(*self._as_data(conversation, traits.tool_format), conversation, traits)

    def _as_data(
        self, conversation: Conversation, layout: ToolFormat
    ) -> tuple[list[Entry], list[dict[str, Any]]]:
        """Its messages and its tools' definitions, with control tokens disarmed."""
        disarm = self._controls.disarm
        # An assistant's own think block is markup, which templates look for and clients prefill.
        thinking = (self._think.start, self._think.end) if self._think else ()
        entries = [
            disarm(as_entry(message, layout), thinking if message.role == "assistant" else ())
            for message in conversation.messages
        ]
        # Shown a tool, a model of a bare format answers with a call, and no token can be banned.
        shown = conversation.callable_tools if layout.bare else conversation.tools
        return entries, disarm([as_definition(tool) for tool in shown])

    def _apply(
        self,
        entries: list[Entry],
        definitions: list[dict[str, Any]],
        conversation: Conversation,
        traits: TemplateTraits,
    ) -> str:
        may_call, continued = bool(conversation.callable_tools), conversation.continue_final_message
        entries = adapt(entries, definitions, traits, may_call=may_call, continued=continued)
        text: str = self._tokenizer.pretrained.apply_chat_template(
            harmony.arrange(entries) if self.is_harmony else entries,
            tools=definitions if definitions and traits.renders_tools else None,
            chat_template=self.source if isinstance(self.source, str) else None,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=continued,
            tokenize=False,
            **self._controls.disarm(conversation.template_kwargs),
        )
        return text

    def _reasoning_after(self, prompt: str, conversation: Conversation) -> Reasoning | None:
        if self._think is None or self.is_harmony:
            return None
        start, end = self._think.start, self._think.end
        if conversation.continue_final_message:
            begun = conversation.messages[-1].text.lstrip()
            if begun.startswith(start) and end not in begun:
                return replace(self._think, opened=True)
            return None if begun else self._think
        tail = prompt.rstrip()
        if self.thinks and tail.endswith(end):
            return None
        return replace(self._think, opened=self.thinks and tail.endswith(start))

    @functools.cached_property
    def _bos(self) -> list[int]:
        """The token that the tokenizer puts first, if it does."""
        first = self._tokenizer.encode("a")[:1]
        return first if first == [self._tokenizer.pretrained.bos_token_id] else []

    def _probe(self, chosen: ToolFormat | None) -> TemplateTraits:
        """Renders samples, since reading a template cannot tell what it leaves out."""
        traits = TemplateTraits(tool_format=chosen or HERMES)
        traits = replace(traits, takes_strings=_ASKED in self._sample([_QUESTION], traits))
        instructed = self._sample([Message("system", [_ORDERED]), _QUESTION], traits)
        traits = replace(traits, renders_system=_ORDERED in instructed)
        sample = self._sample(_TOOL_TURNS, traits, tools=[_TOOL])
        if all(str(word) in sample for word in (_TOOL.description, _PASSED, _RETURNED)):
            fitting = [layout for layout in TOOL_FORMATS.values() if _writes_call(sample, layout)]
            # Some differ only in white space, which parsers pass over and grammars do not.
            exact = [layout for layout in fitting if layout.write(_WRITTEN) in sample]
            if layout := chosen or next(iter(exact + fitting), None):
                return replace(traits, tool_format=layout)
        elif str(_TOOL.description) in sample and traits.tool_format.marker in sample:
            return replace(traits, renders_calls=False)  # as SmolLM3's: calls are the content's
        return replace(traits, renders_tools=False)

    def _sample(self, messages: list[Message], traits: TemplateTraits, **fields: Any) -> str:
        try:
            return self._write(Conversation(messages=messages, **fields), traits)
        except Exception:  # refusing is one way of not rendering
            return ""

    def _check_syntax(self) -> None:
        try:
            self._write(Conversation(messages=[_QUESTION]), TemplateTraits(tool_format=HERMES))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template, line {error.lineno}: {error.message}") from error
        except Exception:  # it compiles, and may well suit other conversations
            return


_ASKED, _ORDERED, _PASSED, _RETURNED = "sample-asked", "sample-order", "sample-in", "sample-out"
_QUESTION = Message("user", [_ASKED])
_TOOL = Tool(
    "sample_tool",
    "sample-purpose",
    {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}},
)
_CALL = ToolCall("sample123", _TOOL.name, f'{{"a": "{_PASSED}"}}')
_WRITTEN = [(_CALL.name, _CALL.arguments)]
_TOOL_TURNS = [
    _QUESTION,
    Message("assistant", calls=[_CALL]),
    Message("tool", [_RETURNED], call_id=_CALL.id),
]


def _writes_call(sample: str, layout: ToolFormat) -> bool:
    """Whether the sample call stands in the text as this format's parser expects it."""
    if layout.bare:
        return layout.write(_WRITTEN) in sample
    before = sample[: sample.index(_PASSED)]
    parser = call_parser(layout, [_TOOL], anchored=True)
    reply = Reply().add(parser.push(sample[max(0, before.rfind(layout.marker)) :], last=True))
    return any(_PASSED in call.arguments for call in reply.calls)


def check_template_flags(source: str | None, tool_call_parser: str, reasoning_parser: str) -> None:
    """What `ChatTemplate` would refuse whatever the model, so that it need not be loaded first."""
    _choose(TOOL_FORMATS, tool_call_parser, "--tool-call-parser")
    _choose(_THINK_FORMATS, reasoning_parser, "--reasoning-parser")
    if source:
        _read(source)


def _choose(options: Mapping[str, _T], name: str, flag: str) -> _T | None:
    if name != "auto" and name not in options:
        raise StartupError(f"{flag} must be auto or one of {', '.join(options)}, not {name!r}")
    return options.get(name)


def _read(source: str) -> str:
    if "{{" in source or "{%" in source:
        return source
    try:
        return Path(source).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise StartupError(
            f"--chat-template is neither Jinja nor a readable file: {error}"
        ) from error

"""Finds out, once at start-up, what a template takes and how its model replies."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from headrace.app.chat.conversation import Tool
from headrace.app.chat.format_probe import find_calls, find_frames, thinking_turn
from headrace.app.chat.known_formats import CALL_FORMATS, FAMILY_NAMES, HARMONY, HERMES, THOUGHTS
from headrace.app.chat.rendering import TemplateTraits, ThoughtPlace
from headrace.app.chat.reply_format import ReplyFormat
from headrace.app.chat.samples import (
    ASKED,
    CALL,
    IDS,
    ORDERED,
    PURPOSE,
    QUESTION,
    RESULT,
    RETURNED,
    SAID,
    THOUGHT,
    TOOLS,
    Sampler,
    call,
    say,
)
from headrace.app.chat.thinking import ThinkingControls, find_controls
from headrace.engine.params import Reasoning

_THOUGHT_TAG = re.compile(r"</?([\w:]*(?:think|thought)[\w:]*)>")
_ANSWER_TAG = re.compile(r"<(response|answer)></\1>")  # a prompt may ask for the answer in these
_CALLING = say("assistant", tool_calls=[CALL])
_LISTED = {"type": "integer", "description": "a", "enum": [1, 2], "default": 1}
_WITH_DEFAULT = Tool("zqfirst", PURPOSE, {"type": "object", "properties": {"zqb": _LISTED}})


class Findings(NamedTuple):
    traits: TemplateTraits
    thinking: ThinkingControls
    end_of_calls: str  # the token that ends a turn of calls, if it is not the usual one


def probe_template(
    apply: Callable[..., str],
    source: str,
    response_template: Mapping[str, Any] | None,
    tool_call_parser: str,
    reasoning_parser: str,
) -> Findings:
    """`apply` runs the template, whose text is `source`. The parsers are the flags' values."""
    mentioned = _described_thought(response_template) or _mentioned_thought(source)
    reply = ReplyFormat(calls=HERMES, thought=mentioned or Reasoning(), thinks=bool(mentioned))
    sampler = Sampler(apply, TemplateTraits(reply=reply))
    sampler = _knowing(sampler, takes_strings=ASKED in sampler.render(QUESTION))
    controls = find_controls(sampler, source)
    sampler = replace(sampler, kwargs=controls.switched(on=True))
    sampler = _find_thought_place(_find_call_shapes(sampler))

    reply = find_frames(sampler, reply)
    if reply.thought == HARMONY.thought:
        reply = HARMONY
    elif not reply.framed and (tag := _ANSWER_TAG.search(sampler.render(QUESTION, prompt=True))):
        reply = replace(reply, other_text_starts=(f"<{tag[1]}>",), text_end=f"</{tag[1]}>")
    sampler, end_of_calls = _find_calls(_knowing(sampler, reply=reply), tool_call_parser)
    traits = _find_turn_rules(sampler)

    reply = traits.reply
    if reasoning_parser == "none" and reply.framed:  # its calls are messages too
        traits = replace(traits, reply=ReplyFormat(calls=HERMES), renders_tools=False)
    elif reasoning_parser == "none":
        traits = replace(traits, reply=replace(reply, thought=None, thinks=False))
    elif reasoning_parser != "auto" and not reply.framed:
        thought = THOUGHTS.get(reasoning_parser, reply.thought)
        traits = replace(traits, reply=replace(reply, thought=thought, thinks=True))
    return Findings(traits, controls, end_of_calls)


def _knowing(sampler: Sampler, **traits: Any) -> Sampler:
    return replace(sampler, traits=replace(sampler.traits, **traits))


def _mentioned_thought(source: str) -> Reasoning | None:
    """Some templates only tell the model of the markers, or cut them out of earlier replies."""
    known = (t for t in THOUGHTS.values() if t.start in source or t.end in source)
    tag = _THOUGHT_TAG.search(source)
    return next(known, Reasoning(f"<{tag[1]}>", f"</{tag[1]}>") if tag else None)


def _described_thought(response_template: Mapping[str, Any] | None) -> Reasoning | None:
    """Returns the markers in a tokenizer's `response_template`, if it has plain ones."""
    for name in ("thinking", "reasoning", "reasoning_content"):
        match response_template:
            case {"fields": dict(fields)} if isinstance(field := fields.get(name), dict):
                start, end = field.get("open"), field.get("close")
                if (
                    isinstance(start, str)
                    and isinstance(end, str)
                    and start.strip()
                    and end.strip()
                ):
                    return Reasoning(start.strip(), end.strip())
    return None


def _find_call_shapes(sampler: Sampler) -> Sampler:
    """Finds what a template wants of a call's arguments and of its id."""
    if not sampler.reply(_CALLING, tools=True):
        as_text = _knowing(sampler, text_arguments=True)
        sampler = as_text if as_text.reply(_CALLING, tools=True) else sampler
    shown = sampler.reply(_CALLING, tools=True)
    if IDS[0] in shown and TOOLS[0].name not in shown:
        return _knowing(sampler, call_ids="named")
    long_id = say("assistant", tool_calls=[call(0, {}, "call_0123456789abcdef")])
    if shown and not sampler.reply(long_id, tools=True):
        return _knowing(sampler, call_ids="nine characters")
    return sampler


def _find_thought_place(sampler: Sampler) -> Sampler:
    for place in get_args(ThoughtPlace)[:-1]:
        placed = _knowing(sampler, thought_place=place)
        # A template that prints a list of parts as it stands has no place for one.
        if (shown := thinking_turn(placed)) and not re.search(r"""["']thinking["']""", shown):
            return placed
    return _knowing(sampler, thought_place="content") if sampler.traits.reply.thinks else sampler


def _find_calls(sampler: Sampler, flag: str) -> tuple[Sampler, str]:
    reply, chosen = sampler.traits.reply, CALL_FORMATS.get(flag)
    ids = IDS
    if sampler.traits.call_ids == "named":
        ids = (f"functions.{TOOLS[0].name}:0", f"functions.{TOOLS[1].name}:1")
    sample = sampler.render(QUESTION, _CALLING, RESULT, tools=True)
    defines, shows_calls = PURPOSE in sample, "Zqin" in sample and RETURNED in sample
    found = find_calls(sampler, reply, ids) if shows_calls and (defines or reply.framed) else None
    layout = found and (HARMONY.calls if reply is HARMONY else found.calls)
    if chosen and not reply.framed:
        same_family = layout and flag in FAMILY_NAMES and layout.marker == chosen.marker
        layout = layout if same_family else chosen
    if layout and shows_calls and (defines or found):
        return _knowing(sampler, reply=replace(reply, calls=layout)), found.end if found else ""
    # Some templates tell the model how to call, and expect its calls back as text.
    prompt = sampler.render(QUESTION, tools=True, prompt=True)
    candidates = [chosen] if chosen else CALL_FORMATS.values()
    told = next((known for known in candidates if known.marker and known.marker in prompt), None)
    if told and PURPOSE in prompt and not shows_calls:
        results = RETURNED in sampler.reply(say("assistant", SAID), RESULT, tools=True)
        reply = replace(reply, calls=told)
        return _knowing(sampler, reply=reply, renders_calls=False, renders_results=results), ""
    return _knowing(sampler, reply=replace(reply, calls=chosen or HERMES), renders_tools=False), ""


def _find_turn_rules(sampler: Sampler) -> TemplateTraits:
    """Finds the orders of turns that a template refuses, and what it drops beside a call."""
    traits = sampler.traits
    instructed = sampler.render(say("system", ORDERED), QUESTION)
    traits = replace(traits, renders_system=ORDERED in instructed)
    if not (traits.renders_tools and traits.renders_calls):
        return traits
    speaking = say("assistant", SAID, tool_calls=[CALL])
    if SAID not in sampler.reply(speaking, RESULT, tools=True):
        traits = replace(traits, text_beside_calls="dropped")
    elif SAID not in sampler.reply(speaking | {"reasoning_content": THOUGHT}, RESULT, tools=True):
        traits = replace(traits, text_beside_calls="as thought")
    return replace(
        traits,
        one_call=not traits.reply.calls.parallel,
        answers_results=not sampler.reply(_CALLING, RESULT, say("user", ORDERED), tools=True),
        text_defaults=not sampler.render(QUESTION, tools=[_WITH_DEFAULT]),
    )

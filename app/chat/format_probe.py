"""Derives a `ReplyFormat` from how a template renders the assistant's own turns.

What a template shows as an earlier reply is what the model was trained to write. So the markers
are whatever stands between the sample's words.
"""

import json
import re
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from headrace.app.chat.events import Reply
from headrace.app.chat.known_formats import CALL_FORMATS, with_habits
from headrace.app.chat.markup import ID, NAME, atoms, leading_marker, markers
from headrace.app.chat.parser import ReplyParser
from headrace.app.chat.reply_format import ArgumentFormat, CallFormat, ReplyFormat
from headrace.app.chat.samples import CALL, IDS, SAID, THOUGHT, TOOLS, Sampler, call, say
from headrace.engine.params import Reasoning

_FIRST = {"zqa": "Zqone", "zqb": 86420, "zqc": "Zqtwo"}
_SECOND = {"zqd": "Zqthree"}
_WORDS = ("zqa", "Zqone", "zqb", "86420", "zqc", "Zqtwo")
_UNSORTED = {"zqh": {"zqg": "Zqone"}, "zqe": True, "zqa": "Zqtwo"}
_NUMBER = re.compile(r"(?<!\w)[01](?!\w)")


class FoundCalls(NamedTuple):
    calls: CallFormat
    end: str  # the token that ends a turn of calls, if it is not the usual one


def thinking_turn(sampler: Sampler) -> str:
    """Returns a reply that shows its thought and then its text, or nothing."""
    turn = say("assistant", SAID, reasoning_content=THOUGHT)
    if THOUGHT not in (text := sampler.reply(turn)):  # some show a thought only before a call
        text = sampler.reply(turn | {"tool_calls": [CALL]}, tools=True)
    return text if SAID in text.partition(THOUGHT)[2] else ""


def find_frames(sampler: Sampler, reply: ReplyFormat) -> ReplyFormat:
    """Adds to `reply` the markers that the template writes around a thought and around text."""
    prompt = sampler.reply(prompt=True)
    before_text, _, after_text = sampler.reply(say("assistant", SAID)).partition(SAID)
    start = _after_shared(before_text, prompt).strip()
    if shown := thinking_turn(sampler):
        before, _, rest = shown.partition(THOUGHT)
        opener, closer = _after_shared(before, prompt).strip(), rest.partition(SAID)[0].strip()
        if not opener and (tags := markers(before)):  # the prompt itself opens the thought
            opener = before[before.rindex(tags[-1]) :].strip()
        if start == closer or not closer.endswith(start):
            start = ""  # it is an empty thought, or the end of one
        if opener and closer:
            thought = Reasoning(opener, closer.removesuffix(start).strip())
            reply = replace(reply, thought=thought, thinks=True)
    elif not before_text.startswith(prompt) or (reply.thought and reply.thought.end in start):
        start = ""
    if not leading_marker(start):
        return reply
    endings = markers(after_text)  # the last ends the turn
    return replace(reply, text_start=start, text_end=endings[0] if len(endings) > 1 else "")


def find_calls(sampler: Sampler, reply: ReplyFormat, ids: tuple[str, str]) -> FoundCalls | None:
    """Returns the first format that reads the template's own calls back, derived or known."""
    calls = [call(0, _FIRST, ids[0]), call(1, _SECOND, ids[1])]
    text, end = _written(sampler, reply, calls)
    if _SECOND["zqd"] not in text:
        calls = calls[:1]
        text, end = _written(sampler, reply, calls)
    unsorted = _written(sampler, reply, [call(0, _UNSORTED, ids[0])])[0]
    try:
        derived = [with_habits(_refined(_derive(text, len(calls)), unsorted))]
    except ValueError:  # the sample's words are missing, or out of order
        derived = []
    expected = [(c["function"]["name"], c["function"]["arguments"]) for c in calls]
    for layout in [*derived, *CALL_FORMATS.values()]:
        if _read_back(replace(reply, calls=layout), text) == expected:
            return FoundCalls(replace(layout, parallel=len(calls) > 1), end)
    return None


def _written(sampler: Sampler, reply: ReplyFormat, calls: list[Any]) -> tuple[str, str]:
    """Returns the calls as the model writes them, and any token of their own that ends them."""
    text = sampler.reply(say("assistant", tool_calls=calls), tools=True)
    text = _after_shared(text, sampler.reply(tools=True, prompt=True))
    before, name, rest = text.partition(TOOLS[0].name)
    if reply.thought and not reply.framed:
        before = before.rpartition(reply.thought.end)[2]
    text = (before + name + rest).rstrip()
    ending = sampler.reply(say("assistant", SAID)).partition(SAID)[2].strip()
    ending = ending.removeprefix(reply.text_end).strip()
    if text.endswith(ending):
        return text.removesuffix(ending).rstrip(), ""
    last = "".join(markers(text)[-1:])
    return (text.removesuffix(last).rstrip(), last) if text.endswith(last) else (text, "")


def _derive(text: str, count: int) -> CallFormat:
    for tool, call_id in zip(TOOLS, IDS, strict=True):
        text = text.replace(tool.name, NAME).replace(call_id, ID)
    numbered = bool(_NUMBER.search(text))
    text = _NUMBER.sub(ID, text)
    to_first, *inner, rest = _between(text, *_WORDS)
    to_second, after = rest, rest
    if count > 1:
        to_second, _, after = _between(rest, "zqd", "Zqthree")
    # What is left of each piece, once the arguments' own syntax is taken out of it.
    syntax, opener, closer = _argument_syntax(to_first, inner, after)
    first, after = to_first.removesuffix(opener), after.removeprefix(closer)
    before_name, after_name = _between(first, NAME)
    layout = CallFormat(head=first.lstrip(), arguments=syntax, tail=after, numbered=numbered)
    if count > 1:
        between = _between(to_second.removeprefix(closer), NAME)[0]
        head = _shared_end(before_name, between).lstrip()
        between = between.removesuffix(head)
        tail = _shared_start(between, after).rstrip()
        layout = replace(
            layout,
            opening=before_name.removesuffix(head).lstrip(),
            head=f"{head}{NAME}{after_name}",
            tail=tail,
            separator=between.removeprefix(tail),
            closing=after.removeprefix(tail),
        )
    return replace(layout, lead=first.removesuffix(first.lstrip()))


def _argument_syntax(
    before: str, inner: list[str], after: str
) -> tuple[ArgumentFormat | None, str, str]:
    """Returns their format, what precedes their first name, and what follows their last text.

    `inner` is what stands between the names and values of: a string, a number and a string.
    """
    to_text, after_text, to_number, after_number, _ = inner
    opener, closer = re.search(r'\{\s*"$', before), re.match(r'"\s*\}', after)
    if opener and closer and to_number.strip() == '":':
        return None, opener[0], closer[0]
    quote = after_text.removesuffix(after_number)
    key = _shared_end(before, after_number).lstrip()
    between = after_number.removesuffix(key)
    end = _shared_start(between, after.removeprefix(quote))
    if not end.strip() and not quote:
        raise ValueError("nothing marks the end of a string")
    end = end if end.strip() else ""
    assign_text = to_text.removesuffix(quote)
    form = ArgumentFormat(
        key=key,
        assign=to_number,
        assign_text="" if assign_text == to_number else assign_text,
        end=end,
        separator=between.removeprefix(end),
        quote=quote,
    )
    return form, key, quote + end


def _refined(layout: CallFormat, text: str) -> CallFormat:
    """Adds what a call with unsorted keys, an object and a boolean shows."""
    layout = replace(layout, sorted_keys=0 <= text.find("zqa") < text.find("zqh"))
    if (form := layout.arguments) is None:
        return layout
    form = replace(form, python="True" in text, nested=not form.end and "{zqg" in text)
    return replace(layout, arguments=form)


def _read_back(reply: ReplyFormat, text: str) -> list[tuple[str, Any]] | None:
    parser = ReplyParser(reply, None, {tool.name: tool for tool in TOOLS})
    read = Reply().add(parser.push(text, "stop"))
    try:
        calls = [(one.name, json.loads(one.arguments)) for one in read.calls]
    except ValueError:
        return None
    return None if read.text.strip() else calls


def _between(text: str, *words: str) -> list[str]:
    """Returns the pieces before, between and after the words. Raises if one is missing."""
    pieces = []
    for word in words:
        at = text.index(word)
        pieces.append(text[:at])
        text = text[at + len(word) :]
    return [*pieces, text]


def _shared(one: list[str], other: list[str]) -> list[str]:
    pairs = zip(one, other, strict=False)
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _shared_start(one: str, other: str) -> str:
    return "".join(_shared(atoms(one), atoms(other)))


def _shared_end(one: str, other: str) -> str:
    return "".join(reversed(_shared(atoms(one)[::-1], atoms(other)[::-1])))


def _after_shared(text: str, other: str) -> str:
    return text.removeprefix(_shared_start(text, other))

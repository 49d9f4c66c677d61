"""The parsers, on fixed texts, cut up in every way that matters."""

import itertools
import json
import random

import pytest

from headrace.app.chat.conversation import Tool
from headrace.app.chat.events import Reply
from headrace.app.chat.known_formats import HERMES, LLAMA3, MISTRAL, QWEN3_CODER
from headrace.app.chat.parser import ReplyParser
from headrace.app.chat.reply_format import ReplyFormat
from headrace.engine.params import Reasoning

ARGUMENTS = '{"q": "a } \\" </tool_call> \\\\", "n": [1, {"b": []}]}'
F, G = ("f", ARGUMENTS), ("g", "{}")
HERMES_F = HERMES.write([F])
TEXTS = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "string"}}}
TOOLS = {"f": Tool("f", None, TEXTS), "g": Tool("g")}


def parse(pieces, layout, reasoning, anchored=False):
    reply_format, tools = ReplyFormat(calls=layout or HERMES), TOOLS if layout else {}
    parser, reply = ReplyParser(reply_format, reasoning, tools, anchored=anchored), Reply()
    for piece in pieces[:-1]:
        reply.add(parser.push(piece, None))
    reply.add(parser.push(pieces[-1], "stop"))
    calls = [(call.name, call.arguments) for call in reply.calls]
    assert len({call.id for call in reply.calls}) == len(calls)
    return reply.reasoning, reply.text, calls, parser.finish_reason


def chunkings(text):
    yield [text]
    yield [*text, ""]
    for at in range(len(text) + 1):
        yield [text[:at], text[at:]]
    generator = random.Random(0)
    for _ in range(20):
        cuts = sorted(generator.choices(range(len(text) + 1), k=6))
        yield [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]


@pytest.mark.parametrize(
    ("layout", "text", "content", "calls"),
    [
        (HERMES, HERMES.write([F, G]), "", [F, G]),
        (HERMES, f"Let me see.\n\n{HERMES_F}\n", "Let me see.", [F]),
        (HERMES, f"a{HERMES_F}\nb <{HERMES_F} c", "a\nb < c", [F, F]),
        (HERMES, '<tool_call>{"name":"g"}</tool_call>', "", [G]),
        (
            HERMES,
            '<tool_call>{"arguments": {"name": "f"}, "name": "g"}',
            "",
            [("g", '{"name": "f"}')],
        ),
        (HERMES, '<tool_call>{"name": "g", "arguments": "{\\"a\\": 1}"}', "", [("g", '{"a": 1}')]),
        (MISTRAL, MISTRAL.write([F, G]), "", [F, G]),
        (MISTRAL, 'Ok [TOOL_CALLS] [{"name": "g", "arguments": {}, "id": "abcdefghi"}]', "Ok", [G]),
        (LLAMA3, LLAMA3.write([F]), "", [F]),
        (LLAMA3, "<|python_tag|>" + LLAMA3.write([G, F]), "", [G, F]),
        (LLAMA3, '\n{"type": "function", "name": "g", "parameters": {}}', "", [G]),
    ],
)
def test_calls_parse_alike_under_every_chunking(layout, text, content, calls):
    for pieces in chunkings(text):
        assert parse(pieces, layout, Reasoning()) == ("", content, calls, "tool_calls"), pieces


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        (HERMES, " a < b <tool \n"),
        (HERMES, "<tool_ca"),
        (HERMES, "Write <tool_call> and then JSON."),
        (HERMES, 'x <tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call> y'),
        (HERMES, "<tool_call>{oops}</tool_call>"),
        (HERMES, "<tool_call>{ never closed"),
        (HERMES, '{"name": "f", "arguments": {}}'),
        (MISTRAL, "[TOOL] [1, 2]"),
        (LLAMA3, ' {"city": "Paris"} '),
        (LLAMA3, '{"name": "Ada", "age": 36}'),
        (LLAMA3, '{"name": "Ad'),
        (LLAMA3, "{}"),
        (LLAMA3, 'Say {"name": "f", "parameters": {}}'),
    ],
)
def test_what_only_resembles_a_call_stays_text(layout, text):
    for pieces in chunkings(text):
        assert parse(pieces, layout, Reasoning()) == ("", text, [], "stop"), pieces


def test_a_marker_inside_a_constrained_answer_stays_text():
    text = ' {"a": "<tool_call>{\\"name\\": \\"f\\"}"} <tool_call>{"name": "f"}'
    for pieces in chunkings(text):
        assert parse(pieces, HERMES, None, anchored=True) == ("", text, [], "stop")


@pytest.mark.parametrize("layout", [HERMES, MISTRAL])
def test_a_call_cut_anywhere_finishes_with_length_and_leaks_no_markup(layout):
    text = layout.write([F])
    for end in range(len(layout.marker), text.index(ARGUMENTS) + len(ARGUMENTS)):
        _, content, calls, finish = parse([text[:end]], layout, None)
        assert (content, finish) == ("", "length")
        assert all(ARGUMENTS.startswith(arguments) for _, arguments in calls)


def test_arguments_stream_before_the_call_closes():
    events = ReplyParser(ReplyFormat(calls=HERMES), None, TOOLS).push(HERMES_F[:50], None)
    assert [event.kind for event in events] == ["call", "arguments"]


@pytest.mark.parametrize(
    ("opened", "text", "thought", "content"),
    [
        (False, "\n<think>\na </thin b\n</think>\n\nc </think> ", "a </thin b", "c </think> "),
        (False, "<think>\n\n</think>\n\nc", "", "c"),
        (False, "<think>cut </th", "cut </th", ""),
        (False, " a <think>b</think>", "", " a <think>b</think>"),
        (False, " <thi", "", " <thi"),
        (True, "\na\n</think>b", "a", "b"),
    ],
)
def test_thoughts_parse_alike_under_every_chunking(opened, text, thought, content):
    for pieces in chunkings(text):
        assert parse(pieces, None, Reasoning(opened=opened)) == (thought, content, [], "stop")


def test_a_call_inside_a_thought_is_not_made():
    text = f"<think>{HERMES_F}</think>\n{HERMES.write([G])}"
    for pieces in chunkings(text):
        assert parse(pieces, HERMES, Reasoning()) == (HERMES_F, "", [G], "tool_calls")


@pytest.mark.parametrize("layout", [HERMES, MISTRAL, QWEN3_CODER])
def test_a_call_that_ends_an_unclosed_thought_is_made(layout):
    call, opened = layout.write([G]), Reasoning(opened=True)
    drafted = f"Say {call}, or\n{call} so."
    for pieces in chunkings(f"{drafted}\n\n{call}\n"):
        assert parse(pieces, layout, opened) == (drafted, "", [G], "tool_calls"), pieces
    for text in (drafted, f"So {call[: call.index('g') + 2]}"):
        for pieces in chunkings(text):
            assert parse(pieces, layout, opened) == (text, "", [], "stop"), pieces


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n", {"a": "1", "b": "2"}),
        ("<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n", {"a": "1", "b": "2"}),
        ("<parameter=a>1</parameter><parameter=b>2</parameter>", {"a": "1", "b": "2"}),
        ("<parameter=a>\n1</parameter>\n<parameter=b>\n</parameter>\n", {"a": "1", "b": ""}),
        *(
            (f"<parameter=a>\n{value}\n</parameter>\n", {"a": value})
            for value in (
                "x = '</parameter>' + y",
                "'<parameter=b>1</parameter><parameter=b>2</parameter></function>'",
                "ends with </parameter>",
                "one\n</parameter>\ntwo\n<parameter=other>\n</function>\nthree",
            )
        ),
    ],
)
def test_a_dropped_end_tag_and_one_within_a_value(body, arguments):
    for pieces in chunkings(f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"):
        _, content, ((_, read),), finish = parse(pieces, QWEN3_CODER, None)
        assert (content, json.loads(read), finish) == ("", arguments, "tool_calls"), pieces


@pytest.mark.parametrize("layout", [HERMES, MISTRAL, LLAMA3, QWEN3_CODER])
def test_random_markup_parses_alike_however_it_is_cut(layout):
    head = layout.opening + layout.head.replace("{name}", "f")
    words = [layout.marker, layout.tail, layout.closing, layout.separator, head, '{"name": "g"']
    words += ["<parameter=a>", "<parameter=b>\n", "</parameter>"] if layout.arguments else ["{}"]
    words += ["<think>", "</think>", *'{}[]"\\<, \na']
    generator = random.Random(1)
    for _ in range(400):
        pieces = generator.choices(words, k=generator.randint(1, 10))
        anchored, text = generator.random() < 0.3, "".join(pieces)
        whole = parse([text], layout, Reasoning(), anchored)
        assert parse(pieces, layout, Reasoning(), anchored) == whole, pieces
        assert parse(list(text) or [""], layout, Reasoning(), anchored) == whole, pieces

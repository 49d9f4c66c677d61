"""Formats are found from templates, and each one's parser and grammar agree."""

import functools
import itertools
import json
import random
import sys

import jsonschema
import numpy as np
import pytest
import transformers

from headrace.app.chat.conversation import Conversation, Message, Tool, ToolChoice
from headrace.app.chat.events import Reply
from headrace.app.chat.known_formats import CALL_FORMATS, HARMONY, describe
from headrace.app.chat.markup import markers
from headrace.app.chat.parser import ReplyParser
from headrace.app.chat.templates import ChatTemplate
from headrace.app.chat.tool_grammar import reply_grammar
from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.decoding.grammar import GrammarCompiler
from headrace.engine.params import Reasoning
from tests.app import habits
from tests.app.chatting import FAMILIES, PARIS, WEATHER, both_ways, save_template, saying, tools
from tests.app.check_templates import check
from tests.app.test_chat_parsing import chunkings
from tests.app.test_harmony import TEMPLATE as HARMONY_TEMPLATE
from tests.schemas import record
from tests.tiny import EOS, save_tokenizer

TEMPLATES = habits.CALLING | {name: family[0] for name, family in FAMILIES.items()}
TEMPLATES["harmony"] = HARMONY_TEMPLATE
TYPED = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "count": {"$ref": "#/$defs/count"},
        "digits": {"type": "string", "pattern": "^[0-9]{1,3}$"},
        "flag": {"type": "boolean"},
        "inner": record(items={"type": "array", "items": {"type": "string"}, "maxItems": 2}),
        "kind": {"enum": ["a b", "it's"]},
        "maybe": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
    },
    "required": ["digits"],
    "additionalProperties": False,
    "$defs": {"count": {"type": "integer", "minimum": 0, "maximum": 99}},
}
VALUES = {
    "code": "\n if a < \"b\\\" or 'é':\n}\n",
    "count": 7,
    "digits": "7",
    "flag": True,
    "inner": {"items": ["]", ""]},
    "kind": "it's",
    "maybe": None,
}
TOOLS = {"fs.read-file": Tool("fs.read-file", None, TYPED, True), "fs": Tool("fs", strict=True)}
F, G = ("fs.read-file", VALUES), ("fs", {})


@pytest.fixture(scope="module")
def with_tokens(tmp_path_factory):
    """Makes a tokenizer of bytes and of these special tokens."""

    @functools.cache
    def make(*special):
        folder = tmp_path_factory.mktemp("tokenizer")
        save_tokenizer(folder)
        if special:
            pretrained = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
            pretrained.add_tokens(list(special), special_tokens=True)
            pretrained.save_pretrained(folder)
        return Tokenizer(folder)

    return make


@pytest.fixture(scope="module", params=TEMPLATES)
def reply(request, with_tokens):
    template = ChatTemplate(with_tokens(), TEMPLATES[request.param])
    assert template._traits.renders_tools
    return template.reply_format


def write(reply, calls):
    return reply.calls.write(
        [(name, json.dumps(values, ensure_ascii=False)) for name, values in calls]
    )


def parse(reply, pieces, **options):
    parser, read = ReplyParser(reply, None, TOOLS, **options), Reply()
    for at, piece in enumerate(pieces, 1):
        read.add(parser.push(piece, "stop" if at == len(pieces) else None))
    whole = parser.finish_reason != "length"
    calls = [(c.name, json.loads(c.arguments) if whole else c.arguments) for c in read.calls]
    return read.text, calls, parser.finish_reason


def test_calls_are_read_with_the_types_of_their_schema_however_they_are_cut(reply):
    calls = [F, G] if reply.calls.parallel else [F]
    said = "Looking." if reply.calls.marker or reply.framed else ""
    text = f"{reply.text_start}{said}{reply.text_end}\n\n{write(reply, calls)}\n"
    for pieces in itertools.islice(chunkings(text), 1, None, 4):
        assert parse(reply, pieces) == (said, calls, "tool_calls"), pieces


def test_what_is_no_call_stays_text_and_half_a_call_is_cut_short(reply):
    for text in (write(reply, [("other", {})]), f"Use {reply.calls.marker} to call. <", " a \n"):
        assert parse(reply, [*text]) == (text, [], "stop")
    whole = write(reply, [("fs.read-file", {"digits": "12345"})])
    content, ((_, arguments),), finish = parse(reply, [whole[: whole.index("45")]])
    assert (content, arguments, finish) == ("", '{"digits": "123', "length")


@pytest.mark.parametrize(
    ("special", "walks"),
    [
        (True, 1),
        (False, 1),
        *(pytest.param(special, 12, marks=pytest.mark.slow) for special in (False, True)),
    ],
)
def test_any_call_that_the_grammar_allows_parses_back(reply, with_tokens, special, walks):
    """`special` says whether the format's markers are special tokens, or are spelled out."""
    layout, generator = reply.calls, random.Random(0)
    tokenizer = with_tokens(*sorted(set(markers(layout.markup))) if special else ())
    size = tokenizer.backend.get_vocab_size()
    asked = Conversation(
        messages=[Message("user")], tools=[*TOOLS.values()], tool_choice=ToolChoice("required")
    )
    compiler = GrammarCompiler(tokenizer, size, frozenset({EOS}))
    grammar = reply_grammar(asked, reply, None)
    sample = write(reply, [F, G, F] if layout.parallel else [F])
    # Pieces of markup end strings, and are also what a parser could stumble on inside one.
    pieces = [*layout.markup.split(" "), layout.tail, *"\"'\\\n,", "\\n", "null"]
    pieces += [layout.arguments.end or layout.arguments.quote] * 6 if layout.arguments else []

    def walk():
        constraint, ids = compiler.compile(grammar, None), []
        while not constraint.finished:
            cut = generator.randrange(len(sample))
            piece = generator.choice([*pieces, sample[cut : cut + 30]])
            step = tokenizer.encode(piece, add_special_tokens=False)
            if generator.random() < 0.5 or not (step and (later := constraint.after(step))):
                bits = np.unpackbits(constraint.mask().view(np.uint8), bitorder="little")
                step = [int(generator.choice(np.flatnonzero(bits)))]
                if step == [EOS]:
                    break
                constraint.advance(step[0])
            else:
                constraint = later
            ids += step
        return tokenizer.decode(ids)

    assert compiler.compile(grammar, None).after(tokenizer.encode(sample))
    for text in (walk() for _ in range(walks)):
        content, calls, finish = parse(reply, [text], bound=True, forced=True)
        assert (content, finish) == ("", "tool_calls"), text
        assert parse(reply, [*text], bound=True)[:2] == ("", calls), text
        for name, values in calls:
            jsonschema.validate(values, TOOLS[name].parameters or {"maxProperties": 0})
        again = write(reply, calls)
        assert parse(reply, [again], bound=True)[1] == calls, text
        if layout.arguments and not layout.arguments.escapes:  # a string stands as it is
            assert all(values.get("code", "") in text for _, values in calls)

    if layout.arguments and (end := layout.arguments.end.strip()):  # JSON may hold the end tag
        calls = [("fs.read-file", {"digits": "7", "inner": {"items": [f'"{end}', end]}})]
        assert parse(reply, [*write(reply, calls)], bound=True)[1] == calls

    for _ in range(8):
        code = "".join(generator.choices([*"ab \n\"'\\{}[](),:=<>é", "null", "True"], k=12))
        calls = [("fs.read-file", {"code": code, "digits": "7", "inner": {"items": [code]}})]
        text = write(reply, calls)
        assert compiler.compile(grammar, None).after(tokenizer.encode(text)), text
        assert parse(reply, [text], bound=True)[1] == calls


def characters_read(reply, thought, pieces):
    """Counts a step for each call, and the length of every string that a function is handed."""
    work, parser = 0, ReplyParser(reply, thought, TOOLS)

    def count(frame, event, argument):
        nonlocal work
        work += 1
        if event == "call" and len(pieces) > 1:  # a whole reply is handed on, but not read again
            work += sum(len(value) for value in frame.f_locals.values() if type(value) is str)
        elif event == "c_call" and type(owner := getattr(argument, "__self__", None)) is str:
            work += len(owner) if "strip" in argument.__name__ or len(pieces) > 1 else 0

    sys.setprofile(count)
    try:
        for piece in pieces:
            parser.push(piece, None)
        parser.push("", "stop")
    finally:
        sys.setprofile(None)
    return work


@pytest.mark.parametrize("name", ["hermes", "QWEN3_CODER", "PYTHONIC", "BRACES", "MESSAGES"])
def test_parsing_takes_work_linear_in_the_reply(with_tokens, name):
    reply = ChatTemplate(with_tokens(), TEMPLATES[name]).reply_format
    opened = Reasoning(opened=True)
    shapes = [
        (None, lambda n: write(reply, [("fs.read-file", {"code": "a</b>\n\\ " * n})])),
        (None, lambda n: write(reply, [("fs.read-file", {"inner": {"items": ["a"] * 2 * n}})])),
        (None, lambda n: write(reply, [G] * (n // 5))),
        (None, lambda n: f"{reply.calls.marker} no " * n),
        (None, lambda n: "a" + "\n" * 8 * n),
        (Reasoning(), lambda n: " " * 8 * n),
        (opened, lambda n: "a" + "\n" * 8 * n),
        (opened, lambda n: write(reply, [("fs.read-file", {"code": "a" * 8 * n})])),
    ]
    for thought, text in shapes:
        for cut in (lambda t: [t[at : at + 8] for at in range(0, len(t), 8)], lambda t: [t]):
            short, long = (characters_read(reply, thought, cut(text(n))) for n in (20, 100))
            assert long < 6 * short, text(5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["TYPED_TAGS", "PYTHONIC", "BRACES", "NAMED_IDS", "THOUGHT_PARTS", "MESSAGES"]
)
def test_a_turn_comes_back_whole_through_every_api(name):
    assert check(TEMPLATES[name]).endswith(("2 in a turn", "shows no calls"))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("hermes", "thoughts as <think>...</think>, calls as hermes"),
        ("QWEN3_CODER", "calls as qwen3_coder"),
        ("harmony", "thoughts and calls in harmony's channels"),
        (
            "BRACES",
            "thoughts as <|aside>note...<aside|>, calls as <|use>call:f{a:<|q|>b<|q|>}<use|>",
        ),
    ],
)
def test_what_was_found_is_named(with_tokens, name, said):
    assert describe(ChatTemplate(with_tokens(), TEMPLATES[name]).reply_format) == said


@pytest.mark.parametrize(
    ("name", "calls", "thoughts"),
    [
        ("QWEN3_CODER", "qwen3_xml", "auto"),
        ("BRACES", "gemma4", "gemma4"),
        ("harmony", "openai", "openai_gptoss"),
        ("GLM47", "glm45", "auto"),
        ("DEVSTRAL", "mistral", "auto"),
    ],
)
def test_vllms_parser_names_leave_the_templates_own_format(with_tokens, name, calls, thoughts):
    found = ChatTemplate(with_tokens(), TEMPLATES[name]).reply_format
    assert ChatTemplate(with_tokens(), TEMPLATES[name], calls, thoughts).reply_format == found
    assert (found == HARMONY) == (name == "harmony")


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_a_flag_chooses_a_format_where_the_template_has_none(with_tokens, name):
    template = ChatTemplate(with_tokens(), tool_call_parser=name)
    assert template.reply_format.calls == CALL_FORMATS[name]
    assert template.render(Conversation(messages=[Message("user")], tools=[*TOOLS.values()]))


def test_a_response_template_names_markers_that_the_chat_template_does_not(tmp_path):
    save_tokenizer(tmp_path, habits.DEVSTRAL)
    tokenizer = Tokenizer(tmp_path)
    fields = {"thinking": {"open": "<|muse|>", "close": "<|done|>"}}
    tokenizer.pretrained.response_template = {"fields": fields}
    assert ChatTemplate(tokenizer).reply_format.thought == Reasoning("<|muse|>", "<|done|>")


def test_tags_that_the_prompt_asks_for_around_the_answer_are_left_out(with_tokens):
    asking = "Think in <think></think>, and answer in <response></response>." + habits.DEVSTRAL
    reply = ChatTemplate(with_tokens(), asking).reply_format
    for text in ("<think>Hm.</think><response>Wet.</response>", "<think>Hm.</think>Wet."):
        read = Reply().add(ReplyParser(reply, reply.thought, {}).push(text, "stop"))
        assert (read.reasoning, read.text) == ("Hm.", "Wet.")


def test_a_token_that_ends_each_message_does_not_end_the_turn(with_tokens):
    tokenizer = with_tokens("<|over|>", "<|out|>")
    assert tokenizer.end_token_ids(habits.MESSAGES) == {EOS, *tokenizer.encode("<|out|>")}


def test_a_server_reads_markers_that_are_special_tokens(serve, tmp_path):
    special = ["<|use>", "<use|>", "<|q|>", "<|aside>", "<aside|>"]
    server = serve(save_template(tmp_path, habits.BRACES, [], special))
    said = "<|aside>note\nHm.<aside|><|use>call:weather{city:<|q|>Paris<|q|>,days:2}<use|>"
    with saying(server, said):
        for choice in ("auto", "required"):
            (heard,) = both_ways(server, tools=tools(WEATHER), tool_choice=choice)
            assert (heard["reasoning"], heard["calls"]) == ("Hm.", [["weather", PARIS]])

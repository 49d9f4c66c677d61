"""Calls whose name stands outside JSON, and those that only a `response_template` describes."""

import json

import jsonschema
import pytest
import transformers

from headrace.app.chat.conversation import Tool
from headrace.app.chat.events import Reply
from headrace.app.chat.parser import ReplyParser, call_parser
from headrace.app.chat.tool_formats import HERMES, TOOL_FORMATS
from tests.app import habits
from tests.app.chatting import (
    ASK,
    CHAT,
    CITY,
    CLOCK,
    PARIS,
    WEATHER,
    both_ways,
    complete,
    prompt_text,
    saying,
    tools,
)
from tests.app.live import LiveServer
from tests.app.test_chat_parsing import chunkings
from tests.schemas import record
from tests.tiny import VOCAB, save_llama

GLM_TOKENS = [
    "<tool_call>",
    "</tool_call>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
]
# The template, its plain added tokens, and its special ones.
FAMILIES = {
    "qwen3_coder": (habits.QWEN3_CODER, GLM_TOKENS[:2], []),
    "glm45": (habits.GLM45, GLM_TOKENS, []),
    "glm47": (habits.GLM47, [], GLM_TOKENS),
    "devstral": (habits.DEVSTRAL, [], ["[TOOL_CALLS]", "[ARGS]"]),
}
TYPED = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "digits": {"type": "string"},
        "count": {"$ref": "#/$defs/count"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "flag": {"type": "boolean"},
        "list": {"type": "array"},
    },
    "$defs": {"count": {"type": "integer"}},
}
VALUES = {"code": '\n if a < "b\\":\n}\n', "digits": "7", "count": 7, "maybe": None, "flag": True}
F, G = ("f", json.dumps(VALUES | {"list": [{"a": "]"}]})), ("fg", "{}")
BOTH = tools(WEATHER, CLOCK)
CALLS = [["weather", PARIS], ["clock", "{}"]]


def save(folder, template, added, special, **config):
    save_llama(folder, vocab_size=VOCAB + len(added) + len(special))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **config)
    tokenizer.add_tokens(added)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


def parse(layout, text, **options):
    """After checking that it does not matter how the text is cut up."""
    results = []
    for pieces in chunkings(text):
        offered = [Tool("f", None, TYPED), Tool("fg")]
        parser = ReplyParser(None, call_parser(layout, offered, **{"anchored": False} | options))
        reply = Reply()
        for at, piece in enumerate(pieces, 1):
            reply.add(parser.push(piece, "stop" if at == len(pieces) else None))
        results.append(
            (reply.text, [(c.name, c.arguments) for c in reply.calls], parser.finish_reason)
        )
    assert all(result == results[0] for result in results)
    return results[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_are_parsed_with_the_types_of_their_schema(name):
    layout = TOOL_FORMATS[name]
    text, calls, finish = parse(layout, f"Looking.\n\n{layout.write([F, G, F])}\n")
    assert (text, finish) == ("Looking.", "tool_calls")
    assert [(n, json.loads(a)) for n, a in calls] == [(n, json.loads(a)) for n, a in (F, G, F)]


@pytest.mark.parametrize("name", FAMILIES)
def test_what_is_no_call_stays_text_and_half_a_call_is_cut_short(name):
    layout = TOOL_FORMATS[name]
    for text in (layout.write([("other", "{}")]), f"Use {layout.marker} to call. <", " a \n"):
        assert parse(layout, text) == (text, [], "stop")
    quoted = f'"{layout.write([G])}"'
    assert parse(layout, quoted, anchored=True) == (quoted, [], "stop")
    whole = layout.write([("f", '{"digits": "12345"}')])
    cut = whole[: whole.index("45")]
    assert parse(layout, cut) == ("", [("f", '{"digits": "123')], "length")


@pytest.fixture(scope="module", params=FAMILIES)
def server(request, tmp_path_factory):
    with LiveServer(save(tmp_path_factory.mktemp("model"), *FAMILIES[request.param])) as server:
        assert server.served.chat_template.tool_format == TOOL_FORMATS[request.param]
        yield server


def test_native_calls_come_back_as_calls_free_or_bound(server):
    strict = {"tools": tools(WEATHER, CLOCK, strict=True)}
    with saying(server, server.served.chat_template.tool_format.write(CALLS)):
        for body in ({}, strict, {"tool_choice": "required"}):
            (choice,) = both_ways(server, **{"tools": BOTH} | body)
            assert (choice["content"], choice["calls"], choice["finish"]) == (
                "",
                CALLS,
                "tool_calls",
            )
        reply = server.http.post(
            "/v1/messages",
            json={
                "messages": ASK,
                "max_tokens": 300,
                "tools": [
                    {"name": "weather", "input_schema": CITY},
                    {"name": "clock", "input_schema": {}},
                ],
            },
        )
    assert [block["input"] for block in reply.json()["content"]] == [json.loads(PARIS), {}]


def test_free_text_is_allowed_in_a_strict_call(server):
    function = {"name": "f", "parameters": TYPED, "strict": True}
    with saying(server, server.served.chat_template.tool_format.write([F])):
        (choice,) = both_ways(server, tools=tools(function))
    assert json.loads(choice["calls"][0][1]) == json.loads(F[1])


@pytest.mark.parametrize(
    "schema",
    [
        CITY,
        record(code={"type": "string", "pattern": "^[a-c]{3}$"}),
        record(low={"enum": [1, 2]}, high={"$ref": "#/properties/low"}),  # as zod writes it
    ],
)
def test_a_random_model_makes_valid_forced_calls(server, schema):
    (tool,) = tools({"name": "f", "parameters": schema})
    for choice in both_ways(server, tools=[tool], tool_choice=tool, n=3, temperature=1.5):
        ((_, arguments),) = choice["calls"]
        jsonschema.validate(json.loads(arguments), schema)
        assert (choice["content"], choice["finish"]) == ("", "tool_calls")


def test_a_models_own_response_template_is_followed(serve, tmp_path):
    special, spec = ["<|call|>", "<|done|>", "<|muse|>"], habits.OWN_RESPONSE_TEMPLATE
    server = serve(save(tmp_path, habits.OWN_FORMAT, [], special, response_template=spec))
    assert "<tools>" not in prompt_text(server, tools=BOTH)
    calls = "".join(f"<|call|>{name}:{arguments}<|done|>" for name, arguments in CALLS)
    with saying(server, f"<|muse|> Hm. So.\n<|done|>\nLooking now.\n{calls}"):
        (choice,) = both_ways(server, tools=BOTH)
        assert both_ways(server, tools=BOTH, parallel_tool_calls=False)[0]["calls"] == CALLS[:1]
    assert (choice["reasoning"], choice["content"]) == ("Hm. So.", "Looking now.")
    assert (choice["calls"], choice["finish"]) == (CALLS, "tool_calls")
    with saying(server, "<|call|>weather:{oops<|done|>"):
        assert "{oops" in complete(server, tools=BOTH).choices[0].message.content
    with saying(server, HERMES.write(CALLS)):  # its own format has no grammar
        forced = {"messages": ASK, "tools": BOTH, "tool_choice": "required"}
        assert (
            len(server.http.post(CHAT, json=forced).json()["choices"][0]["message"]["tool_calls"])
            == 2
        )

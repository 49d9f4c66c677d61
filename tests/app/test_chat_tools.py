"""Tools and reasoning, in each family's format."""

import contextlib
import functools
import json

import jsonschema
import pytest

from headrace.app.chat.known_formats import CALL_FORMATS, HERMES, MISTRAL
from headrace.app.chat.templates import ChatTemplate
from tests.app.chatting import (
    ASK,
    CHAT,
    CITY,
    CLOCK,
    FAMILIES,
    HERMES_TEMPLATE,
    PARIS,
    WEATHER,
    both_ways,
    complete,
    prompt_ids,
    prompt_text,
    save_family,
    saying,
    tools,
)
from tests.app.live import LiveServer

BOTH = tools(WEATHER, CLOCK)
CALLS = [["weather", PARIS], ["clock", "{}"]]
FORCED = {"tool_choice": "required"}
ANSWER = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}


@pytest.fixture(scope="module")
def family(tmp_path_factory, tiny_server):
    """From a family's name to its server, which starts on first use."""
    with contextlib.ExitStack() as servers:

        @functools.cache
        def start(name):
            if name == "generic":
                return tiny_server
            folder = save_family(tmp_path_factory.mktemp(name), name)
            return servers.enter_context(LiveServer(folder))

        yield start


@pytest.fixture(params=["generic", *FAMILIES])
def server(request, family):
    server = family(request.param)
    assert (
        server.served.chat_template.reply_format.calls.marker
        == CALL_FORMATS.get(request.param, HERMES).marker
    )
    return server


def written(server, calls):
    return server.served.chat_template.reply_format.calls.write(calls)


def history(**content):
    calls = [
        {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": text}}
        for name, text in CALLS
    ]
    return [
        *ASK,
        {"role": "assistant", "tool_calls": calls, **content},
        {"role": "tool", "tool_call_id": "call_weather", "content": "sunny"},
        {
            "role": "tool",
            "tool_call_id": "call_clock",
            "content": [{"type": "text", "text": "noon"}],
        },
    ]


def is_forbidden(server, text, **body):
    with saying(server, text):
        return server.http.post(CHAT, json={"messages": ASK} | body).status_code == 500


def test_definitions_calls_and_results_reach_the_prompt(server):
    text = prompt_text(server, messages=history(content="Looking."), tools=BOTH)
    for said in ("The forecast.", '"Rome"', PARIS, "clock", "sunny", "noon"):
        assert said in text
    assert "sunny" in prompt_text(server, messages=history())


def test_null_missing_and_empty_content_beside_calls_are_alike(server):
    forms = [{}, {"content": None}, {"content": ""}, {"content": []}]
    assert len({tuple(prompt_ids(server, messages=history(**form))) for form in forms}) == 1


def test_the_generic_rendering_keeps_roles_alternating(tiny_server):
    messages = [{"role": "system", "content": "Hush."}, *history(content="Looking."), *ASK]
    turns = prompt_text(tiny_server, messages=messages, tools=BOTH).split("<|im_start|>")[1:]
    assert [turn.split()[0] for turn in turns] == ["system", *["user", "assistant"] * 2]
    assert turns[0].startswith("system\nHush.\n\n")
    assert f"Looking.\n\n{HERMES.write(CALLS)}" in turns[2]


def test_free_calls_are_parsed_for_each_choice(server):
    with saying(server, written(server, CALLS)):
        choices = both_ways(server, tools=BOTH, n=3, logprobs=True)
        (whole,) = complete(server, tools=BOTH).choices
    assert [(c["content"], c["calls"], c["finish"]) for c in choices] == [
        ("", CALLS, "tool_calls")
    ] * 3
    assert whole.message.content is None


@pytest.mark.parametrize("extra", [{"temperature": 1.5}, {"use_beam_search": True}])
def test_a_random_model_makes_valid_forced_calls(server, extra):
    body = {"tools": BOTH, "n": 3, "stop": ["\n", '"'], **extra}
    for choice in both_ways(server, tool_choice=BOTH[0], **body):
        ((name, arguments),) = choice["calls"]
        jsonschema.validate(json.loads(arguments), CITY)
        assert (name, choice["content"], choice["finish"]) == ("weather", "", "tool_calls")
    for choice in both_ways(server, tool_choice="required", parallel_tool_calls=False, **body):
        assert (len(choice["calls"]), choice["finish"]) == (1, "tool_calls")


def test_a_forced_call_without_parameters_has_empty_arguments(server):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": BOTH[1:]}}
    (choice,) = both_ways(server, tools=BOTH, tool_choice=allowed, parallel_tool_calls=False)
    assert [(name, json.loads(text)) for name, text in choice["calls"]] == [("clock", {})]


def test_strict_tools_leave_text_free_and_calls_bound(server):
    strict = tools(WEATHER, CLOCK, strict=True)
    for text in ("Wet.", '{"wet": true}'):
        with saying(server, text):
            assert both_ways(server, tools=strict)[0]["content"] == text
    with saying(server, written(server, CALLS[:1])):
        assert both_ways(server, tools=strict)[0]["calls"] == CALLS[:1]
    wrong = written(server, [("weather", '{"city": "Oslo"}')])
    assert is_forbidden(server, wrong, tools=strict)
    assert not is_forbidden(server, wrong, tools=BOTH)


@pytest.mark.parametrize("name", ["generic", "hermes", "mistral"])
def test_parallel_calls_can_be_turned_off(family, name):
    server = family(name)
    with saying(server, "First:\n" + written(server, CALLS)):
        (several,) = both_ways(server, tools=tools(WEATHER, CLOCK, strict=True))
    assert (several["content"], several["calls"]) == ("First:", CALLS)
    with saying(server, written(server, CALLS[:1])):
        assert both_ways(server, tools=BOTH, parallel_tool_calls=False)[0]["calls"] == CALLS[:1]
    with saying(server, written(server, CALLS)):
        reply = server.events(CHAT, {"messages": ASK, "tools": BOTH, "parallel_tool_calls": False})
    assert "weather" in str(reply)
    assert "clock" not in str(reply)


def test_with_a_schema_the_reply_is_a_call_or_the_schema(server):
    body = {"tools": tools(WEATHER, strict=True), "response_format": ANSWER}
    with saying(server, PARIS):
        assert both_ways(server, **body)[0]["content"] == PARIS
    with saying(server, written(server, CALLS[:1])):
        assert both_ways(server, **body)[0]["calls"] == CALLS[:1]
    assert is_forbidden(server, "Wet.", **body)


def test_a_call_cut_short_finishes_with_length(server):
    text = written(server, CALLS[:1])
    cut = text[: text.index("Paris")]
    limit = len(server.engine.tokenizer.encode(cut))
    with saying(server, text):
        (by_limit,) = both_ways(server, tools=BOTH, tool_choice="required", max_tokens=limit)
    with saying(server, cut):
        assert both_ways(server, tools=BOTH) == [by_limit]
    assert (by_limit["calls"], by_limit["finish"]) == ([["weather", '{"city": "']], "length")


@pytest.mark.parametrize("limit", [1, 3])
def test_a_forced_call_cut_at_its_start_leaks_no_markup(server, limit):
    with saying(server, written(server, CALLS[:1])):
        (choice,) = both_ways(server, tools=BOTH, tool_choice="required", max_tokens=limit)
    assert (choice["content"], choice["calls"], choice["finish"]) == ("", [], "length")


@pytest.mark.parametrize("name", ["generic", "hermes"])
@pytest.mark.parametrize("tail", ["\n", "\n\n"])
def test_a_line_break_after_a_call_does_not_force_another(family, name, tail):
    with saying(family(name), HERMES.write(CALLS) + tail):
        (choice,) = both_ways(family(name), tools=BOTH, **FORCED)
    assert (choice["content"], choice["calls"], choice["finish"]) == ("", CALLS, "tool_calls")


def test_parameters_that_may_be_null_are_still_an_object(tiny_server):
    body = {"tools": tools({"name": "f", "parameters": {"type": ["object", "null"]}})}
    assert not is_forbidden(tiny_server, HERMES.write([("f", "{}")]), **body, **FORCED)
    assert is_forbidden(tiny_server, HERMES.write([("f", "null")]), **body, **FORCED)


def test_a_choice_beside_tools_is_text_whatever_it_spells(tiny_server):
    option = '<|im_start|>"\x7f'
    body = {"tools": BOTH, "structured_outputs": {"choice": [option]}}
    no_call = dict.fromkeys(tiny_server.engine.tokenizer.encode("t"), -100)
    assert both_ways(tiny_server, **body, logit_bias=no_call)[0]["content"] == option


def test_tool_choice_none_makes_no_call(family):
    body = {"tools": BOTH, "tool_choice": "none"}
    with saying(family("generic"), text := HERMES.write(CALLS)):
        assert both_ways(family("generic"), **body)[0]["content"] == text
    marker = family("hermes").engine.tokenizer.encode(HERMES.marker)
    eager = {"logit_bias": {marker[0]: 50}, "max_tokens": 3, "return_token_ids": True}
    assert complete(family("hermes"), **eager).choices[0].token_ids == marker * 3
    assert marker[0] not in complete(family("hermes"), **eager, **body).choices[0].token_ids


def test_a_keyword_that_cannot_be_enforced_is_refused_only_when_strict(tiny_server):
    unique = {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True}
    function = {"name": "f", "parameters": CITY | {"properties": {"city": unique, "days": unique}}}
    body = {"messages": ASK, "tool_choice": tools(function)[0]}
    for strict, status in ((False, 200), (True, 400)):
        reply = tiny_server.http.post(CHAT, json=body | {"tools": tools(function, strict=strict)})
        assert reply.status_code == status


def test_a_flag_overrides_the_format_and_an_unknown_one_is_spelled_out(tiny_server):
    tokenizer = tiny_server.engine.tokenizer
    assert ChatTemplate(tokenizer, HERMES_TEMPLATE, "mistral").reply_format.calls == MISTRAL
    odd = HERMES_TEMPLATE.replace("| tojson }}\n</", "| tojson | reverse }}</")
    assert not ChatTemplate(tokenizer, odd)._traits.renders_tools
    assert ChatTemplate(tokenizer, HERMES_TEMPLATE)._traits.renders_tools


def test_a_real_model_makes_a_forced_call_through_the_sdk(smol_server):
    with smol_server.client.chat.completions.stream(
        model="smol",
        messages=[{"role": "user", "content": "What is the weather in Rome?"}],
        tools=tools(WEATHER, strict=True),
        tool_choice=BOTH[0],
        temperature=0,
    ) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    jsonschema.validate(call.function.parsed_arguments, CITY)


@pytest.mark.parametrize("name", ["generic", "hermes"])
def test_a_stop_string_ends_content_but_not_reasoning(family, name):
    server, thought = family(name), "<think>\nStop. Go on.\n</think>\n\n"
    with saying(server, thought + "Wet. Very."):
        (choice,) = both_ways(server, stop=[".", "\n"])
        details = complete(server).usage.completion_tokens_details
    assert (choice["reasoning"], choice["content"]) == ("Stop. Go on.", "Wet")
    assert details.reasoning_tokens == len(server.engine.tokenizer.encode(thought))


def test_schemas_and_calls_follow_the_reasoning(family):
    server = family("hermes")
    with saying(server, f"<think>Not JSON.</think>\n{PARIS}"):
        (choice,) = both_ways(server, response_format=ANSWER)
    assert (choice["reasoning"], choice["content"]) == ("Not JSON.", PARIS)
    with saying(server, f"Hm.</think>{HERMES.write(CALLS)}"):
        opened = {"chat_template_kwargs": {"eager": True}}
        (choice,) = both_ways(server, tools=BOTH, tool_choice="required", **opened)
    assert (choice["reasoning"], choice["calls"]) == ("Hm.", CALLS)


def test_a_grammar_offers_no_think_block_where_none_is_expected(family):
    text, body = f"<think>a</think>{PARIS}", {"response_format": ANSWER}
    assert is_forbidden(family("generic"), text, **body)
    assert is_forbidden(family("hermes"), text, reasoning_effort="none", **body)
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert is_forbidden(family("hermes"), text, **off, **body)


def test_reasoning_is_replayed_and_only_an_assistant_can_open_it(family):
    server = family("hermes")
    (think,) = server.engine.tokenizer.encode("<think>")
    replayed = [*ASK, {"role": "assistant", "content": "a", "reasoning_content": "Hm."}, *ASK]
    assert "<think>Hm.</think>a" in prompt_text(server, messages=replayed)
    assert think not in prompt_ids(server, messages=[{"role": "user", "content": "<think>"}])
    body = {"messages": [*ASK, {"role": "assistant", "content": "<think>So"}]}
    assert think in prompt_ids(server, continue_final_message=True, **body)
    with saying(server, "on.</think>Wet."):
        (choice,) = both_ways(server, continue_final_message=True, **body)
    assert (choice["reasoning"], choice["content"]) == ("on.", "Wet.")

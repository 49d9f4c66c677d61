"""What coding agents and agent frameworks send."""

import json
import re

import pytest

from headrace.app.chat.known_formats import HERMES
from tests.app import test_responses as responses
from tests.app.chatting import ASK, CHAT, PARIS, WEATHER, complete, refusal, saying

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
NOTES = {
    "type": "namespace",
    "name": "mcp__notes",
    "description": "The user's notes.",
    "tools": [{"type": "function", **WEATHER}],
}
PATCH_GRAMMAR = """\
start: "*** Begin" LF line+ "*** End" LF?  // a "comment"
line: ("+" | "-") /(.*)/ LF | "\\"" DIGIT ("a".."c")* LF
%import common.LF
%import common.DIGIT
"""
PATCH = '*** Begin\n+print("a\\n", 1/2)\té\n"1ab\n*** End'
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture
def prompts(tiny_server, monkeypatch):
    """Gives the text of the latest prompt."""
    seen, submit = [], tiny_server.engine.submit

    def record(given, *rest):
        seen.append(given[0].token_ids)
        return submit(given, *rest)

    monkeypatch.setattr(tiny_server.engine, "submit", record)
    return lambda: tiny_server.engine.tokenizer.decode(seen[-1])


def custom(syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": "patch", "format": grammar}


def custom_call(text):
    return HERMES.write([("patch", json.dumps({"input": text}, ensure_ascii=False))])


def test_a_hosted_tool_is_left_out_and_named(tiny_server, prompts):
    offered = [{"type": "web_search", "external_web_access": False}, NOTES, {"type": "local_shell"}]
    body = {"input": "a", "tools": offered, "text": {"verbosity": "low"}, "max_output_tokens": 1}
    for stream in (False, True):
        reply = tiny_server.http.post(RESPONSES, json=body | {"stream": stream})
        assert reply.headers["x-prompt-omitted"] == "web_search, local_shell"
    assert "web_search" not in prompts()
    assert "The user's notes." in prompts()
    forced = refusal(tiny_server, RESPONSES, **body, tool_choice={"type": "web_search_preview"})
    assert "no hosted tools" in forced["message"]


def test_a_namespaced_call_comes_back_in_its_namespace(tiny_server, prompts):
    call = HERMES.write([("mcp__notes.weather", PARIS)])
    with saying(tiny_server, call):
        response, _ = responses.both_ways(tiny_server, tools=[NOTES, *responses.TOOLS])
    (item,) = response.output
    assert (item.namespace, item.name, item.arguments) == ("mcp__notes", "weather", PARIS)
    responses.respond(tiny_server, input=[*ASK, item.model_dump()], max_output_tokens=1)
    assert call in prompts()


@pytest.mark.parametrize(
    "tool", [{"type": "custom", "name": "patch"}, custom("lark", PATCH_GRAMMAR)]
)
def test_a_custom_call_comes_back_as_free_text(tiny_server, prompts, tool):
    with saying(tiny_server, custom_call(PATCH)):
        (item,) = responses.respond(tiny_server, tools=[tool]).output
        events = tiny_server.events(RESPONSES, {"input": "a", "tools": [tool]})
    assert (item.type, item.name, item.input) == ("custom_tool_call", "patch", PATCH)
    typed = [responses.EVENT.validate_python(event) for event in events]
    assert [e.delta for e in typed if e.type == "response.custom_tool_call_input.delta"] == [PATCH]
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Patched."}
    responses.respond(tiny_server, input=[*ASK, item.model_dump(), result], max_output_tokens=1)
    assert custom_call(PATCH) in prompts()
    assert "Patched." in prompts()


def test_a_custom_tools_grammar_binds_its_input(tiny_server):
    body = {"input": "a", "tools": [custom("lark", PATCH_GRAMMAR)]}
    for wrong in ("*** Begin\n*** End", "*** Begin\n+a\nb\n*** End"):
        with saying(tiny_server, custom_call(wrong)):
            assert tiny_server.http.post(RESPONSES, json=body).status_code == 500
    pattern = r'\d/"[\\\n"a]{4}\s[^a-z\x80-\U0010FFFF](?s:.)'
    forced = {
        "tools": [custom("regex", pattern)],
        "tool_choice": {"type": "custom", "name": "patch"},
    }
    for seed in range(8):
        (item,) = responses.respond(tiny_server, **forced, seed=seed, temperature=2).output
        assert re.fullmatch(pattern, item.input)
    assert (
        refusal(tiny_server, RESPONSES, input="a", tools=[custom("regex", "[z-a]")])["param"]
        == "tools"
    )


def test_a_custom_tools_grammar_may_be_recursive(tiny_server):
    grammar = 'start: "(" start ")" | /"[a-z]+"/\n%import common.WS\n%ignore WS'
    with saying(tiny_server, custom_call(text := '(("a"\n) )')):
        assert (
            responses.respond(tiny_server, tools=[custom("lark", grammar)]).output[0].input == text
        )


def test_a_call_ends_when_its_recursive_grammar_does(tiny_server):
    tools = [custom("lark", 'start: "(" start ")" | "+" /.*/ "\\n"')]
    with saying(tiny_server, custom_call(text := '((+say "a\\b"\n))')):
        response = responses.respond(tiny_server, tools=tools)
    assert (response.status, response.output[0].input) == ("completed", text)


def test_chat_has_custom_tools_too(tiny_server):
    offered = [{"type": "custom", "custom": {"name": "patch"}}]
    with saying(tiny_server, custom_call(PATCH)):
        (call,) = complete(tiny_server, tools=offered).choices[0].message.tool_calls
        *chunks, _ = tiny_server.events(CHAT, {"messages": ASK, "tools": offered})
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", PATCH)
    deltas = [d for chunk in chunks for d in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(delta["custom"]["input"] for delta in deltas) == PATCH


def test_a_reference_means_the_stored_item(tiny_server, prompts):
    with saying(tiny_server, f"<think>Hm.</think>Looking.{HERMES.write(responses.CALLS)}"):
        first = responses.respond(tiny_server, tools=responses.TOOLS)
    assert len(first.output) == 4
    seen = []
    for form in (
        lambda item: item.model_dump(),
        lambda item: {"type": "item_reference", "id": item.id},
        lambda item: {"id": item.id},
    ):
        replayed = [*ASK, *map(form, first.output), *ASK]
        responses.respond(tiny_server, input=replayed, max_output_tokens=1)
        seen.append(prompts())
    assert seen == [seen[0]] * 3
    tiny_server.client.responses.delete(first.id)
    assert refusal(tiny_server, RESPONSES, 404, input=replayed)["code"] == "item_not_found"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 32000}),
        (RESPONSES, lambda text: {"input": text, "max_output_tokens": 32000}),
    ],
)
def test_a_limit_past_the_context_is_lowered(tiny_server, path, body):
    reply = tiny_server.http.post(path, json=body("a" * 2020) | {"ignore_eos": True})
    assert reply.json()["usage"]["total_tokens"] == 2048
    assert refusal(tiny_server, path, **body("a" * 2040))["code"] == "context_length_exceeded"


def test_the_billing_line_does_not_spoil_the_cache(tiny_server, prompts):
    for nonce in ("a1", "b2"):
        texts = [f"x-anthropic-billing-header: cc_version=2; cch={nonce};", "Be brief. " * 80]
        system = [{"type": "text", "text": text, "cache_control": {"type": "a"}} for text in texts]
        reply = tiny_server.http.post(
            MESSAGES, json={"system": system, "messages": ASK, "max_tokens": 1}
        )
    assert reply.headers["x-prompt-omitted"] == "x-anthropic-billing-header"
    assert prompts().startswith("<|im_start|>system\nBe brief.")
    assert reply.json()["usage"]["cache_read_input_tokens"] > 780


@pytest.mark.parametrize(("length", "most"), [(2029, 2047), (100_000, 2048)])
def test_a_long_conversation_is_refused_in_the_words_that_agents_know(tiny_server, length, most):
    body = {"messages": [{"role": "user", "content": "a" * length}], "max_tokens": 5}
    expected = f"prompt is too long: {length + 19} tokens > {most} maximum"
    assert refusal(tiny_server, MESSAGES, **body)["message"] == expected


def test_what_a_text_model_cannot_read_in_a_result_becomes_a_note(tiny_server, prompts):
    content = [
        IMAGE,
        {"type": "tool_reference", "tool_name": "read_file"},
        {"type": "document", "source": {"type": "base64", "data": "AAAA"}},
        {"type": "document", "title": "Tides", "source": {"type": "text", "data": "High at six."}},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": content}
    body = {"messages": [{"role": "user", "content": [result]}], "max_tokens": 0}
    reply = tiny_server.http.post(MESSAGES, json=body).json()
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", 0)
    for said in ("Left out: an image", "read_file", "Left out: a PDF", "Tides\nHigh at six."):
        assert said in prompts()
    body["messages"] = [{"role": "user", "content": [IMAGE]}]
    assert "takes no images" in refusal(tiny_server, MESSAGES, **body)["message"]

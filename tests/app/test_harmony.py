"""gpt-oss's channels, through a real server."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from headrace.app.chat.conversation import Tool
from headrace.app.chat.events import Reply
from headrace.app.chat.known_formats import HARMONY
from headrace.app.chat.parser import ReplyParser
from tests.app.chatting import (
    ASK,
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
from tests.tiny import VOCAB, save_llama

SPECIAL = [f"<|{name}|>" for name in ("start", "end", "channel", "message", "constrain", "call")]
TEMPLATE = """\
{% set last = namespace(name=none) %}
{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{% for tool in tools or () %}{% for p in tool.function.parameters.properties.values() %}
{% if p.enum and p.default is defined %}{{ '// default: ' + p.default }}{% endif %}
{% endfor %}{% endfor %}
{% for m in messages %}
{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}
{% if m.content and m.thinking %}{{ raise_exception('content or thinking') }}{% endif %}
{% if m.content or m.thinking %}
<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
{{- f.arguments | tojson }}<|call|>
{%- elif m.role == 'tool' %}<|start|>functions.{{ last.name }}<|message|>{{ m.content }}<|end|>
{%- elif m.role == 'assistant' %}
{% if m.thinking %}
<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
<|start|>assistant<|channel|>final<|message|>{{ m.content }}
{{- '<|im_end|>' if loop.last else '<|end|>' }}
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% endif %}"""

THINK = "<|channel|>analysis<|message|>Hm. STOP<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{PARIS}"
ROLE_CALL = f" to=functions.weather<|channel|>commentary json<|message|>{PARIS}"
PREAMBLE = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
BOTH = tools(WEATHER, CLOCK)
ANSWER = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    save_llama(folder, vocab_size=VOCAB + len(SPECIAL))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    with LiveServer(str(folder)) as live:
        yield live


def heard(server, said, **body):
    with saying(server, said):
        (choice,) = both_ways(server, **body)
    return choice["reasoning"], choice["content"], choice["calls"], choice["finish"]


@pytest.mark.parametrize(
    ("said", "body", "content"),
    [
        (f"{FINAL}Sunny.", {}, "Sunny."),
        (f"{FINAL}Sunny. STOP More.", {"stop": [" STOP", "final"]}, "Sunny."),
        (FINAL + PARIS, {"response_format": ANSWER}, PARIS),
        (f"{FINAL}Sunny.", {"tools": tools(WEATHER, strict=True)}, "Sunny."),
        (f"{FINAL}Sunny.", {"tools": BOTH, "tool_choice": "none"}, "Sunny."),
    ],
)
def test_an_answer_with_and_without_a_thought(server, said, body, content):
    assert heard(server, THINK + said, **body) == ("Hm. STOP", content, [], "stop")
    assert heard(server, said, **body) == ("", content, [], "stop")


@pytest.mark.parametrize(
    ("said", "body", "content"),
    [
        (f"{CALL}<|call|>never said", {}, ""),
        (ROLE_CALL, {}, ""),
        (PREAMBLE + CALL, {}, "Looking."),
        (CALL, {"tool_choice": "required"}, ""),
        (CALL, {"response_format": ANSWER}, ""),
    ],
)
def test_a_call(server, said, body, content):
    expected = ("Hm. STOP", content, [["weather", PARIS]], "tool_calls")
    assert heard(server, THINK + said, tools=BOTH, **body) == expected


def test_a_random_model_is_held_to_a_forced_call(server):
    first_letter = server.engine.tokenizer.encode("a")[0]  # of "analysis"
    body = {"tool_choice": "required", "logit_bias": {first_letter: -100}, "max_tokens": 300}
    (choice,) = both_ways(server, tools=tools(CLOCK), **body)
    ((name, arguments),) = choice["calls"]
    assert (name, json.loads(arguments), choice["content"]) == ("clock", {}, "")


def test_the_thought_is_counted(server):
    with saying(server, f"{THINK}{FINAL}Sunny."):
        details = complete(server).usage.completion_tokens_details
    assert details.reasoning_tokens == len(server.engine.tokenizer.encode(THINK))


def test_a_prefilled_answer_goes_on(server):
    messages = [*ASK, {"role": "assistant", "content": "Sun"}]
    body = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    assert heard(server, "ny.", **body) == ("", "ny.", [], "stop")


def test_each_result_follows_its_call_and_the_thought_comes_back(server):
    def call(name):
        return {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}

    calls = [call("weather"), call("clock")]
    messages = [
        *ASK,
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "clock", "content": "Noon"},
        {"role": "tool", "tool_call_id": "weather", "content": "Rain"},
    ]
    text = prompt_text(server, messages=messages, tools=BOTH)
    assert "analysis<|message|>Hm.<|end|>" in text
    assert "{}<|call|><|start|>functions.weather<|message|>Rain" in text
    assert "{}<|call|><|start|>functions.clock<|message|>Noon" in text


def test_a_step_with_text_and_a_call_keeps_its_thought(server):
    call = {"id": "a", "function": {"name": "clock", "arguments": "{}"}}
    step = {"role": "assistant", "reasoning": "Hm.", "content": "Looking.", "tool_calls": [call]}
    messages = [*ASK, step, {"role": "tool", "tool_call_id": "a", "content": "Noon"}]
    text = prompt_text(server, messages=messages, tools=BOTH)
    assert "analysis<|message|>Hm.\n\nLooking.<|end|><|start|>assistant to=functions.clock" in text


def test_a_listed_number_may_have_a_default(server):
    parameters = {"type": "object", "properties": {"n": {"enum": [1, 2], "default": 2}}}
    text = prompt_text(server, tools=tools({"name": "f", "parameters": parameters}))
    assert "// default: 2" in text
    assert "<tools>" not in text


def test_thinking_is_turned_off_by_an_empty_thought(server):
    empty = "<|channel|>analysis<|message|><|end|><|start|>assistant"
    assert prompt_text(server, reasoning_effort="none") == prompt_text(server) + empty
    assert heard(server, f"{FINAL}Sunny.", reasoning_effort="none") == ("", "Sunny.", [], "stop")


PIECES = [THINK, FINAL, CALL, ROLE_CALL, PREAMBLE, "<|end|>", "<|", "to", " ", "text"]


@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), st.integers(1, 9))
def test_the_cuts_of_a_stream_do_not_matter(text, size):
    def parse(parts):
        parser, reply = ReplyParser(HARMONY, HARMONY.thought, {"weather": Tool("weather")}), Reply()
        for part in parts:
            reply.add(parser.push(part, None))
        reply.add(parser.push("", "stop"))
        return reply.reasoning, reply.text, [(c.name, c.arguments) for c in reply.calls]

    assert parse(text[at : at + size] for at in range(0, len(text), size)) == parse([text])

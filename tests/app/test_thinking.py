"""Thinking is turned on and off, graded and limited, in every API's spelling."""

import json

import pytest

from headrace.app.chat.conversation import Conversation, Message, Thinking
from headrace.app.chat.templates import ChatTemplate
from headrace.app.process.announce import ready_message
from tests.app import habits
from tests.app.chatting import (
    ASK,
    CITY,
    HERMES_TEMPLATE,
    both_ways,
    complete,
    prompt_text,
    refusal,
    save_template,
    saying,
)
from tests.app.live import LiveServer
from tests.tiny import CHAT_TEMPLATE

OPEN, CLOSED = "<think>", "<think></think>"
EAGER = HERMES_TEMPLATE.replace("elif eager", "else")
# Qwen3.8's: it refuses any other effort.
THREE_EFFORTS = (
    "{% set e = reasoning_effort | default('xhigh') %}"
    "{{ raise_exception('no') if e not in ('low', 'medium', 'xhigh') }}[{{ e }}]"
)
ANY_EFFORT = "[{{ reasoning_effort | default('medium') }}]"  # gpt-oss's
ONE_EFFORT = "[{{ 'max' if reasoning_effort == 'max' else 'usual' }}]"  # DeepSeek V4's


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its model thinks unless told not to, and by the server's default for six tokens."""
    folder = save_template(tmp_path_factory.mktemp("thinker"), EAGER, [OPEN, "</think>"], [])
    with LiveServer(folder, reasoning_budget=6) as server:
        yield server


@pytest.fixture
def render(tiny_server):
    tokenizer = tiny_server.engine.tokenizer

    def render(source, thinking=None, kwargs=None, **flags):
        asked = Conversation(
            messages=[Message("user", ["a"])],
            thinking=thinking or Thinking(),
            template_kwargs=kwargs or {},
        )
        rendered = ChatTemplate(tokenizer, source, **flags).render(asked)
        return tokenizer.decode(rendered.token_ids), rendered

    return render


@pytest.mark.parametrize(
    "off",
    [
        {"enable_thinking": False},
        {"think": False},
        {"thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "none"},
        {"reasoning_budget": 0},
        {"chat_template_kwargs": {"thinking": False}},
        {"chat_template_kwargs": {"enable_thinking": False}, "think": True},
    ],
    ids=str,
)
def test_each_spelling_turns_thinking_off(server, off):
    assert prompt_text(server).endswith(OPEN)
    assert prompt_text(server, **off).endswith(CLOSED)


def test_messages_thinks_only_when_asked(server):
    def kinds(**body):
        body = {"messages": ASK, "max_tokens": 20, "temperature": 0} | body
        return [
            block["type"] for block in server.http.post("/v1/messages", json=body).json()["content"]
        ]

    assert kinds() == kinds(output_config={"effort": "high"}) == ["text"]
    assert kinds(thinking={"type": "enabled", "budget_tokens": 4}) == ["thinking", "text"]


@pytest.mark.parametrize(
    ("body", "budget"),
    [
        ({}, 6),
        ({"thinking_token_budget": 3}, 3),
        ({"reasoning_budget": 9}, 9),
        ({"thinking_budget": 2}, 2),
        ({"thinking": {"type": "enabled", "budget_tokens": 4}}, 4),
        ({"reasoning": {"max_tokens": 5}}, 5),
        ({"reasoning_budget": -1}, None),
    ],
)
def test_the_thought_is_closed_at_its_budget_and_an_answer_follows(server, body, budget):
    (end,) = server.engine.tokenizer.encode("</think>")
    unwilling = {"logit_bias": {end: -100}, "ignore_eos": True, "max_tokens": 14, "n": 2}
    for choice in complete(server, return_token_ids=True, seed=0, **unwilling, **body).choices:
        closes = [at for at, token in enumerate(choice.token_ids) if token == end]
        assert closes == ([budget] if budget else [])
        assert bool(choice.message.content) == bool(budget)


def test_a_budget_holds_in_responses_and_before_a_schema(server):
    (end,) = server.engine.tokenizer.encode("</think>")
    body = {"logit_bias": {end: -100}, "thinking_token_budget": 3, "seed": 0}
    asked = {"input": "a", "store": False, "max_output_tokens": 9, "ignore_eos": True}
    usage = server.http.post("/v1/responses", json=body | asked).json()["usage"]
    assert usage["output_tokens_details"]["reasoning_tokens"] == 4
    answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
    (choice,) = both_ways(server, response_format=answer, **body)
    assert json.loads(choice["content"]).keys() == {"city", "days"}


def test_a_thought_can_be_left_out_and_other_shapes_of_it_are_refused(server):
    with saying(server, "Hm.</think>Wet."):
        for hidden in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
            (choice,) = both_ways(server, **hidden)
            assert (choice["reasoning"], choice["content"]) == ("", "Wet.")
    assert refusal(server, reasoning_format="none")["param"] == "reasoning_format"


def test_the_ready_message_names_the_format(server):
    assert "thoughts as <think>...</think>, calls as hermes" in ready_message(server.service)


@pytest.mark.parametrize(
    "flags", [{"default_kwargs": {"enable_thinking": False}}, {"reasoning_budget": 0}]
)
def test_a_request_overrides_the_servers_default(render, flags):
    assert render(EAGER, **flags)[0].endswith(CLOSED)
    for asked in ({"thinking": Thinking(True)}, {"kwargs": {"enable_thinking": True}}):
        text, rendered = render(EAGER, **asked, **flags)
        assert text.endswith(OPEN)
        assert rendered.reasoning.budget is None


def test_a_switch_of_another_name_is_found(render):
    source = EAGER.replace("enable_thinking", "thinking")  # as Kimi's
    assert render(source, Thinking(False, "none"))[0].endswith(CLOSED)
    assert render(source, kwargs={"enable_thinking": False})[0].endswith(CLOSED)


def test_a_template_with_no_switch_is_still_kept_from_thinking(render):
    text, rendered = render(CHAT_TEMPLATE + OPEN, Thinking(False))
    assert (text.endswith(CLOSED), rendered.reasoning) == (True, None)
    assert render(habits.THOUGHT_PARTS, Thinking(False))[1].reasoning.budget == 0


@pytest.mark.parametrize(
    ("source", "levels"),
    [
        (THREE_EFFORTS, "low low medium xhigh xhigh xhigh"),
        (ANY_EFFORT, "low low medium high high high"),
        (ONE_EFFORT, "usual usual usual usual max max"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(render, source, levels):
    efforts = ("minimal", "low", "medium", "high", "xhigh", "max")
    for effort, level in zip(efforts, levels.split(), strict=True):
        assert render(source + EAGER, Thinking(True, effort))[0].startswith(f"[{level}]")
    given = render(source + EAGER, kwargs={"reasoning_effort": "max"})[0]
    assert given.startswith(f"[{levels.split()[-1]}]")

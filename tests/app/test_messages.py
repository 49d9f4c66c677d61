import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from headrace.app.anthropic.request import CountRequest
from headrace.app.chat.known_formats import HERMES
from tests.app.chatting import ASK, CITY, PARIS, WEATHER, prompt_ids, refusal, saying, tools

PATH = "/v1/messages"
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
TOOLS = [{"name": "weather", "description": WEATHER["description"], "input_schema": CITY}]
CALL = HERMES.write([("weather", PARIS)])


@pytest.fixture
def client(tiny_server):
    with anthropic.Anthropic(base_url=tiny_server.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def say(tiny_server, client):
    """The message in which the model says a text, after checking that the stream adds up to it."""

    def say(text, **body):
        body = {"model": "tiny", "messages": ASK, "max_tokens": 200} | body
        with saying(tiny_server, text):
            reply = tiny_server.http.post(PATH, json=body)
            for event in tiny_server.events(PATH, body):
                EVENT.validate_json(json.dumps(event), strict=True)
            with client.messages.stream(**body) as stream:
                streamed = stream.get_final_message()
        whole = Message.model_validate_json(reply.text, strict=True)
        assert summary(streamed) == summary(whole)
        return whole

    return say


def summary(message):
    kept = {"type", "text", "thinking", "name", "input"}
    blocks = [block.model_dump(include=kept) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def test_each_way_of_stopping_has_its_reason(say):
    def text(said):
        return [{"type": "text", "text": said}]

    assert summary(say("Wet. Very")) == (text("Wet. Very"), "end_turn", None, 10)
    assert summary(say("Wet. Very", max_tokens=2)) == (text("We"), "max_tokens", None, 2)
    assert summary(say("Wet. Very", stop_sequences=["."])) == (text("Wet"), "stop_sequence", ".", 4)
    assert summary(say("")) == (text(""), "end_turn", None, 1)


def test_thinking_text_and_calls_are_blocks(say):
    message = say(f"Looking.\n{CALL}\n{CALL}", tools=TOOLS)
    assert [block.type for block in message.content] == ["text", "tool_use", "tool_use"]
    assert (message.content[1].input, message.stop_reason) == (json.loads(PARIS), "tool_use")
    thought, answer = say("<think>Hm.</think>Wet.", thinking={"type": "adaptive"}).content
    assert (thought.thinking, answer.text) == ("Hm.", "Wet.")


def test_a_call_cut_short_keeps_its_whole_arguments(say):
    message = say(CALL, tools=TOOLS, max_tokens=CALL.index("days"))
    assert (message.content[0].input, message.stop_reason) == ({"city": "Paris"}, "max_tokens")


def test_a_random_model_obeys_a_forced_tool_and_a_format(client):
    asked = {"model": "tiny", "messages": ASK, "max_tokens": 300}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    (call,) = client.messages.create(**asked, tools=TOOLS, tool_choice=choice).content
    wanted = {"format": {"type": "json_schema", "schema": CITY}}
    (answer,) = client.messages.create(**asked, output_config=wanted).content
    assert call.input.keys() == json.loads(answer.text).keys() == {"city", "days"}


def test_the_count_is_that_of_the_same_chat(tiny_server, client):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": json.loads(PARIS)}
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "text", "text": "ok"}],
    }
    turns = [
        *ASK,
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
    ]
    system = [{"type": "text", "text": "Hush."}, {"type": "text", "text": "Now."}]
    asked = {"model": "tiny", "system": system, "messages": turns, "tools": TOOLS}
    call = {"id": "a", "function": {"name": "weather", "arguments": PARIS}}
    chat = [
        {"role": "system", "content": "Hush.\nNow."},
        *ASK,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "ok"},
        {"role": "user", "content": "And?"},
    ]
    count = len(prompt_ids(tiny_server, messages=chat, tools=tools(WEATHER)))
    assert client.messages.count_tokens(**asked).input_tokens == count
    assert client.messages.create(**asked, max_tokens=1).usage.input_tokens == count
    usage = client.messages.create(**asked, max_tokens=1, cache_control={"type": "ephemeral"}).usage
    assert usage.input_tokens == count - usage.cache_read_input_tokens < count


def test_a_final_assistant_message_is_continued(client):
    def count(*more):
        return client.messages.count_tokens(model="tiny", messages=[*ASK, *more]).input_tokens

    assert count({"role": "assistant", "content": "It is"}) == count() + len("It is")
    assert count({"role": "assistant", "content": ""}) == count()


def test_max_tokens_past_the_context_means_the_rest_of_it(tiny_server):
    body = {"messages": [{"role": "user", "content": "a" * 2020}], "max_tokens": 32_000}
    with saying(tiny_server, "a" * 50):
        usage = tiny_server.http.post(PATH, json=body).json()["usage"]
    assert usage["input_tokens"] + usage["output_tokens"] == 2048


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        (
            {"messages": [{"role": "user", "content": "a" * 3000}]},
            "prompt is too long: 3019 tokens > 2048 maximum",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "hologram"}]}]}, "content[0].type"),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_use", "name": "a"}]}]},
            "belongs",
        ),
        ({"tools": [{"type": "function", "name": "a"}]}, "tools[0].type"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "other"),
    ],
)
def test_a_bad_request_is_a_400_in_anthropics_shape(tiny_server, body, cause):
    error = refusal(tiny_server, PATH, **{"messages": ASK, "max_tokens": 5} | body)
    assert error["type"] == "invalid_request_error"
    assert cause in error["message"]


def test_beta_blocks_change_what_the_model_is_shown():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    clock = {"name": "clock", "input_schema": {}}
    summary = [{"type": "text", "text": "Old."}, {"type": "compaction", "content": "So far."}]
    use = {"type": "mcp_tool_use", "id": "a", "name": "find", "server_name": "s", "input": {}}
    messages = [
        {"role": "user", "content": "Older."},
        change("tool_addition", type="tool_definition", definition=clock),
        {"role": "assistant", "content": [*summary, use, {"type": "fallback"}]},
        {"role": "system", "content": "Cleared.", "clear_at": "next_user_message"},
        change("tool_removal", type="tool_reference", name="weather"),
        {"role": "user", "content": "Now."},
        {"role": "system", "output_config": {"effort": "low"}},
    ]
    given = CountRequest(messages=messages, tools=TOOLS).conversation()
    assert [message.text for message in given.messages] == [f"So far.\n{json.dumps(use)}", "Now."]
    assert ([tool.name for tool in given.tools], given.thinking.effort) == (["clock"], "low")

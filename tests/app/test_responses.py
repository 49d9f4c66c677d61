import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from headrace.app.chat.known_formats import HERMES
from tests.app.chatting import (
    ASK,
    CITY,
    CLOCK,
    HERMES_TEMPLATE,
    PARIS,
    WEATHER,
    complete,
    refusal,
    saying,
    tools,
)

PATH = "/v1/responses"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TOOLS = [{"type": "function", **function} for function in (WEATHER, CLOCK)]
CALLS = [("weather", PARIS), ("clock", "{}")]
FORMAT = {"format": {"type": "json_schema", "name": "a", "schema": CITY, "strict": True}}


def respond(server, **body):
    reply = server.http.post(PATH, json={"input": "Weather?", "seed": 1} | body)
    assert reply.status_code == 200, reply.text
    return Response.model_validate_json(reply.text, strict=True)


def both_ways(server, **body):
    """The response and the stream's events, after checking that they agree."""
    whole = respond(server, **body)
    raw = server.events(PATH, {"input": "Weather?", "seed": 1} | body)
    events = [EVENT.validate_json(json.dumps(event), strict=True) for event in raw]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final, ids = events[-1].response, {"id", "call_id"}
    assert [item.model_dump(exclude=ids) for item in final.output] == [
        item.model_dump(exclude=ids) for item in whole.output
    ]
    for index, item in enumerate(final.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(getattr(event, "delta", "") for event in own) == text
        assert (own[0].item.status, own[-1].item) == ("in_progress", item)
    return whole, events


def submitted(server, monkeypatch):
    """A list that gets the text of every prompt."""
    prompts, submit = [], server.engine.submit

    def spy(given, *rest):
        prompts.append(server.engine.tokenizer.decode(given[0].token_ids))
        return submit(given, *rest)

    monkeypatch.setattr(server.engine, "submit", spy)
    return prompts


def test_text_streams_in_the_order_that_clients_rely_on(tiny_server):
    with saying(tiny_server, "Wet."):
        response, events = both_ways(tiny_server, instructions="Hush.", metadata={"a": "b"})
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done"),
        *("output_item.done", "completed"),
    ]
    assert (response.output_text, response.usage.output_tokens) == ("Wet.", 5)
    assert (response.instructions, response.metadata) == ("Hush.", {"a": "b"})


def test_the_limit_makes_a_response_incomplete(tiny_server):
    with saying(tiny_server, "Wet."):
        response, events = both_ways(tiny_server, max_output_tokens=2)
    assert (response.output_text, events[-1].type) == ("We", "response.incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_reasoning_text_and_calls_are_items(tiny_server):
    with saying(tiny_server, f"<think>Hm.</think>Looking.\n{HERMES.write(CALLS)}"):
        response, _ = both_ways(tiny_server, tools=TOOLS, reasoning={"effort": "low"})
    thought, message, *calls = response.output
    assert (thought.content[0].text, message.content[0].text) == ("Hm.", "Looking.")
    assert [(call.name, call.arguments) for call in calls] == CALLS
    assert response.usage.output_tokens_details.reasoning_tokens == len("<think>Hm.</think>")


def test_logprobs_are_those_of_the_answer(tiny_server):
    with saying(tiny_server, "<think>Hm.</think> é!"):
        response, events = both_ways(tiny_server, top_logprobs=2)
    scores = response.output[1].content[0].logprobs
    assert bytes(byte for score in scores for byte in score.bytes) == "é!".encode()
    assert {len(score.top_logprobs) for score in scores} == {2}
    assert sum(len(e.logprobs) for e in events if e.type == "response.output_text.delta") == 3


def test_a_format_beside_tools_allows_either(tiny_server):
    with saying(tiny_server, PARIS):
        assert both_ways(tiny_server, tools=TOOLS, text=FORMAT)[0].output_text == PARIS
    with saying(tiny_server, HERMES.write(CALLS[:1])):
        assert respond(tiny_server, tools=TOOLS, text=FORMAT).output[0].arguments == PARIS


def test_the_sdk_streams_a_forced_call(tiny_server):
    choice = {"type": "function", "name": "weather"}
    asked = {"model": "tiny", "input": "a", "tools": TOOLS, "tool_choice": choice}
    with tiny_server.client.responses.stream(**asked) as stream:
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments)["city"] in ("Paris", "Rome")


def test_stored_replayed_and_chat_histories_are_one_prompt(serve, monkeypatch):
    server = serve(chat_template=HERMES_TEMPLATE)
    with saying(server, f"<think>Hm.</think>Looking.{HERMES.write(CALLS)}"):
        first = respond(server, tools=TOOLS, instructions="Not inherited.")
    ids = [item.call_id for item in first.output[2:]]
    results = [{"type": "function_call_output", "call_id": id_, "output": "ok"} for id_ in ids]
    prompts, body = submitted(server, monkeypatch), {"tools": TOOLS, "max_output_tokens": 1}

    respond(server, previous_response_id=first.id, input=results, **body)
    respond(server, input=[*ASK, *(item.model_dump() for item in first.output), *results], **body)
    calls = [{"function": {"name": name, "arguments": text}} for name, text in CALLS]
    said = {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": calls}
    answered = [{"role": "tool", "content": "ok"}] * 2
    complete(server, messages=[*ASK, said, *answered], tools=tools(WEATHER, CLOCK), max_tokens=1)
    assert prompts == [prompts[2]] * 3


def test_a_response_is_private_to_its_key(serve, tmp_path):
    keys = {name: f"{name}-0123456789abcdef" for name in ("ada", "bob")}
    tables = [f'[[key]]\nname = "{name}"\nkey = "{key}"\n' for name, key in keys.items()]
    (file := tmp_path / "keys.toml").write_text("".join(tables))
    server = serve(keys=file, served_model_name="tiny")
    ada, bob = (server.openai(key).responses for key in keys.values())
    asked = {"model": "tiny", "input": "a", "max_output_tokens": 2}
    made = ada.create(**asked)
    for attempt in (
        bob.retrieve,
        bob.delete,
        lambda i: bob.create(**asked, previous_response_id=i),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt(made.id)
    assert ada.retrieve(made.id) == made
    ada.delete(made.id)
    for gone in (made, ada.create(**asked, store=False)):
        with pytest.raises(openai.NotFoundError):
            ada.create(**asked, previous_response_id=gone.id)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": []}, "input"),
        ({"input": "a" * 3000}, "input"),
        ({"input": [{"role": "user"}]}, "input"),
        ({"input": [{"type": "hologram", "id": "a"}]}, "input[0].type"),
        ({"input": [{"type": "function_call_output", "call_id": "a"}]}, "input"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"tools": [{"type": "fnuction"}]}, "tools[0].type"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "a"}}}}, "text.format"),
        ({"background": True, "store": False}, "store"),
        ({"background": True, "input": "a" * 3000}, "input"),
        ({"conversation": "a", "previous_response_id": "b"}, "conversation"),
        ({"input": [{"type": "compaction", "encrypted_content": "gAAA"}]}, "input"),
        ({"n": 2}, "n"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(tiny_server, body, param):
    assert refusal(tiny_server, PATH, **{"input": "a", "stream": True} | body)["param"] == param

"""Background responses through the OpenAI SDK: polled, cancelled, streamed and resumed."""

import json
import random
from functools import partial

import openai
import pytest
from openai.types.responses import Response

from headrace.app.errors import ApiError
from headrace.app.openai.responses.replay import Replay
from tests.app.completing import held
from tests.app.live import wait_until
from tests.app.test_responses import EVENT
from tests.batches.test_batches import keys_file

ASKED = {"model": "tiny", "input": "Weather?", "max_output_tokens": 8, "extra_body": {"seed": 1}}


@pytest.fixture
def start(serve):
    return partial(serve, served_model_name="tiny")


def ended(client, response):
    wait_until(
        lambda: client.responses.retrieve(response.id).status not in ("queued", "in_progress")
    )
    raw = client.responses.with_raw_response.retrieve(response.id)
    return Response.model_validate_json(raw.text, strict=True)


def checked(events):
    """Returns the last event's response, once it is clear that the stream tells it whole."""
    for event in events:
        EVENT.validate_json(event.to_json(), strict=True)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    assert "".join(getattr(event, "delta", "") for event in events) == final.output_text
    assert {event.item_id for event in events if hasattr(event, "item_id")} == {final.output[0].id}
    return final


def test_it_is_queued_and_then_answered_as_in_the_foreground(tiny_server):
    client = tiny_server.client
    name = client.conversations.create().id
    queued = client.responses.create(background=True, conversation=name, **ASKED)
    assert (queued.status, queued.background, queued.output) == ("queued", True, [])
    done, live = ended(client, queued), client.responses.create(**ASKED)
    assert (done.status, done.output_text) == (live.status, live.output_text)
    assert [item.role for item in client.conversations.items.list(name)] == ["assistant", "user"]
    counts = [
        client.responses.input_tokens.count(previous_response_id=each.id, input="a")
        for each in (done, live)
    ]
    assert counts[0] == counts[1]
    assert client.responses.cancel(done.id).status == done.status
    for attempt in (client.responses.cancel, partial(client.responses.retrieve, stream=True)):
        with pytest.raises(openai.BadRequestError, match="background"):
            attempt(live.id)


def test_a_stream_can_be_left_and_resumed_by_a_key_with_one_place(start, tmp_path):
    client = start(keys=keys_file(tmp_path, max_concurrent=1)).openai("a")
    whole = list(client.responses.create(background=True, stream=True, **ASKED))
    assert [event.type.removeprefix("response.") for event in whole[:3]] == [
        "created",
        "queued",
        "in_progress",
    ]
    with client.responses.create(background=True, stream=True, **ASKED) as stream:
        head = [next(stream), next(stream)]
    name = head[0].response.id
    rest = list(client.responses.retrieve(name, stream=True, starting_after=1))
    assert checked(head + rest).output_text == checked(whole).output_text
    with client.responses.stream(response_id=name, starting_after=3) as helper:
        assert [event.type for event in helper] == [event.type for event in rest[2:]]


def test_one_that_the_engine_rejects_fails_with_the_cause(tiny_server):
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"type": "a"}}}
    queued = tiny_server.client.responses.create(background=True, text=text, **ASKED)
    failed = ended(tiny_server.client, queued)
    assert (failed.status, failed.error.code) == ("failed", "invalid_prompt")


def test_cancelling_stops_the_work_and_ends_the_stream(start, ledger):
    server = start(ledger)
    responses = server.client.responses
    with held(ledger):
        stream = responses.create(background=True, stream=True, **ASKED)
        name = next(stream).response.id
        wait_until(lambda: server.gateway.requests)
        with pytest.raises(openai.BadRequestError, match="cannot be continued yet"):
            responses.create(previous_response_id=name, **ASKED)
        assert responses.cancel(name).status == responses.cancel(name).status == "cancelled"
        assert list(stream)[-1].response.status == "cancelled"
        wait_until(lambda: not server.gateway.requests)
    server.wait_idle()
    assert responses.retrieve(name).status == "cancelled"


def test_a_stream_goes_on_where_it_was_after_a_restart(start, ledger, monkeypatch):
    old, permits = start(ledger), iter(range(6))
    forward = ledger.forward

    def stall_after_some_steps(*arguments):
        if next(permits, None) is None:
            ledger.gate.clear()
        return forward(*arguments)

    monkeypatch.setattr(ledger, "forward", stall_after_some_steps)
    letters = {"ignore_eos": True, "allowed_token_ids": old.engine.tokenizer.encode("abcdef")[-6:]}
    asked = ASKED | {"max_output_tokens": 40, "extra_body": letters}  # sampled, with no seed
    stream, head = old.client.responses.create(background=True, stream=True, **asked), []
    while not (head and hasattr(head[-1], "delta")):
        head.append(next(stream))
    old.on_loop(old.service.stop)
    monkeypatch.undo()
    with pytest.raises(openai.APIError, match="starting_after"):
        head.extend(stream)
    ledger.gate.set()
    old.close()

    responses = start(ledger).client.responses
    rest = responses.retrieve(head[0].response.id, stream=True, starting_after=len(head) - 1)
    assert len(checked([*head, *rest]).output_text) == 40


def stream_of(texts, rng):
    """Yields the events of calls with these arguments, in random pieces and with random ids."""
    for text in texts:
        item = {"type": "function_call", "name": "f", "id": rng.random(), "call_id": rng.random()}
        yield {"type": "added", "item": item}
        cuts = sorted(rng.sample(range(1, len(text)), rng.randrange(len(text))))
        for begin, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            yield {"type": "delta", "item_id": item["id"], "delta": text[begin:end]}
        yield {"type": "done", "item": item}


def test_a_replay_at_any_cut_adds_exactly_what_is_missing():
    rng, texts = random.Random(0), ["abcdefg", "hi", "jklmn"]
    for _ in range(200):
        first = json.loads(json.dumps(list(stream_of(texts, rng))))
        sent = first[: rng.randrange(len(first) + 1)]
        replay = Replay(sent)
        events = sent + list(filter(None, map(replay.unsent, stream_of(texts, rng))))
        replay.check_ended()
        said = {}
        for event in events:
            said[event.get("item_id")] = said.get(event.get("item_id"), "") + event.get("delta", "")
        assert list(filter(None, said.values())) == texts
        assert [event["type"] for event in events if "item" in event] == ["added", "done"] * 3


@pytest.mark.parametrize("other", ["abX", "ab", "abcd"])
def test_a_replay_that_says_something_else_fails(other):
    rng = random.Random(0)
    replay = Replay(stream_of(["abc"], rng))
    with pytest.raises(ApiError, match="no longer gives"):
        list(map(replay.unsent, stream_of([other], rng)))

"""Conversations, input items, token counts and compaction, through the OpenAI SDK."""

import openai
import pytest
from openai.types.conversations import Conversation, ConversationItemList
from openai.types.responses import ResponseItemList, ResponseUsage

from tests.app.chatting import saying
from tests.app.completing import held
from tests.app.test_responses import submitted
from tests.batches.batching import upload
from tests.batches.test_batches import keys_file

SHORT = {"model": "tiny", "max_output_tokens": 3, "temperature": 0}
ITEMS = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
    {"type": "reasoning", "id": "rs_1", "summary": []},
    {"role": "assistant", "content": "Looking."},
    {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "wet"},
]


def strictly(kind, raw):
    return kind.model_validate_json(raw.text, strict=True)


def test_a_conversation_is_the_prompt_that_its_items_would_be(tiny_server, monkeypatch):
    client = tiny_server.client
    raw = client.conversations.with_raw_response.create(items=ITEMS[:2], metadata={"a": "b"})
    name = strictly(Conversation, raw).id
    client.conversations.items.create(name, items=ITEMS[2:])
    with saying(tiny_server, "Wet."):
        first = client.responses.create(model="tiny", conversation=name, input="So?")
    assert first.conversation.id == name
    raw = client.conversations.items.with_raw_response.list(name, order="asc")
    items = strictly(ConversationItemList, raw).data
    assert (len(items), items[2].id, items[-1].id) == (8, "rs_1", first.output[0].id)
    assert [i.id for i in client.conversations.items.list(name, limit=3)] == [
        i.id for i in items[::-1]
    ]

    prompts, turn = submitted(tiny_server, monkeypatch), {"role": "user", "content": "And?"}
    said = [{"role": "user", "content": "So?"}, {"role": "assistant", "content": "Wet."}]
    whole = client.responses.create(input=[*ITEMS, *said, turn], **SHORT)
    count = client.responses.input_tokens.count(conversation={"id": name}, input=[turn])
    client.responses.create(previous_response_id=first.id, input=[turn], **SHORT)
    list(client.responses.create(conversation=name, input=[turn], stream=True, **SHORT))
    assert prompts == [prompts[0]] * 3
    assert count.input_tokens == whole.usage.input_tokens
    assert len(client.conversations.items.list(name).data) == 10


def test_a_conversation_can_be_changed_and_deleted(tiny_server):
    conversations = tiny_server.client.conversations
    name = conversations.create().id
    assert conversations.update(name, metadata={"a": "b"}) == conversations.retrieve(name)
    twice = [ITEMS[0] | {"id": "msg_1"}]
    one, two = (conversations.items.create(name, items=twice).data[0] for _ in range(2))
    assert one.id == "msg_1" != two.id
    assert conversations.items.retrieve(two.id, conversation_id=name) == two
    assert conversations.items.delete(one.id, conversation_id=name).metadata == {"a": "b"}
    unreadable = {"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}
    with pytest.raises(openai.BadRequestError, match="cannot read"):
        conversations.items.create(name, items=[ITEMS[1], unreadable])
    assert list(conversations.items.list(name)) == [two]
    assert conversations.delete(name).deleted
    with pytest.raises(openai.NotFoundError):
        tiny_server.client.responses.create(conversation=name, input="a", **SHORT)


def test_they_belong_to_their_key_count_against_its_storage_and_last(serve, tmp_path):
    flags = {"keys": keys_file(tmp_path), "max_stored_bytes": 20_000, "served_model_name": "tiny"}
    old = serve(**flags)
    large = [{"role": "user", "content": "a" * 14_000}]
    conversation = old.openai("a").conversations.create(items=large)
    background = old.openai("a").responses.create(input="a", background=True, **SHORT)
    old.close()

    new = serve(**flags)
    a, b = new.openai("a"), new.openai("b")
    (item,) = a.conversations.items.list(conversation.id)
    assert (item.content[0].text, a.responses.retrieve(background.id).background) == (
        "a" * 14_000,
        True,
    )
    for attempt in (
        b.conversations.retrieve,
        b.conversations.delete,
        b.conversations.items.list,
        lambda name: b.conversations.update(name, metadata={}),
        lambda name: b.conversations.items.create(name, items=ITEMS),
        lambda name: b.conversations.items.retrieve(item.id, conversation_id=name),
        lambda name: b.conversations.items.delete(item.id, conversation_id=name),
        lambda name: b.responses.create(conversation=name, input="a", **SHORT),
        lambda _: b.responses.cancel(background.id),
        lambda _: b.responses.retrieve(background.id, stream=True),
        lambda _: b.responses.input_items.list(background.id),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt(conversation.id)

    b.conversations.create(items=large)
    for attempt in (
        lambda: upload(a, b"x" * 5000),
        lambda: a.conversations.create(items=large),
        lambda: a.responses.create(input="a" * 900, background=True, **SHORT),
    ):
        with pytest.raises(openai.APIStatusError, match="may store 20000 bytes"):
            attempt()
    a.conversations.delete(conversation.id)
    with pytest.raises(openai.APIStatusError, match="may store 20000 bytes"):
        upload(a, b"x" * 15_500)
    a.responses.delete(background.id)
    assert upload(a, b"x" * 15_500)


def test_a_waiting_background_request_counts_against_its_key(serve, ledger):
    client = serve(ledger, max_stored_bytes=20_000, served_model_name="tiny").client
    padded = {"input": "a", "background": True, "extra_body": {"unknown": "a" * 12_000}, **SHORT}
    with held(ledger):
        client.responses.create(**padded)
        with pytest.raises(openai.APIStatusError, match="may store 20000 bytes"):
            client.responses.create(**padded)


def test_references_cannot_make_more_than_a_body_may_hold(serve):
    client = serve(max_body_bytes=20_000, served_model_name="tiny").client
    long = SHORT | {"max_output_tokens": 40, "extra_body": {"ignore_eos": True}}
    reference = {"id": client.responses.create(input="a", **long).output[0].id}
    name = client.conversations.create(items=[reference] * 2).id
    with pytest.raises(openai.BadRequestError, match="items referred to"):
        client.conversations.items.create(name, items=[reference] * 300)
    assert len(client.conversations.items.list(name).data) == 2


def test_input_items_are_listed_in_pages(tiny_server):
    responses = tiny_server.client.responses
    earlier = responses.create(input="a", **SHORT)
    reference = {"type": "item_reference", "id": earlier.output[0].id}
    made = responses.create(input=[*ITEMS, reference, {"role": "user", "content": "b"}], **SHORT)
    raw = responses.input_items.with_raw_response.list(made.id, order="asc")
    items = strictly(ResponseItemList, raw).data
    assert [item.type for item in items[:6]] == [item.get("type", "message") for item in ITEMS]
    assert (items[6].id, items[6].content[0].text) == (reference["id"], earlier.output_text)
    assert [i.id for i in responses.input_items.list(made.id, limit=3)] == [
        i.id for i in items[::-1]
    ]


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the SDK types no user message there
def test_compaction_keeps_the_users_words_and_a_summary(tiny_server, monkeypatch):
    responses, prompts = tiny_server.client.responses, submitted(tiny_server, monkeypatch)
    with saying(tiny_server, "It is wét."):
        short = responses.compact(model="tiny", input=ITEMS)
        again = responses.compact(model="tiny", input=short.output)
    ResponseUsage.model_validate(short.usage.to_dict(), strict=True)
    assert "Looking." in prompts[0]
    for compacted in (short, again):
        *kept, summary = compacted.output
        assert [item.content[0].text for item in kept] == ["Be brief.", "Weather?"]
        assert summary.encrypted_content == "headrace-1:SXQgaXMgd8OpdC4="  # clients store these
    responses.create(input=short.output, **SHORT)
    assert [text in prompts[-1] for text in ("Weather?", "It is wét.", "Looking.")] == [
        True,
        True,
        False,
    ]

"""Stored responses outlive the server, a full disk and a damaged file."""

import random
import shutil
import sqlite3
from contextlib import asynccontextmanager, closing

import openai
import pytest

from headrace.app.chat.conversation import Message
from headrace.app.errors import ApiError
from headrace.app.openai.responses.history import History
from headrace.app.openai.responses.schema import FORMAT
from headrace.app.openai.responses.store import ResponseStore, Stored
from headrace.app.storage.data_dir import DataDir
from headrace.app.storage.database import Database
from tests.app.completing import error_of
from tests.app.live import wait_until

SHORT = {"max_output_tokens": 3, "temperature": 0}


def rows(folder):
    with closing(sqlite3.connect(folder / "data/responses.sqlite3")) as db:
        count = "SELECT (SELECT count(*) FROM responses), (SELECT count(*) FROM histories)"
        return db.execute(count).fetchone()


@asynccontextmanager
async def opened(path, capacity=1 << 20):
    folder = DataDir(path)
    database = Database(folder, FORMAT)
    try:
        yield ResponseStore(database, capacity)
    finally:
        await database.close()
        folder.release()


def saying(text, before=None, body=b"{}"):
    return Stored(body, History(before, [Message("user", [text])]))


async def kept(store, tenant, names):
    found = {}
    for name in names:
        try:
            found[name] = await store.get(tenant, name)
        except ApiError:
            continue
    return found


def test_a_conversation_goes_on_after_a_restart(start, tmp_path):
    server = start()
    responses = server.client.responses
    first = responses.create(input="One 🦩", **SHORT)
    second = responses.create(input="Two", previous_response_id=first.id, **SHORT)
    question = {"input": "Three", "previous_response_id": second.id, "store": False, **SHORT}
    expected = responses.create(**question)
    responses.delete(first.id)
    assert rows(tmp_path) == (1, 2)  # already, so a crash would lose nothing
    server.close()

    responses = start().client.responses
    assert responses.retrieve(second.id) == second
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)
    again = responses.create(**question)
    assert again.output_text == expected.output_text
    assert again.usage.input_tokens == expected.usage.input_tokens
    reference = {"type": "item_reference", "id": second.output[0].id}
    responses.create(input=[reference, {"role": "user", "content": "a"}], store=False, **SHORT)
    responses.delete(second.id)
    assert rows(tmp_path) == (0, 0)


def test_they_wait_in_memory_while_the_folder_cannot_be_written(start, tmp_path):
    (tmp_path / "data").touch()
    responses = start().client.responses
    first = responses.create(input="a", **SHORT)
    second = responses.create(input="b", previous_response_id=first.id, **SHORT)
    (tmp_path / "data").unlink()
    wait_until((tmp_path / "data/responses.sqlite3").exists)
    responses.delete(first.id)
    assert (responses.retrieve(second.id), rows(tmp_path)) == (second, (1, 2))


async def test_a_full_store_drops_the_stalest_of_the_key_that_holds_most(tmp_path):
    async with opened(tmp_path, 45_000) as store:
        await store.put("modest", "m", saying("a" * 9000))
        for name in "abcdef":
            await store.put("greedy", name, saying("a" * 9000))
            await store.get("greedy", "a")
        assert not await store.put("greedy", "huge", saying("a" * 45_000))
        assert await store.get("modest", "m")
        assert list(await kept(store, "greedy", [*"abcdef", "huge"])) == ["a", "e", "f"]


async def test_an_item_is_private_to_its_key(tmp_path):
    items = {"msg": Message("assistant", ["Secret."], [])}
    async with opened(tmp_path) as store:
        await store.put("ada", "r", Stored(b"{}", History(None, []), items))
        assert [await store.items(key, ["msg"]) for key in ("ada", "bob")] == [items, {}]


async def test_a_chain_of_responses_counts_its_history_once(tmp_path):
    async with opened(tmp_path, 100_000) as store:
        await store.put("key", "other", saying("a"))
        history = None
        for turn in range(40):
            await store.put("key", str(turn), stored := saying(f"{turn:1000}", history))
            history = stored.history
        assert await store.get("key", "other")
        for turn in range(39):
            await store.delete("key", str(turn))
        messages = (await store.get("key", "39")).history.messages()
        assert [int(message.text) for message in messages] == list(range(40))
        await store.put("key", "large", saying("", body=bytes(60_000)))  # the chain still counts
        await store.put("key", "more", saying("", body=bytes(37_000)))  # and now it does not
        assert list(await kept(store, "key", ["39", "large", "more"])) == ["large", "more"]


def test_a_server_starts_on_a_flipped_bit_and_logs_what_it_lost(start, tmp_path, caplog):
    server = start()
    hit, spared = (server.client.responses.create(input=t, **SHORT) for t in ("Mark", "Other"))
    server.close()
    path = tmp_path / "data/responses.sqlite3"
    path.write_bytes(path.read_bytes().replace(b"Mark", b"Mask"))
    server = start()
    assert "stored rows cannot be read" in caplog.text
    assert server.client.responses.retrieve(spared.id) == spared
    reply = server.http.post("/v1/responses", json={"input": "a", "previous_response_id": hit.id})
    assert error_of(reply, 500)["code"] == "data_damaged"


@pytest.mark.parametrize("flips", [25, pytest.param(200, marks=pytest.mark.slow)])
async def test_no_flipped_bit_gives_a_wrong_answer_or_a_silent_loss(tmp_path, caplog, flips):
    said = {f"resp_{n}": f"{n:02}" * 200 for n in range(30)}
    async with opened(tmp_path / "sound") as store:
        for name, text in said.items():
            await store.put("key", name, saying(text, body=f'"{text}"'.encode()))
    sound, rng, served = (tmp_path / "sound/responses.sqlite3").read_bytes(), random.Random(0), 0
    places = [at for at, byte in enumerate(sound) if byte]  # most of a young file is unused
    for at in rng.sample(places, flips):
        shutil.rmtree(tmp_path / "hit", ignore_errors=True)
        (tmp_path / "hit").mkdir()
        damaged = sound[:at] + bytes([sound[at] ^ 1 << rng.randrange(8)]) + sound[at + 1 :]
        (tmp_path / "hit/responses.sqlite3").write_bytes(damaged)
        caplog.clear()
        async with opened(tmp_path / "hit") as store:
            found = await kept(store, "key", said)
            await store.put("key", "new", saying("a"))
        for name, stored in found.items():
            assert stored.history.messages()[0].text == said[name] == stored.body[1:-1].decode(), at
        assert len(found) == len(said) or caplog.records, at
        served += len(found)
    print(f"{served} of {flips * len(said)} responses were served")
    assert served > 0.9 * flips * len(said)

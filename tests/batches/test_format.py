"""Data folders of earlier releases open whole.

release-0.1.0 is as that release left it, run with its clock a century ahead so that nothing
expires: once without a key and once with one. release-0.1.0.json has what it replied. data-v1 is of
the same format, and has every field that a stored message or tool can have. data-v2 was
written in the same way, by a model with other weights than the tests'.
"""

import json
import shutil
from pathlib import Path

import pytest

from headrace.app.chat.conversation import ImagePart, Message, Tool, ToolCall
from headrace.app.openai.responses.schema import FORMAT
from headrace.app.openai.responses.store import ResponseStore
from headrace.app.process.announce import ready_message
from headrace.app.storage.data_dir import DataDir
from headrace.app.storage.database import Database
from headrace.app.storage.locks import FileLock
from headrace.engine.params import Grammar
from tests.app.live import wait_until
from tests.batches.batching import ended, lines, records, wait_for

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "release-0.1.0.json").read_text("utf-8"))
KEY = "sk-fixture"


def check_whole(server, owner):
    seen = RELEASED[owner]
    assert {path: server.http.get(path).text for path in seen["replies"]} == seen["replies"]
    asked = {
        "input": "Three",
        "max_output_tokens": 1,
        "previous_response_id": seen["last_response"],
    }
    assert server.client.responses.create(**asked).usage.input_tokens == seen["next_input_tokens"]
    (item,) = server.client.responses.input_items.list(seen["last_response"])
    assert (item.role, item.content[0].text) == ("user", "Two")
    if unfinished := seen.get("unfinished"):
        batch = ended(server.client, server.client.batches.retrieve(unfinished))
        assert [r["line"] for r in records(server.client, batch.output_file_id)] == [*range(1, 7)]
        assert batch.usage.output_tokens == 6 * 150


def test_a_folder_of_release_0_1_0_opens_whole(start, ledger, tmp_path):
    folder = shutil.copytree(HERE / "release-0.1.0", tmp_path / "data")
    check_whole(start(ledger, api_key=KEY), "keyed")
    server = start(ledger)
    message = ready_message(server.service)
    assert f"data      {folder}\n" in message
    check_whole(server, "keyless")
    assert server.stats().generated_tokens == 4 * 150 + 1  # two lines had been answered


def test_every_ports_default_folder_is_found(start, ledger, data_home):
    shutil.copytree(HERE / "release-0.1.0", data_home / "port-1")
    shutil.copytree(HERE / "data-v1", data_home / "port-2")
    with FileLock(data_home / "port-2/lock") as still_running:
        assert still_running.try_acquire()
        server = start(ledger, data_dir=None)
        message = ready_message(server.service)
        assert f"resumed   {RELEASED['keyless']['unfinished']}\n" in message
        assert f"{data_home}/port-1, {data_home}/port-2" in message
        check_whole(server, "keyless")
        assert len(server.client.batches.list().data) == 2
    wait_until(lambda: len(server.client.batches.list().data) == 4)
    *_, unfinished, finished = server.client.batches.list()
    assert server.client.files.content(finished.input_file_id).content == lines(2) + b"oops\n"
    assert ended(server.client, unfinished).request_counts.completed == 6
    server.close()

    stranger = start(ledger, data_dir=None, api_key="sk-other")
    assert not stranger.client.files.list().data
    (data_home / "port-1").rename(data_home / f"port-{server.port}")
    check_whole(start(ledger, data_dir=None, api_key=KEY, port=server.port), "keyed")
    assert not (data_home / f"port-{server.port}").exists()


def test_version_2_opens_whole(start, tmp_path):
    shutil.copytree(HERE / "data-v2", tmp_path / "data")
    seen, server = json.loads((HERE / "data-v2.json").read_text("utf-8")), start()
    client = server.client
    assert {path: server.http.get(path).text for path in seen["replies"]} == seen["replies"]
    *_, last = client.responses.retrieve(seen["queued"], stream=True)
    assert last.response.usage.output_tokens == 3
    (batch,) = client.batches.list()
    batch = wait_for(client, batch, lambda now: now.errors)
    assert (batch.errors.data[0].code, batch.request_counts.completed) == ("weights_changed", 2)


@pytest.fixture
async def store(tmp_path):
    folder = DataDir(shutil.copytree(HERE / "data-v1", tmp_path / "data"))
    database = Database(folder, FORMAT)
    yield ResponseStore(database, 1 << 20)
    await database.close()
    folder.release()


async def test_every_field_of_a_stored_message_opens(store):
    call = Message("assistant", [], [ToolCall("c1", "fs.read", "{}")], "Hm")
    history = (await store.get("other", "resp_all")).history
    assert history.messages() == [
        Message("user", ["Look", ImagePart("data:,", "high")], [], name="n"),
        call,
        Message("tool", ["ok"], [], call_id="c1"),
    ]
    assert history.tools() == [
        Tool("fs.read", "Reads", {"type": "object"}, strict=True, namespace="fs"),
        Tool("say", custom=True, grammar=Grammar("regex", "a+")),
    ]
    assert await store.items("other", ["fc_1"]) == {"fc_1": call}

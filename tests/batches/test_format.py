"""data-v1 is a data folder of format version 1, with its expiry times moved far ahead."""

import shutil
from pathlib import Path

import pytest

from headrace.app.chat.conversation import ImagePart, Message, Tool, ToolCall
from headrace.app.openai.responses.archive import ArchivedResponses
from headrace.app.storage.data_dir import DataDir
from headrace.engine.params import Grammar
from tests.batches.batching import ended, lines, records


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("data-v1"), tmp_path / "data")


def test_its_batches_open_and_go_on(folder, start, ledger):
    server = start(ledger)
    client = server.client
    unfinished, finished = client.batches.list()
    assert (finished.status, finished.metadata) == ("completed", {"name": "finished"})
    assert client.files.content(finished.input_file_id).content == lines(2) + b"oops\n"
    assert [r["custom_id"] for r in records(client, finished.output_file_id)] == ["0", "1"]
    batch = ended(client, unfinished)
    assert [r["line"] for r in records(client, batch.output_file_id)] == [1, 2, 3, 4, 5, 6]
    assert batch.usage.output_tokens == 6 * 150
    assert 0 < server.stats().generated_tokens < 6 * 150


async def test_its_responses_open(folder):
    store = ArchivedResponses(1 << 20, DataDir(folder))
    await store.start()
    await store.close()
    call = Message("assistant", [], [ToolCall("c1", "fs.read", "{}")], "Hm")
    history = store.get("other", "resp_all").history
    assert history.messages() == [
        Message("user", ["Look", ImagePart("data:,", "high")], [], name="n"),
        call,
        Message("tool", ["ok"], [], call_id="c1"),
    ]
    assert history.tools() == [
        Tool("fs.read", "Reads", {"type": "object"}, strict=True, namespace="fs"),
        Tool("say", custom=True, grammar=Grammar("regex", "a+")),
    ]
    assert store.item("other", "fc_1") == call

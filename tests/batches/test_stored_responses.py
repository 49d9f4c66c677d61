"""With --data-dir, stored responses outlive the server."""

import sqlite3
from contextlib import closing

import openai
import pytest

from tests.app.live import wait_until

SHORT = {"max_output_tokens": 3, "temperature": 0}


def rows(folder):
    with closing(sqlite3.connect(folder / "data/responses.sqlite3")) as db:
        count = "SELECT (SELECT count(*) FROM responses), (SELECT count(*) FROM histories)"
        return db.execute(count).fetchone()


def test_a_conversation_goes_on_after_a_restart(start, tmp_path):
    server = start()
    responses = server.client.responses
    first = responses.create(input="One 🦩", **SHORT)
    second = responses.create(input="Two", previous_response_id=first.id, **SHORT)
    question = {"input": "Three", "previous_response_id": second.id, "store": False, **SHORT}
    expected = responses.create(**question)
    responses.delete(first.id)
    server.close()
    assert rows(tmp_path) == (1, 2)

    server = start()
    responses = server.client.responses
    assert responses.retrieve(second.id) == second
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)
    again = responses.create(**question)
    assert again.output_text == expected.output_text
    assert again.usage.input_tokens == expected.usage.input_tokens
    reference = {"type": "item_reference", "id": second.output[0].id}
    responses.create(input=[reference, {"role": "user", "content": "a"}], store=False, **SHORT)
    responses.delete(second.id)
    server.close()
    assert rows(tmp_path) == (0, 0)


def test_what_memory_evicts_leaves_the_disk_too(start, tmp_path):
    server = start(responses_store_bytes=10_000)
    ids = [server.client.responses.create(input="a", **SHORT).id for _ in range(10)]
    kept = [name for name in ids if server.http.get(f"/v1/responses/{name}").is_success]
    server.close()
    assert 0 < len(kept) < 10
    assert rows(tmp_path) == (len(kept), len(kept))


def test_a_successor_catches_up_once_the_folder_is_free(start, tmp_path):
    old = start()
    first = old.client.responses.create(input="a", **SHORT)
    wait_until((tmp_path / "data/responses.sqlite3").exists)
    new = start()
    new.client.responses.create(input="b", **SHORT)
    old.close()
    wait_until(lambda: new.http.get(f"/v1/responses/{first.id}").is_success)
    new.close()
    assert rows(tmp_path) == (2, 2)

"""/v1/files, and the folder behind it."""

import sqlite3
import tracemalloc
from contextlib import closing

import httpx
import openai
import pytest
from openai.types import FileObject

from headrace.app.storage.locks import FileLock
from tests.app.completing import complete, error_of
from tests.app.live import wait_until
from tests.batches.batching import line, submit, upload, wait_for


def test_a_file_comes_back_as_it_went_and_can_be_deleted(start, tmp_path):
    client = start(max_body_bytes=1000).client
    assert not client.files.list().data
    assert not client.batches.list().data
    assert not (tmp_path / "data").exists()

    content = bytes(range(256)) * 4000 + b"\r\n--\r\n"
    file = client.files.create(file=("../größe.jsonl", content), purpose="batch")
    FileObject.model_validate(file.to_dict(), strict=True)
    assert (file.filename, file.bytes) == ("../größe.jsonl", len(content))
    assert client.files.content(file.id).content == content
    assert client.files.retrieve(file.id) == file

    ids = [file.id, *(upload(client, b"x").id for _ in range(4))]
    assert [each.id for each in client.files.list(limit=2, order="asc")] == ids
    assert not client.files.list(purpose="batch_output").data
    assert [client.files.delete(each.id).id for each in client.files.list(limit=2)] == ids[::-1]
    assert not list((tmp_path / "data/files").iterdir())
    with pytest.raises(openai.NotFoundError):
        client.files.content(file.id)


def test_bad_uploads_say_why_and_leave_nothing(start, tmp_path):
    server = start(max_upload_bytes=50_000, max_stored_bytes=80_000)

    def post(size=1, name="file", **data):
        return server.http.post("/v1/files", files={name: b"x" * size}, data=data)

    assert "multipart" in error_of(server.http.post("/v1/files", json={}), 400)["message"]
    assert error_of(post(purpose="fine-tune"), 400)["param"] == "purpose"
    assert error_of(post(name="other", purpose="batch"), 400)["param"] == "file"
    soon = {"purpose": "batch", "expires_after[seconds]": "5"}
    assert error_of(post(**soon), 400)["param"] == "expires_after"
    for size in (50_001, 500_000):
        assert error_of(post(size, purpose="batch"), 413)["code"] == "file_too_large"
    whole = httpx.Request("POST", server.url, files={"file": b"x" * 99}, data={"purpose": "batch"})
    for body in (whole.read()[:-60], b"no form"):
        kind = {"content-type": whole.headers["content-type"]}
        error_of(server.http.post("/v1/files", content=body, headers=kind), 400)
    assert not list((tmp_path / "data/files").iterdir())

    kept = post(50_000, purpose="batch").json()
    assert error_of(post(40_000, purpose="batch"), 413)["code"] == "storage_quota_exceeded"
    server.client.files.delete(kept["id"])
    assert post(40_000, purpose="batch").status_code == 200


def test_a_file_expires(start, tmp_path):
    server = start()
    expiry = {"anchor": "created_at", "seconds": 3600}
    brief, lasting = upload(server.client, b"x", expires_after=expiry), upload(server.client, b"y")
    assert brief.expires_at == brief.created_at + 3600
    server.close()
    with closing(sqlite3.connect(tmp_path / "data/batches.sqlite3")) as db, db:
        db.execute("UPDATE files SET expires_at = expires_at - 3601")
    for folder in ("files", "locks"):  # as a crash leaves an upload
        (tmp_path / "data" / folder / f"file-{'0' * 32}").touch()
    assert start().client.files.list().data[0].id == lasting.id
    wait_until(lambda: [p.name for p in (tmp_path / "data/files").iterdir()] == [lasting.id])


def test_an_unusable_folder_fails_these_routes_only(start, tmp_path):
    def refusal(server):
        complete(server)
        assert server.client.responses.create(input="a", max_output_tokens=2).id
        reply = server.http.post("/v1/files", files={"file": b"x"}, data={"purpose": "batch"})
        return error_of(reply, 503)["message"]

    (tmp_path / "file").touch()
    assert "Not a directory" in refusal(start(data_dir=tmp_path / "file/data"))

    (tmp_path / "data").mkdir()
    with FileLock(tmp_path / "data/lock") as earlier_release:
        assert earlier_release.try_acquire()
        server = start()
        assert "another process" in refusal(server)
    upload(server.client, b"x")
    server.close()

    with closing(sqlite3.connect(tmp_path / "data/batches.sqlite3")) as db:
        db.execute("PRAGMA user_version = 99")
    assert "format version 99" in refusal(start())


def test_an_emptied_database_deletes_no_file(start, tmp_path):
    server = start()
    file = upload(server.client, b"precious")
    server.close()
    database = tmp_path / "data/batches.sqlite3"
    backup = database.read_bytes()
    database.write_bytes(b"")
    server = start()
    assert not server.client.files.list().data
    server.close()
    database.write_bytes(backup)
    assert start().client.files.content(file.id).content == b"precious"


def test_a_deletion_is_whole_though_the_database_cannot_be_written(start, tmp_path):
    server = start()
    file = upload(server.client, b"x")
    database = server.service.stored.batches.database
    refuse = "CREATE TRIGGER full BEFORE DELETE ON files BEGIN SELECT raise(ABORT, 'full'); END"
    database.submit(lambda db: db.execute(refuse)).result()
    assert server.client.files.delete(file.id).deleted
    assert (server.client.files.list().data, list((tmp_path / "data/files").iterdir())) == ([], [])
    error_of(server.http.get(f"/v1/files/{file.id}"), 404)


@pytest.mark.slow
def test_50000_lines_are_accepted_without_being_held_in_memory(start, tmp_path):
    client, path = start(max_num_seqs=2).client, tmp_path / "in.jsonl"
    with path.open("wb") as file:
        file.writelines(line(index, prompt="ab " * 60, user="x" * 3500) for index in range(50_000))
    tracemalloc.start()
    try:
        with path.open("rb") as file:
            batch = wait_for(client, submit(client, file), lambda now: now.request_counts.completed)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    print(f"{peak} bytes at most, for a file of {path.stat().st_size}")
    assert batch.request_counts.total == 50_000
    assert peak < path.stat().st_size / 10

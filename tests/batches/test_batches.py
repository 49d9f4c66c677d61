"""/v1/batches through the OpenAI SDK."""

import codecs
import io
import sqlite3
import threading
import time
from contextlib import closing

import openai
import pytest

from headrace.app.batches.lines import scan
from headrace.app.settings import Settings
from tests.app.completing import bearer, complete, error_of, held
from tests.batches.batching import ended, line, lines, records, submit, texts, upload, wait_for

BODIES = {
    "/v1/completions": {"prompt": "Once", "max_tokens": 4, "seed": 1, "logprobs": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
    "/v1/embeddings": {"input": ["a", "b"]},
}


def keys_file(folder, **limits):
    path = folder / "keys.toml"
    extra = "".join(f"{name} = {value}\n" for name, value in limits.items())
    path.write_text("".join(f'[[key]]\nname = "{k}"\nkey = "{k}"\n{extra}' for k in "ab"))
    return path


def test_each_endpoint_answers_as_it_does_over_http(start):
    server = start()
    client = server.client
    for url, body in BODIES.items():
        body = body | {"model": "tiny", "temperature": 0, "ignore_eos": True}
        batch = ended(client, submit(client, line("x", url, **body), url, metadata={"a": "b"}))
        assert (batch.status, batch.metadata, batch.error_file_id) == (
            "completed",
            {"a": "b"},
            None,
        )
        assert batch.request_counts.to_dict() == {"total": 1, "completed": 1, "failed": 0}
        assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
        (record,) = records(client, batch.output_file_id)
        got, live = record["response"]["body"], server.http.post(url, json=body).json()
        assert batch.usage.total_tokens == live["usage"]["total_tokens"]
        if url == "/v1/responses":
            assert got["output"][0]["content"] == live["output"][0]["content"]
            assert server.http.get(f"{url}/{got['id']}").json() == got
        else:
            assert got.get("choices", got.get("data")) == live.get("choices", live.get("data"))
    assert [batch.endpoint for batch in client.batches.list(limit=3)] == list(BODIES)[::-1]


def test_a_bad_line_is_reported_with_its_number_and_harms_no_other(start):
    client = start(max_body_bytes=2000).client
    content = [
        codecs.BOM_UTF8 + line("first").replace(b"\n", b"\r\n"),
        b" \r\n",
        b'{"custom_id": "cut\n',
        line("first"),
        line("url", "/v1/embeddings", input="a"),
        line("long", prompt="a" * 5000),
        b"[]\n",
        line("stream", stream=True),
        line("value", max_tokens=-2),
        line("model", model="other"),
        b'{"custom_id": "\xe9"}\n',
        b'{"custom_id": 7}\n',
        b'{"a": ' + b"[" * 400 + b"]" * 400 + b"}\n",
        line("last\u2028").strip(),
    ]
    batch = ended(client, submit(client, b"".join(content)))
    assert batch.request_counts.to_dict() == {"total": 13, "completed": 2, "failed": 11}
    assert [r["custom_id"] for r in records(client, batch.output_file_id)] == [
        "first",
        "last\u2028",
    ]
    failures = records(client, batch.error_file_id)
    causes = {
        r["line"]: r["error"]["code"] if r["error"] else r["response"]["status_code"]
        for r in failures
    }
    assert causes == {
        3: "invalid_json_line",
        4: "duplicate_custom_id",
        5: "invalid_url",
        6: "line_too_long",
        7: "invalid_json_line",
        8: "invalid_body",
        9: 400,
        10: 404,
        11: "invalid_json_line",
        12: "invalid_custom_id",
        13: "invalid_json_line",
    }
    assert [error.line for error in batch.errors.data] == [3, 4, 5, 6, 7, 8, 11, 12, 13]


def test_blank_lines_are_passed_quickly_and_still_counted():
    class Counting(io.BufferedReader):
        reads = 0

        def readline(self, size):
            self.reads += 1
            return super().readline(size)

    blank = b"\n" * 1_000_000 + (codecs.BOM_UTF8 + b" \r\n") * 100_000
    file = Counting(io.BytesIO(blank + b"  " + line("a")))
    ((found, error),) = scan(file, ["/v1/completions"], Settings(model="any"))
    assert (found.number, found.offset, error) == (1_100_001, len(blank), None)
    assert file.reads < 1000


def test_a_file_that_is_slow_to_read_holds_up_no_other_key(start, tmp_path, monkeypatch):
    reached, go_on = threading.Event(), threading.Event()

    def slow_at_first(*arguments):
        if not reached.is_set():
            reached.set()
            go_on.wait(60)
        yield from scan(*arguments)

    monkeypatch.setattr("headrace.app.batches.job.scan", slow_at_first)
    server = start(keys=keys_file(tmp_path))
    a, b = server.openai("a"), server.openai("b")
    slow = submit(a, b"\n" * 1000)
    assert reached.wait(60)
    assert ended(b, submit(b, lines(1))).status == "completed"
    assert a.batches.retrieve(slow.id).status == "validating"
    go_on.set()


def test_a_file_with_nothing_to_run_fails(start):
    client = start(max_batch_lines=3).client
    cases = {b"\n": "empty_file", b"a,b\n": "invalid_json_line", lines(4): "too_many_requests"}
    for content, code in cases.items():
        batch = ended(client, submit(client, content))
        assert (batch.status, batch.errors.data[0].code) == ("failed", code)
    assert ended(client, submit(client, lines(3))).status == "completed"


def test_lines_are_never_refused_and_are_ordered_to_share_prefixes(start, ledger):
    flags = {"max_num_seqs": 1, "max_queued_requests": 0, "max_wait": 1e-6, "kv_cache_tokens": 512}
    server = start(ledger, **flags)
    client = server.client
    content = b"".join(line(i, prompt="abcdefgh"[i % 8] * 200 + str(i)) for i in range(40))
    batch = ended(client, submit(client, content))
    assert [r["custom_id"] for r in records(client, batch.output_file_id)] == [*map(str, range(40))]
    # The cache holds two prefixes of the eight, so in the file's order no line would hit.
    assert batch.usage.input_tokens_details.cached_tokens >= 32 * 192
    assert server.metric("headrace_requests_total", protocol="batch", status="200") == 40
    complete(server)
    assert server.metric("headrace_queue_time_seconds_count") == 1


def test_cancelling_keeps_the_answers_so_far(start, ledger):
    server = start(ledger, max_num_seqs=1)
    client = server.client
    batch = submit(client, lines(500, max_tokens=20))
    wait_for(client, batch, lambda now: now.request_counts.completed)
    with held(ledger):
        with pytest.raises(openai.ConflictError, match="still reading"):
            client.files.delete(batch.input_file_id)
        queued = submit(client, lines(2))
        client.batches.cancel(queued.id)
        assert ended(client, queued).status == "cancelled"
        client.batches.cancel(batch.id)
        batch = ended(client, batch)
    done, left = records(client, batch.output_file_id), records(client, batch.error_file_id)
    assert batch.status == "cancelled"
    assert (len(done), len(left)) == (batch.request_counts.completed, batch.request_counts.failed)
    assert sorted(r["line"] for r in done + left) == list(range(1, 501))
    assert {r["error"]["code"] for r in left} == {"batch_cancelled"}
    server.wait_idle()
    with pytest.raises(openai.ConflictError, match="completed"):
        client.batches.cancel(ended(client, submit(client, lines(1))).id)


def test_a_restart_goes_on_but_not_with_another_model_nor_past_the_window(start, ledger, tmp_path):
    server = start(ledger, max_num_seqs=1, drain_timeout=30)
    batch, late = submit(server.client, lines(60, max_tokens=20)), submit(server.client, lines(2))
    wait_for(server.client, batch, lambda now: now.request_counts.completed)
    server.close()
    with closing(sqlite3.connect(tmp_path / "data/batches.sqlite3")) as db, db:
        past = "json_set(document, '$.expires_at', 1)"
        db.execute(f"UPDATE batches SET document = {past} WHERE id = ?", [late.id])

    other = start(served_model_name="other")
    waiting = wait_for(other.client, batch, lambda now: now.errors)
    assert (waiting.status, waiting.errors.data[0].code) == ("in_progress", "model_not_found")
    late = ended(other.client, late)
    assert (late.status, late.request_counts.failed) == ("expired", 2)
    assert records(other.client, late.error_file_id)[1]["error"]["code"] == "batch_expired"
    other.close()

    server = start(ledger)
    resumed = ended(server.client, batch)
    assert server.stats().generated_tokens == 20 * (60 - waiting.request_counts.completed)
    calm = ended(server.client, submit(server.client, lines(60, max_tokens=20)))
    answers = [texts(records(server.client, each.output_file_id)) for each in (resumed, calm)]
    assert answers[0] == answers[1]


def test_keys_see_only_their_own(start, tmp_path):
    server = start(keys=keys_file(tmp_path))
    a, b = server.openai("a"), server.openai("b")
    batch = ended(a, submit(a, lines(1)))
    assert (b.files.list().data, b.batches.list().data) == ([], [])
    file = f"/v1/files/{batch.output_file_id}"
    for method, path in [
        ("GET", file),
        ("GET", f"{file}/content"),
        ("DELETE", file),
        ("GET", f"/v1/batches/{batch.id}"),
        ("POST", f"/v1/batches/{batch.id}/cancel"),
    ]:
        error_of(server.http.request(method, path, headers=bearer("b")), 404)
        error_of(server.http.request(method, path), 401)
    error_of(server.http.post("/v1/files", files={"file": b"x"}), 401)
    body = {"input_file_id": batch.input_file_id, "endpoint": batch.endpoint}
    error_of(server.http.post("/v1/batches", json=body, headers=bearer("b")), 404)


@pytest.mark.parametrize(
    ("limits", "most"), [({"requests_per_minute": 20}, 8), ({"tokens_per_minute": 300}, 15)]
)
def test_lines_count_against_the_quota_and_leave_half_of_it(start, tmp_path, limits, most):
    server = start(keys=keys_file(tmp_path, max_concurrent=8, **limits))
    client = server.openai("a")
    batch = submit(client, lines(100))
    wait_for(client, batch, lambda now: now.request_counts.completed >= most - 3)
    time.sleep(0.2)
    counts = client.batches.retrieve(batch.id).request_counts
    assert counts.completed <= most + 3
    assert not counts.failed
    for _ in range(5):
        complete(server, bearer("a"))


def test_a_batch_waits_while_its_key_has_no_room(start):
    client = start(max_stored_bytes=120_000, max_num_seqs=1).client
    ballast = upload(client, b"x" * 75_000)
    batch = wait_for(client, submit(client, lines(60, max_tokens=1)), lambda now: now.errors)
    assert batch.errors.data[0].code == "storage_quota_exceeded"
    client.files.delete(ballast.id)
    batch = ended(client, batch)
    assert (batch.request_counts.completed, batch.errors) == (60, None)

"""Real processes that are killed, or cannot write: every line is answered exactly once."""

import json
import random
import re
import resource
import shutil
import sqlite3
import sys
import time
from contextlib import closing, contextmanager

import openai
import psutil
import pytest
from typer.testing import CliRunner

from headrace.app.cli import cli
from tests.app.live import wait_until
from tests.batches.batching import ended, line, lines, records, submit, texts, upload, wait_for
from tests.batches.processes import headrace
from tests.tiny import save_llama


@contextmanager
def server(model, folder):
    with headrace("serve", model, "--port", 0, "--data-dir", folder) as process:
        urls = (re.search(r"http://[\d.:]+", text) for text in process.output)
        url = next(filter(None, urls))[0]
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            yield client, process


@pytest.mark.parametrize(
    ("count", "kills"), [(100, 1), pytest.param(1000, 20, marks=pytest.mark.slow)]
)
@pytest.mark.timeout(900)
def test_kills_at_random_moments_change_no_answer(tiny_llama, tmp_path, count, kills):
    rng, content, batch = random.Random(0), lines(count, max_tokens=16), None
    struck = []
    for moment in sorted(rng.sample(range(count * 9 // 10), kills)):
        with server(tiny_llama, tmp_path) as (client, _):
            batch = batch or submit(client, content)
            assert client.batches.retrieve(batch.id).request_counts.completed >= max(
                struck, default=0
            )
            now = wait_for(client, batch, lambda now, at=moment: now.request_counts.completed >= at)
            struck.append(now.request_counts.completed)
            time.sleep(rng.uniform(0, 0.05))
    print("killed at", struck)
    assert struck[-1] < count
    with server(tiny_llama, tmp_path) as (client, _):
        batch, calm = ended(client, batch), ended(client, submit(client, content))
        answers, expected = (texts(records(client, b.output_file_id)) for b in (batch, calm))
    assert answers == expected
    assert len(answers) == batch.request_counts.completed == count
    assert batch.usage.output_tokens == 16 * count


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits the file size of a running process")
def test_a_disk_that_takes_no_more_loses_nothing(tiny_llama, tmp_path):
    with server(tiny_llama, tmp_path) as (client, process):
        spare, batch = upload(client, b"x"), submit(client, lines(300, max_tokens=16))
        before = wait_for(client, batch, lambda now: now.request_counts.completed)
        limit = psutil.Process(process.pid).rlimit
        limit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        waiting = wait_for(client, batch, lambda now: now.errors)
        assert waiting.request_counts.completed >= before.request_counts.completed
        with pytest.raises(openai.InternalServerError) as refusal:
            upload(client, lines(100))
        assert refusal.value.code == "disk_full"
        assert client.files.delete(spare.id).deleted
        assert [file.id for file in client.files.list()] == [batch.input_file_id]
        assert client.responses.create(input="a", max_output_tokens=1).output
        limit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        batch = ended(client, batch)
        assert [r["line"] for r in records(client, batch.output_file_id)] == list(range(1, 301))
        assert len(client.files.list().data) == len(list((tmp_path / "files").iterdir())) == 2


def test_run_batch_resumes(tiny_llama, tmp_path, start):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    content, model = lines(200, max_tokens=16), shutil.copytree(tiny_llama, tmp_path / "model")
    source.write_bytes(content + b"oops\n" + line("e", "/v1/embeddings", input="a"))
    command = ("run-batch", "-i", source, "-o", target, "--model", model)
    progress = tmp_path / "out.jsonl.progress/batches.sqlite3"
    with headrace(*command) as process:
        assert "line 201: it is not JSON" in process.output.readline()
        with closing(sqlite3.connect(progress, 60)) as db:
            wait_until(lambda: db.execute("SELECT completed FROM tallies").fetchall()[0][0] > 1)
    assert not target.exists()

    changed = CliRunner().invoke(cli, [*map(str, command[:-1]), "another"])
    assert "progress of another input or model" in changed.output
    save_llama(model, seed=1)
    with headrace(*command) as process:
        assert "not those that answered this batch's earlier lines" in process.output.read()
    shutil.copytree(tiny_llama, model, dirs_exist_ok=True)

    with headrace(*command) as process:
        said = process.output.read()
        process.join()
        assert process.exitcode == 0, said
    assert 1 < int(re.search(r"(\d+)/202", said)[1]) < 202
    assert "201 lines answered and 1 failed" in said
    *answers, bad, vector = map(json.loads, target.read_bytes().splitlines())
    assert (bad["error"]["line"], vector["response"]["status_code"]) == (201, 200)
    assert not progress.parent.exists()
    client = start().client
    calm = ended(client, submit(client, content))
    assert texts(answers) == texts(records(client, calm.output_file_id))


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("missing", "out", "cannot read"),
        ("in", "in", "would overwrite the input"),
        ("in", "in/out", "cannot write"),
        (".", "out", "not a plain file"),
        ("empty", "out", "has no requests"),
    ],
)
def test_run_batch_refuses_before_it_loads_a_model(tmp_path, source, target, cause):
    (tmp_path / "in").write_bytes(lines(1))
    (tmp_path / "empty").touch()
    files = ["-i", str(tmp_path / source), "-o", str(tmp_path / target)]
    result = CliRunner().invoke(cli, ["run-batch", *files, "--model", str(tmp_path / "none")])
    assert (result.exit_code, cause in result.output) == (1, True), result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "in"]

"""Two models that take turns in memory."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.app.live import wait_until
from tests.batches.batching import ended, line, records, submit, wait_for
from tests.several.server import GREEDY, LARGE, ROOM_FOR_ONE, serve
from tests.tiny import SMOL, save_llama

PROMPT = "A prompt of several blocks, which a disk cache can keep. " * 20


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server(folders, home):
    shutil.copytree(folders["other"], home / "b")
    models = {"a": {"model": folders["chat"], **LARGE}, "b": {"model": str(home / "b"), **LARGE}}
    with serve(home, models, **ROOM_FOR_ONE, **{"kv-cache-dir": str(home / "kv")}) as server:
        assert server.loaded() == []
        yield server


def loads(server):
    return server.metric("headrace_model_loads_total")


def block_files(home, model):
    return [path for path in (home / "kv" / f"model-{model}").rglob("*") if path.is_file()]


def test_a_request_swaps_its_model_in_and_its_prefixes_outlast_that(server, home):
    assert server.http.get("/v1/models/b").json()["max_model_len"] == 2048
    first = server.complete("a", PROMPT)
    assert server.loaded() == ["a"]
    assert server.complete("b", PROMPT)["choices"] != first["choices"]
    assert (server.loaded(), len(server.engines())) == (["b"], 1)
    assert len(block_files(home, "a")) >= len(PROMPT) // 16
    assert server.complete("a", PROMPT)["choices"] == first["choices"]

    server.post("/reset_prefix_cache")
    assert block_files(home, "a") == block_files(home, "b") == []


def test_a_refusal_starts_the_load_and_its_retry_after_is_true(server):
    server.complete("a")
    reply, refusals = server.retrying(model="b", prompt="Hello", **GREEDY)
    assert (reply.status_code, reply.json()["model"]) == (200, "b")
    assert 1 <= refusals <= 2  # a second one only if the machine stalled the load
    assert server.metric("headrace_refusals_total", model="b", reason="predicted_wait") == refusals


def test_a_reply_is_never_cut_off_for_a_swap_and_a_busy_model_starves_nobody(server):
    server.complete("a")
    done, lengths = threading.Event(), []

    def keep_busy():
        while not done.is_set():
            lengths.append(server.complete("a", max_tokens=300)["usage"]["completion_tokens"])

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(keep_busy) for _ in range(2)]
        try:
            wait_until(lambda: lengths)
            assert server.complete("b")["model"] == "b"
        finally:
            done.set()
    assert ([each.result() for each in clients], set(lengths)) == ([None, None], {300})


@pytest.mark.slow
def test_clients_that_alternate_are_all_served_with_few_swaps(server):
    before, names = loads(server), itertools.islice(itertools.cycle("ab"), 100)
    with ThreadPoolExecutor(4) as pool:
        served = list(pool.map(lambda name: server.complete(name)["model"], names))
    assert served == [*"ab"] * 50
    assert loads(server) - before <= 20


@pytest.mark.slow
def test_a_batch_gives_way_to_live_requests_and_loses_no_line(server):
    body = GREEDY | {"model": "b", "prompt": "Hello", "max_tokens": 400}
    wanted = server.post("/v1/completions", **body)["choices"]
    batch = submit(server.client, b"".join(line(index, **body) for index in range(100)))
    wait_for(server.client, batch, lambda now: now.request_counts.completed)
    server.complete("a")
    assert server.client.batches.retrieve(batch.id).status == "in_progress"
    answers = records(server.client, ended(server.client, batch).output_file_id)
    assert [each["response"]["body"]["choices"] for each in answers] == [wanted] * 100


def test_a_session_that_a_swap_would_lose_is_refused_without_one(server):
    server.complete("a")
    reply = server.http.post("/v1/sessions", json={"model": "b"})
    assert (reply.status_code, "loaded on demand" in reply.text) == (400, True)
    assert server.loaded() == ["a"]


def test_a_background_response_is_accepted_before_its_model_is_loaded(server):
    server.complete("a")
    body = {"model": "b", "input": "Hello", "background": True, "max_output_tokens": 16}
    made = server.post("/v1/responses", headers={"x-max-wait-ms": "0"}, **body)
    wait_until(lambda: server.client.responses.retrieve(made["id"]).output)


@pytest.mark.slow
def test_an_engine_that_is_asked_to_end_does_so_alone(server):
    server.complete("a")
    server.engines()[0].terminate()
    wait_until(lambda: not server.loaded())
    assert server.http.get("/ready").status_code == 200
    server.complete("a")


@pytest.mark.slow
def test_a_batch_takes_the_weights_that_replaced_an_unloaded_models(server, home):
    server.complete("a")
    save_llama(home / "b", seed=2)
    batch = ended(server.client, submit(server.client, line(0, model="b")))
    assert batch.request_counts.completed == 1


@pytest.mark.slow
def test_a_load_that_fails_is_refused_and_tried_again(server, home):
    server.complete("a")
    weights = Path(home / "b" / "model.safetensors")
    moved = weights.rename(weights.with_name("elsewhere"))
    reply = server.http.post("/v1/completions", json={"model": "b", "prompt": "Hello"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "model_unavailable")
    assert "model.safetensors" in server.logged("a model could not be loaded")[0]["cause"]
    server.complete("a")
    moved.rename(weights)
    assert server.retrying(model="b", prompt="Hello")[0].status_code == 200


@pytest.mark.slow
def test_a_real_models_prefix_is_read_from_disk_after_its_swap(folders, tmp_path):
    """On a tiny model, computing is quicker than reading."""
    models = {"a": {"model": SMOL, **LARGE}, "b": {"model": folders["chat"], **LARGE}}
    with serve(tmp_path, models, **ROOM_FOR_ONE, **{"kv-cache-dir": str(tmp_path / "kv")}) as own:
        first = own.complete("a", PROMPT)
        own.complete("b")
        again = own.complete("a", PROMPT)
        assert (loads(own), again["choices"]) == (3, first["choices"])
        usage = again["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - 16

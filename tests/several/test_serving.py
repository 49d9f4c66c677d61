"""Two decoders, an embedder and a reranker on one server."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from headrace.app.rpc.proto import sessions_pb2, sessions_pb2_grpc
from tests.app.live import LiveServer, wait_until
from tests.batches.batching import ended, line, records, submit
from tests.lora.adapters import save_adapter
from tests.several.server import GREEDY, HEADRACE, serve, write_config

KEY = "sk-one"
MESSAGES = [{"role": "user", "content": "Hello"}]
REQUESTS = {
    "chat": ("/v1/completions", {"prompt": "Hello", **GREEDY}, "choices"),
    "other": ("/v1/completions", {"prompt": "Hello", **GREEDY}, "choices"),
    "embed": ("/v1/embeddings", {"input": ["a cat", "a much longer text"]}, "data"),
    "rank": ("/v1/rerank", {"query": "cat?", "documents": ["a cat", "a dog"]}, "results"),
}


@pytest.fixture(scope="module")
def adapters(folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    save_adapter(folders["other"], folder / "tuned")
    return folder


@pytest.fixture(scope="module")
def server(folders, adapters, tmp_path_factory):
    models = {name: {"model": folders[name]} for name in ("embed", "rank", "chat", "other")}
    models["other"] |= {
        "model-aliases": ["gpt-4o"],
        "max-model-len": 512,
        "lora-dir": str(adapters),
    }
    common = {"api-key": KEY, "grpc-port": 0, "kv-cache-tokens": 4096}
    with serve(tmp_path_factory.mktemp("server"), models, KEY, **common) as server:
        yield server


@pytest.fixture(scope="module")
def alone(folders):
    answers = {}
    for name, (path, body, field) in REQUESTS.items():
        with LiveServer(folders[name]) as own:
            answers[name] = own.http.post(path, json=body).json()[field]
    assert answers["chat"] != answers["other"]
    return answers


def ask(server, name):
    path, body, field = REQUESTS[name]
    return server.post(path, model=name, **body)[field]


def test_each_answers_as_it_does_alone_while_the_others_work(server, alone):
    names = [*REQUESTS] * 10
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda name: [ask(server, name) for _ in range(10)], REQUESTS)
        assert list(answers) == [[alone[name]] * 10 for name in names[:4]]


@pytest.mark.parametrize(
    ("path", "body", "default"),
    [
        ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 1}, "chat"),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 16}, "chat"),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 1}, "chat"),
        ("/v1/embeddings", {"input": "Hello"}, "embed"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "rank"),
        ("/classify", {"input": "Hello"}, "rank"),
    ],
)
def test_a_request_gets_the_model_that_it_names_or_one_for_its_job(server, path, body, default):
    assert server.post(path, **body)["model"] == default
    if default != "rank":
        assert server.post(path, model="gpt-4o", **body)["model"] == "other"
    reply = server.http.post(path, json={"model": "owner/name", **body})
    assert reply.status_code == 404
    assert "'embed', 'rank', 'chat', 'other'" in reply.text


def test_the_list_says_what_each_is(server):
    cards = server.http.get("/v1/models").json()["data"]
    assert [
        (c["id"], *c["architecture"]["output_modalities"], c["max_model_len"]) for c in cards
    ] == [
        ("embed", "embeddings", 128),
        ("rank", "scores", 128),
        ("chat", "text", 2048),
        ("other", "text", 512),
        ("gpt-4o", "text", 512),
    ]
    assert re.search(r"memory +[\d.]+ GiB now, of a budget of [\d.]+ GiB", server.output)


def test_metrics_and_logs_carry_the_model(server):
    def counts(model):
        return [
            server.metric("headrace_generated_tokens_total", model=model),
            server.metric("headrace_tokens_total", model=model, kind="generated"),
            server.metric("vllm:generation_tokens_total", model_name=model),
            server.metric("headrace_requests_total", model=model, route="/v1/completions"),
        ]

    before, untouched = counts("other"), counts("chat")
    server.complete("gpt-4o")
    wait_until(
        lambda: counts("other") == [n + more for n, more in zip(before, [6, 6, 6, 1], strict=True)]
    )
    assert counts("chat") == untouched
    assert [each for each in server.logged("request") if "model" in each][-1]["model"] == "other"


def test_a_batch_may_name_a_model_in_each_line(server, alone):
    names = ["other", "chat", None, "absent"]
    content = b"".join(
        line(i, model=name, prompt="Hello", **GREEDY) for i, name in enumerate(names)
    )
    batch = ended(server.client, submit(server.client, content))
    answers = [
        each["response"]["body"]["choices"] for each in records(server.client, batch.output_file_id)
    ]
    assert answers == [alone["other"], alone["chat"], alone["chat"]]
    assert (batch.model, batch.request_counts.failed) == ("chat", 1)

    vectors = submit(server.client, line(0, "/v1/embeddings", input="a"), "/v1/embeddings")
    (answer,) = records(server.client, ended(server.client, vectors).output_file_id)
    assert answer["response"]["body"]["model"] == "embed"


def test_a_session_stays_with_its_model_over_http_and_grpc(server, alone):
    path = "/v1/sessions/" + (session := server.post("/v1/sessions", model="other")["id"])
    server.post(f"{path}/append", text="Hello")
    reply = server.post(f"{path}/generate", **GREEDY)
    assert (reply["model"], reply["choices"][0]["text"]) == ("other", alone["other"][0]["text"])
    assert server.http.post(f"{path}/generate", json={"model": "chat"}).status_code == 400
    with grpc.insecure_channel(re.search(r"gRPC +(\S+)", server.output)[1]) as channel:
        info = sessions_pb2_grpc.SessionsStub(channel).GetSessionInfo(
            sessions_pb2.GetSessionInfoRequest(session_id=session),
            metadata=[("authorization", f"Bearer {KEY}")],
        )
    assert info.history_tokens == len("Hello") + GREEDY["max_tokens"]
    assert [server.http.delete(path).status_code for _ in range(2)] == [200, 404]


def test_a_model_that_dies_harms_no_other_and_comes_back_with_its_adapters(server, alone):
    def load(name):
        body = {"lora_name": name, "lora_path": "tuned"}
        return server.http.post("/v1/load_lora_adapter", json=body).status_code

    assert [load("tuned"), load("chat")] == [200, 400]
    tuned = server.complete("tuned")["choices"]
    assert tuned != alone["other"]
    long = {"prompt": "Hello", "max_tokens": 500, "ignore_eos": True, "stream": True, "n": 32}
    with (
        server.http.stream("POST", "/v1/completions", json={"model": "chat", **long}) as spared,
        server.http.stream("POST", "/v1/completions", json={"model": "other", **long}) as lost,
    ):
        server.engines()[-1].kill()
        assert "ended by signal 9" in lost.read().decode()
        assert server.http.get("/health").status_code == 200
        text = spared.read().decode()
    assert (text.count('"finish_reason":"length"'), '"error"' in text) == (32, False)
    assert server.complete("tuned")["choices"] == tuned
    assert server.metric("headrace_model_loads_total", model="other") == 2
    assert [each["model"] for each in server.logged("a model's engine has stopped")] == ["other"]


def test_no_process_outlives_a_killed_server(server):
    """It must be the last test to use the server."""
    processes = server.children(recursive=True)
    server.process.kill()

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(processes) > 4
    wait_until(lambda: all(map(is_gone, processes)))


@pytest.mark.slow
def test_run_batch_takes_several_models(folders, alone, tmp_path):
    config = write_config(tmp_path, {name: folders[name] for name in ("chat", "embed")})
    (tmp_path / "in").write_bytes(
        line(0, prompt="Hello", **GREEDY) + line(1, "/v1/embeddings", **REQUESTS["embed"][1])
    )
    files = ["-i", tmp_path / "in", "-o", tmp_path / "out"]
    subprocess.run([*HEADRACE, "run-batch", "--config", config, *files], check=True)
    chat, embed = (json.loads(each)["response"]["body"] for each in (tmp_path / "out").open())
    assert (chat["choices"], embed["data"]) == (alone["chat"], alone["embed"])


@pytest.mark.slow
def test_a_model_that_cannot_start_is_one_line_that_names_it(folders, tmp_path):
    models = {"chat": folders["chat"], "embed": {"model": folders["embed"], "max-model-len": "8K"}}
    command = [*HEADRACE, "serve", "--port", "0", "--config", write_config(tmp_path, models)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert (
        result.stderr == "error: models: embed: max_model_len is past the model's context of 128\n"
    )

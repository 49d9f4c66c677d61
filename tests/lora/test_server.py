"""`model` picks an adapter on every protocol, and adapters come and go from one folder."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from headrace.app.rpc.proto import sessions_pb2 as pb
from headrace.app.rpc.proto.sessions_pb2_grpc import SessionsStub
from headrace.app.settings import Settings
from headrace.engine.params import SamplingParams
from headrace.engine.worker.runner import Runner
from headrace.library import Engine
from tests.app.live import LiveServer, wait_until
from tests.app.test_vllm_flags import run  # noqa: F401
from tests.batches.batching import ended, line, records, submit

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 12}
NAMES = ("tiny", "all")


@pytest.fixture(scope="module")
def root(adapters, tmp_path_factory):
    root = tmp_path_factory.mktemp("allowed")
    shutil.copytree(adapters["attention"], root / "team" / "one")
    shutil.copytree(adapters["all"], root / "two")
    return root


@pytest.fixture(scope="module")
def server(tiny_llama, adapters, root):
    flags = {"lora_modules": {"all": adapters["all"]}, "lora_dir": root, "max_loras": 1}
    flags |= {"grpc_port": 0, "data_dir": root.parent / "lora-data"}
    with LiveServer(tiny_llama, served_model_name="tiny", **flags) as server:
        yield server


@pytest.fixture(scope="module")
def library(tiny_llama, adapters):
    with Engine(tiny_llama, lora_modules=adapters, kv_cache_tokens=1024) as engine:
        yield engine


def post(server, path, status=200, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == status, reply.text
    return reply.json() if "json" in reply.headers["content-type"] else reply.text


def complete(server, model):
    return post(server, "/v1/completions", model=model, prompt="Hello", **GREEDY)


def expected(library, name):
    params = SamplingParams(**GREEDY, adapter=None if name == "tiny" else name)
    return library.generate("Hello", params)[0].outputs[0].text, library.chat(HELLO, params)[0].text


def test_every_route_answers_with_the_model_that_it_was_given(server, library):
    assert not {*expected(library, "tiny")} & {*expected(library, "all")}
    for name in NAMES:
        completion, chat = expected(library, name)
        replies = [
            complete(server, name),
            post(server, "/v1/chat/completions", model=name, messages=HELLO, **GREEDY),
            post(server, "/v1/messages", model=name, messages=HELLO, **GREEDY),
            post(
                server,
                "/v1/responses",
                model=name,
                input=HELLO,
                temperature=0,
                max_output_tokens=12,
            ),
            post(server, "/v1/embeddings", model=name, input="Hello"),
        ]
        assert [reply["model"] for reply in replies] == [name] * 5
        assert replies[0]["choices"][0]["text"] == completion
        assert replies[1]["choices"][0]["message"]["content"] == chat
        assert replies[2]["content"][0]["text"] == chat
        assert replies[3]["output"][0]["content"][0]["text"] == chat
        (vector,) = library.embed("Hello", adapter=None if name == "tiny" else name)
        assert replies[4]["data"][0]["embedding"] == pytest.approx(vector.tolist(), abs=1e-6)
    assert post(server, "/tokenize", model="all", prompt="Hello")["count"] == 5
    missing = post(server, "/v1/completions", 404, model="none", prompt="Hello")
    assert missing["error"]["code"] == "model_not_found"


def test_models_are_listed_with_their_parent(server, adapters):
    base, adapter = server.http.get("/v1/models").json()["data"]
    assert adapter == base | {"id": "all", "parent": "tiny", "root": adapters["all"]}
    assert server.client.models.retrieve("all").id == "all"


def test_the_lines_of_a_batch_each_name_their_own(server, library):
    content = b"".join(line(n, model=n, prompt="Hello", ignore_eos=False, **GREEDY) for n in NAMES)
    batch = ended(server.client, submit(server.client, content))
    for answer in records(server.client, batch.output_file_id):
        text = answer["response"]["body"]["choices"][0]["text"]
        assert text == expected(library, answer["custom_id"])[0]
    assert batch.request_counts.completed == 2


def test_a_session_keeps_its_adapter_even_once_it_is_unloaded(server, library):
    post(server, "/v1/load_lora_adapter", lora_name="brief", lora_path="team/one")
    session = post(server, "/v1/sessions", model="brief")
    at = f"/v1/sessions/{session['id']}"
    post(server, "/v1/unload_lora_adapter", lora_name="brief")
    assert post(server, f"{at}/append", text="Hello")["adapter"] == "brief"
    for other in NAMES:
        assert "brief" in post(server, f"{at}/generate", 400, model=other)["error"]["message"]
    reply = post(server, f"{at}/generate", model="brief", **GREEDY)
    assert reply["choices"][0]["text"] == expected(library, "attention")[0]
    assert post(server, f"{at}/generate", **GREEDY)["model"] == "brief"
    server.http.delete(at)


def test_a_session_over_grpc(server, library):
    with grpc.insecure_channel(f"127.0.0.1:{server.service.grpc_port}") as channel:
        stub = SessionsStub(channel)
        session = stub.CreateSession(pb.CreateSessionRequest(model="all"))
        own = {"session_id": session.session_id}
        assert stub.AppendTokens(pb.AppendTokensRequest(**own, text="Hello")).adapter == "all"
        request = pb.GenerateRequest(**own, sampling_params=pb.SamplingParams(**GREEDY))
        text = "".join(frame.tokens.text for frame in stub.Generate(request))
        assert text == expected(library, "all")[0]
        stub.CloseSession(pb.CloseSessionRequest(**own))
        with pytest.raises(grpc.RpcError) as caught:
            stub.CreateSession(pb.CreateSessionRequest(model="none"))
        assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_loading_replacing_and_unloading(server, library, root):
    def load(status, name, path, **more):
        return post(server, "/v1/load_lora_adapter", status, lora_name=name, lora_path=path, **more)

    def text():
        return complete(server, "new")["choices"][0]["text"]

    assert "Success" in load(200, "new", str(root / "team/one"))
    assert "already loaded" in load(400, "new", "two")["error"]["message"]
    load(400, "new", "team", load_inplace=True)
    assert text() == expected(library, "attention")[0]
    load(200, "new", "two", load_inplace=True)
    assert text() == expected(library, "all")[0]
    for name in ("tiny", "", "a,b", "a\nb"):
        load(400, name, "two")
    post(server, "/v1/unload_lora_adapter", lora_name="new")
    post(server, "/v1/unload_lora_adapter", 404, lora_name="new")
    post(server, "/v1/completions", 404, model="new", prompt="Hello")


def test_nothing_is_loaded_from_outside_the_folder(server, root, adapters):
    outside = Path(adapters["all"])
    (root / "linked").symlink_to(outside)
    (root / "loop").symlink_to(root / "loop")
    (half := shutil.copytree(outside, root / "half") / "adapter_model.safetensors").unlink()
    half.symlink_to(outside / half.name)
    climbing = f"../{outside.parent.name}/all"
    assert (root / climbing).is_dir()

    def error(path):
        reply = post(server, "/v1/load_lora_adapter", 400, lora_name="x", lora_path=str(path))
        return reply["error"]["message"]

    (message,) = {error(path) for path in (outside, outside / "no", climbing, "linked", "half")}
    assert "outside the folder" in message
    for path in ("loop", "a\0b", "x" * 5000, "owner/model"):
        assert "cannot be loaded" in error(path)


def test_without_the_flag_nothing_is_loaded_or_unloaded(tiny_llama, adapters):
    with LiveServer(adapters["all"], lora_modules={"a": adapters["attention"]}) as server:
        body = {"lora_name": "a", "lora_path": adapters["all"]}
        for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
            assert "--lora-dir" in post(server, path, 403, **body)["error"]["message"]
        assert [model.id for model in server.client.models.list()] == [adapters["all"], "a"]


def test_the_metric_names_who_runs_and_waits_and_unloading_harms_neither(
    server, library, monkeypatch
):
    def sample():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return next(f for f in families if f.name == "vllm:lora_requests_info").samples[0]

    flowing, advance = Event(), Runner.advance
    monkeypatch.setattr(Runner, "advance", lambda *args: flowing.wait(60) and advance(*args))
    post(server, "/v1/load_lora_adapter", lora_name="busy", lora_path="team/one")
    with ThreadPoolExecutor() as pool:
        try:
            first = pool.submit(complete, server, "busy")
            wait_until(lambda: server.stats().running)
            second = pool.submit(complete, server, "all")
            wait_until(lambda: server.stats().waiting)
            labels = {"running_lora_adapters": "busy", "waiting_lora_adapters": "all"}
            assert sample().labels == labels | {"max_lora": "1"}
            assert sample().value == pytest.approx(time.time(), abs=60)
            post(server, "/v1/unload_lora_adapter", lora_name="busy")
        finally:
            flowing.set()
        assert first.result()["choices"][0]["text"] == expected(library, "attention")[0]
        assert second.result()["choices"][0]["text"] == expected(library, "all")[0]


VLLM_JSON = json.dumps({"name": "c", "path": "d,e=f", "base_model_name": "m"})


@pytest.mark.parametrize(
    "words",
    [
        "m --lora-modules a=b c=d,e=f",
        "--lora-modules a=b c=d,e=f m",
        f"--lora-modules=a=b m --lora-modules '{VLLM_JSON}'",
    ],
)
def test_the_ways_to_name_adapters(run, words):  # noqa: F811
    assert run(words).settings == Settings(model="m", lora_modules={"a": "b", "c": "d,e=f"})


def test_the_other_flags(run):  # noqa: F811
    result = run("m --enable-lora --max-loras 4 --max-lora-rank 64 --max-cpu-loras 9")
    assert result.settings == Settings(model="m", enable_lora=True, max_loras=4, max_lora_rank=64)
    assert "--max-cpu-loras has no effect" in result.output
    assert run("m", HEADRACE_LORA_MODULES="a=b c=d").settings.lora_modules == {"a": "b", "c": "d"}
    assert "two adapters named a" in run("m --lora-modules a=b a=c").output
    assert "takes NAME=PATH" in run("m --lora-modules b").output
    assert "names both the model" in run("m --lora-modules m=b").output

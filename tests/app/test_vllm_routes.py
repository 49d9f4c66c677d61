"""What a deployment that was built around vLLM asks of the server."""

import ssl
import subprocess
from pathlib import Path

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from headrace.app.http.tls import check_certificate
from headrace.app.process.announce import ready_message
from headrace.app.settings import Settings
from headrace.app.version import version
from headrace.engine.errors import StartupError
from tests.app.completing import Pending, bearer, complete
from tests.app.live import wait_until

# What the stock dashboard (examples/observability/prometheus_grafana in vLLM) queries.
DASHBOARD = """
e2e_request_latency_seconds_bucket inter_token_latency_seconds_bucket
request_time_per_output_token_seconds_bucket time_to_first_token_seconds_bucket
request_prompt_tokens_bucket request_generation_tokens_bucket request_queue_time_seconds_sum
request_prefill_time_seconds_sum request_decode_time_seconds_sum prompt_tokens_total
request_max_num_generation_tokens_sum generation_tokens_total request_success_total
"""


def test_the_dashboards_series_count_what_happened(serve):
    server = serve(served_model_name="tiny")

    def metric(name, **labels):
        return server.metric(f"vllm:{name}", model_name="tiny", **labels)

    complete(server, prompt="abc", max_tokens=6, ignore_eos=True)
    body = {"prompt": "abcde", "n": 2, "max_tokens": 30, "ignore_eos": True}
    server.events("/v1/completions", body)
    complete(server, prompt="a", logit_bias={"2": 100}, ignore_eos=False)
    server.wait_idle()
    assert all(metric(name) > 0 for name in DASHBOARD.split())
    assert metric("request_success_total", finished_reason="length") == 3
    assert metric("request_success_total", finished_reason="stop") == 1
    assert metric("request_prompt_tokens_sum") == 9
    assert metric("generation_tokens_total") == metric("request_generation_tokens_sum") == 67
    assert metric("request_max_num_generation_tokens_sum") == 37
    parts = (metric(f"request_{part}_time_seconds_sum") for part in ("queue", "prefill", "decode"))
    assert sum(parts) == pytest.approx(metric("e2e_request_latency_seconds_sum"))


def test_the_gateways_gauges_and_the_load(serve, ledger):
    server = serve(ledger, max_num_seqs=1)
    assert server.http.get("/load").json() == {"server_load": 0}
    ledger.gate.clear()
    try:
        requests = [Pending(server, max_tokens=50) for _ in range(3)]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 2)
        assert server.metric("vllm:num_requests_running") == 1
        assert 0 < server.metric("vllm:kv_cache_usage_perc") < 0.1
        assert server.http.get("/load").json() == {"server_load": 3}
    finally:
        ledger.gate.set()
    assert [request.finish()[0] for request in requests] == [200] * 3
    assert server.metric("vllm:cache_config_info", block_size="16", num_gpu_blocks="512") == 1


def test_a_key_resets_only_its_own_cache(serve):
    server = serve(keys=Path(__file__).with_name("keys-v1.toml"))
    a, b = "sk-web-4f9d2c", "sk-plain"

    def cached(key):
        usage = complete(server, bearer(key), prompt="x" * 40)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in (a, b, a, b)] == [0, 0, 32, 32]
    assert server.http.post("/reset_prefix_cache").status_code == 401
    assert server.http.post("/reset_prefix_cache", headers=bearer(a)).status_code == 200
    assert [cached(a), cached(b)] == [0, 32]
    assert server.http.get("/ping").status_code == server.http.post("/ping").status_code == 200
    assert server.http.get("/version", headers=bearer(a)).json() == {"version": version()}


def test_the_model_answers_to_each_of_its_names(serve):
    server = serve(served_model_name="a", model_aliases=("b", "a"))
    assert [model.id for model in server.client.models.list()] == ["a", "b"]
    assert server.client.models.retrieve("b").id == "b"
    assert complete(server, model="b")["model"] == "a"
    assert (
        server.http.post("/v1/completions", json={"model": "c", "prompt": "x"}).status_code == 404
    )


def test_routes_answer_with_the_root_path_and_without(serve):
    server = serve(root_path="/llm/", api_key="k")
    for prefix in ("/llm", ""):
        assert httpx.get(f"{server.url}{prefix}/health", trust_env=False).status_code == 200
        assert httpx.get(f"{server.url}{prefix}/v1/models", trust_env=False).status_code == 401
        assert server.http.post(f"{prefix}/v1/completions", json={"prompt": "x"}).is_success
    assert server.http.get("/llmhealth").status_code == 404
    assert server.http.get("/llm").headers["location"] == "/llm/"
    assert server.http.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]


def make_certificate(folder, *protection):
    folder.mkdir()
    files = {"ssl_certfile": folder / "cert.pem", "ssl_keyfile": folder / "key.pem"}
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -out cert.pem -keyout key.pem"
    arguments = [*command.split(), *(protection or ["-nodes"])]
    subprocess.run(arguments, cwd=folder, check=True, capture_output=True)
    return files


def test_https(serve, tmp_path):
    files = make_certificate(tmp_path / "own")
    server = serve(**files)
    url = f"https://127.0.0.1:{server.port}"
    assert f"ready at {url}" in ready_message(server.service)
    trust = ssl.create_default_context(cafile=files["ssl_certfile"])
    with httpx.Client(verify=trust, trust_env=False) as client:
        body = {"prompt": "x", "max_tokens": 50, "stream": True}
        assert client.post(f"{url}/v1/completions", json=body).text.endswith("[DONE]\n\n")
    with pytest.raises(httpx.TransportError):
        server.http.get("/health")


@pytest.mark.parametrize("encrypted", [True, False])
def test_the_certificate_covers_grpc_too(serve, ledger, tmp_path, encrypted):
    files = make_certificate(tmp_path / "own")
    server = serve(ledger, grpc_port=0, **files, **({} if encrypted else {"grpc_tls": False}))
    address, direct = f"127.0.0.1:{server.service.grpc_port}", [("grpc.enable_http_proxy", 0)]
    trust = grpc.ssl_channel_credentials(files["ssl_certfile"].read_bytes())
    with (
        grpc.secure_channel(address, trust, direct) as secure,
        grpc.insecure_channel(address, direct) as plain,
    ):
        served, refused = (secure, plain) if encrypted else (plain, secure)
        assert HealthStub(served).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError):
            HealthStub(refused).Check(HealthCheckRequest())


def test_a_certificate_that_cannot_work_stops_the_start(tmp_path):
    own = make_certificate(tmp_path / "own")
    other = make_certificate(tmp_path / "other")
    check_certificate(Settings(**own))
    for files, cause in (
        (own | {"ssl_certfile": None}, "needs ssl_certfile"),
        (own | {"ssl_keyfile": tmp_path / "absent"}, "absent is not a file"),
        (own | {"ssl_keyfile": other["ssl_keyfile"]}, "a certificate and its key"),
        (make_certificate(tmp_path / "locked", "-passout", "pass:secret"), "is encrypted"),
    ):
        with pytest.raises(StartupError, match=cause):
            check_certificate(Settings(**files))

import http.server
import json
import logging
import re
import threading
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from headrace.app.telemetry.logs import JsonFormatter
from headrace.app.telemetry.tracing import Tracing
from headrace.engine.errors import StartupError
from tests.app.chatting import ASK, CHAT
from tests.app.completing import accepted, complete, held, post
from tests.app.live import wait_until
from tests.engine.ledger import NAN_TOKEN

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def test_metrics_count_what_happened(serve, ledger):
    server = serve(ledger, api_key="sk-secret", block_size=16)
    for _ in range(2):
        complete(server, prompt="a" * 40, max_tokens=10)
    post(server, n=0)
    server.http.get("/a-private-path")
    wait_until(lambda: server.metric("headrace_requests_total") == 4)
    for name, labels, value in [
        ("requests_total", {"route": "/v1/completions", "status": "200"}, 2),
        ("requests_total", {"route": "/v1/completions", "status": "400"}, 1),
        ("requests_total", {"route": "other", "status": "404"}, 1),
        ("tokens_total", {"key": "default", "kind": "prompt"}, 80),
        ("tokens_total", {"key": "default", "kind": "cached"}, 32),
        ("tokens_total", {"key": "default", "kind": "generated"}, 20),
        ("prompt_tokens_total", {}, 80),
        ("cached_tokens_total", {}, 32),
        ("generated_tokens_total", {}, 20),
        ("time_to_first_token_seconds_count", {}, 2),
        ("queue_time_seconds_count", {}, 2),
        ("prediction_error_seconds_count", {}, 2),
        ("request_duration_seconds_count", {}, 2),
        ("time_between_tokens_seconds_count", {}, 18),
        ("refusals_total", {}, 0),
    ]:
        assert server.metric(f"headrace_{name}", **labels) == value, name
    stages = ("queue_time", "time_to_first_token", "request_duration")
    queued, first, whole = (server.metric(f"headrace_{stage}_seconds_sum") for stage in stages)
    assert 0 < queued < first < whole
    assert not re.search("secret|private", server.http.get("/metrics").text)


def test_gauges_and_preemptions_under_a_small_cache(serve, ledger):
    server = serve(ledger, kv_cache_tokens=128, max_num_seqs=2, max_wait=1e6)
    with held(ledger):
        requests = [accepted(server, prompt=[5 + i] * 20, max_tokens=100) for i in range(3)]
        assert server.metric("headrace_running_sequences") == 1  # the held step has only the first
        assert server.metric("headrace_waiting_sequences") == 2
        assert server.metric("headrace_kv_cache_usage_ratio") == 2 / 8
    assert [request.finish()[0] for request in requests] == [200] * 3
    server.wait_idle()
    assert server.metric("headrace_preemptions_total") > 0
    assert server.metric("headrace_kv_cache_used_blocks") == 0


def test_the_manual_lists_every_metric(tiny_server):
    page = (Path(__file__).parents[2] / "docs/operations.md").read_text("utf-8")
    families = text_string_to_metric_families(tiny_server.http.get("/metrics").text)
    exported = {
        family.name + "_total" * (family.type == "counter")
        for family in families
        if family.name.startswith("headrace_") and not family.name.endswith("_created")
    }
    assert exported == set(re.findall(r"`(headrace_\w+)`", page))


def test_a_request_id_is_kept_if_it_is_fit_and_made_if_not(tiny_server):
    assert post(tiny_server, {"x-request-id": "a-1"}, stream=True).headers["x-request-id"] == "a-1"
    assert post(tiny_server, {"x-request-id": "a-2"}, n=0).headers["x-request-id"] == "a-2"
    unfit = [{}, {}, {"x-request-id": 'a "b"'}, {"x-request-id": "a" * 129}]
    made = {post(tiny_server, headers).headers["x-request-id"] for headers in unfit}
    assert len(made) == 4
    assert all(re.fullmatch("[0-9a-f]{32}", request_id) for request_id in made)


def test_each_request_is_one_line_of_json_and_probes_are_quiet(serve, caplog):
    caplog.set_level(logging.INFO, "headrace")
    server = serve()
    server.http.get("/health")
    server.http.get("/v1/models/private")
    reply = post(server, prompt="private")
    wait_until(lambda: len(caplog.records) == 2)
    lines = [JsonFormatter().format(record) for record in caplog.records]
    wrong, served = map(json.loads, lines)
    assert (wrong["status"], wrong["error"]) == (404, "model_not_found")
    assert served["request_id"] == reply.headers["x-request-id"]
    assert (served["level"], served["route"]) == ("info", "/v1/completions")
    assert 0 < served["first_token_seconds"] <= served["seconds"]
    assert not re.search("private|\n", "".join(lines))


@pytest.fixture
def collector():
    """An OTLP endpoint, and the bodies that it has been sent."""
    bodies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces", bodies
        server.shutdown()


def test_spans_follow_the_genai_conventions_and_are_sent_before_the_exit(serve, ledger, collector):
    endpoint, bodies = collector
    server = serve(
        ledger, otlp_traces_endpoint=endpoint, api_key="sk-secret", served_model_name="m"
    )
    body = {"messages": ASK, "max_tokens": 3, "ignore_eos": True, "temperature": 0.5}
    reply = server.http.post(CHAT, json=body, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    server.http.get("/health")
    post(server, {"traceparent": "nonsense"}, prompt=[NAN_TOKEN], seed=(1 << 64) - 1)
    server.wait_idle()
    server.close()

    batches = [ExportTraceServiceRequest.FromString(body).resource_spans[0] for body in bodies]
    chat, failed = (span for batch in batches for span in batch.scope_spans[0].spans)
    assert (chat.name, chat.trace_id.hex(), chat.parent_span_id.hex()) == ("chat m", TRACE, PARENT)
    assert chat.start_time_unix_nano < chat.end_time_unix_nano
    attributes = {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in chat.attributes}
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.usage.input_tokens": reply.json()["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": 3,
        "headrace.request_id": reply.headers["x-request-id"],
    }
    assert expected.items() <= attributes.items()
    assert (failed.name, failed.status.code) == (
        "text_completion m",
        failed.status.STATUS_CODE_ERROR,
    )
    assert not re.search(b"Weather|sk-secret", b"".join(bodies))


def test_an_endpoint_that_is_no_url_stops_the_start():
    with pytest.raises(StartupError, match="http://"):
        Tracing("collector:4317")

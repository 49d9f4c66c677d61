"""What every gRPC method shares with HTTP: keys, quotas, admission, limits, drain and metrics."""

import gc
import weakref
from dataclasses import replace

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from headrace.app.rpc.proto import sessions_pb2
from headrace.app.rpc.server import start_grpc
from headrace.engine.errors import StartupError
from tests.app.live import wait_until
from tests.rpc.live import fails, key, request

SERVICES = [
    pb.DESCRIPTOR.services_by_name["VllmEngine"],
    sessions_pb2.DESCRIPTOR.services_by_name["Sessions"],
]
METHODS = [f"/{s.full_name}/{method.name}" for s in SERVICES for method in s.methods]
SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


def reflect(server, metadata=(), **question):
    stub = ServerReflectionStub(server.channel)
    questions = iter([ServerReflectionRequest(**question)])
    return next(stub.ServerReflectionInfo(questions, metadata=metadata))


def healthy(server):
    answers = {
        HealthStub(server.channel).Check(HealthCheckRequest()).status == SERVING,
        server.worker.HealthCheck(pb.HealthCheckRequest()).healthy,
    }
    assert len(answers) == 1
    return answers.pop()


@pytest.mark.parametrize("method", [m for m in METHODS if not m.endswith("/HealthCheck")])
def test_every_method_needs_a_key(keyed, method):
    for metadata in (), key("nobody"):
        with fails("UNAUTHENTICATED", "API key"):
            next(keyed.channel.unary_stream(method)(b"", metadata=metadata))


def test_health_needs_no_key(keyed):
    health = HealthStub(keyed.channel)
    assert healthy(keyed)
    for service in SERVICES:
        assert health.Check(HealthCheckRequest(service=service.full_name)).status == SERVING
    with fails("NOT_FOUND"):
        health.Check(HealthCheckRequest(service="other"))
    unknown = next(health.Watch(HealthCheckRequest(service="other")))
    assert unknown.status == HealthCheckResponse.SERVICE_UNKNOWN


def test_reflection_describes_every_service(keyed):
    listed = reflect(keyed, key("alice"), list_services="").list_services_response.service
    names = {service.name for service in listed}
    assert names >= {"grpc.health.v1.Health", *(service.full_name for service in SERVICES)}
    for name in names:
        described = reflect(keyed, key("alice"), file_containing_symbol=name)
        assert described.file_descriptor_response.file_descriptor_proto
    with fails("UNAUTHENTICATED"):
        reflect(keyed, list_services="")


def test_a_trusted_router_is_one_tenant_and_opens_nothing_else(serve, keys_file):
    server, prompt = serve(keys=keys_file, grpc_trust_router=True), [5] * 17
    assert server.complete(prompt).cached_tokens == 0
    assert server.complete(prompt, metadata=key("nobody")).cached_tokens == 16

    usage = server.openai("alice-secret").completions.create(model="", prompt=prompt).usage
    assert usage.prompt_tokens_details.cached_tokens == 0
    assert server.http.get("/v1/models").status_code == 401
    with fails("UNAUTHENTICATED"):
        server.sessions.CreateSession(sessions_pb2.CreateSessionRequest())


def test_a_quota_is_shared_with_http(keyed):
    call = keyed.worker.Generate(request(), metadata=[*key("frugal"), ("x-request-id", "mine")])
    headers = dict(call.initial_metadata())
    assert (headers["x-request-id"], headers["x-ratelimit-remaining-requests"]) == ("mine", "0")
    assert len(list(call)) == 1

    with fails("RESOURCE_EXHAUSTED", "1 requests per minute") as refusal:
        keyed.complete(metadata=key("frugal"))
    assert 0 < int(dict(refusal.value.trailing_metadata())["retry-after-ms"]) <= 60_000
    reply = keyed.http.post("/v1/completions", json={"prompt": "a"}, headers=key("frugal"))
    assert reply.status_code == 429
    assert keyed.metric("headrace_tokens_total", key="frugal", kind="generated") == 8
    route = {"protocol": "grpc", "route": "/vllm.grpc.engine.VllmEngine/Generate"}
    assert keyed.metric("headrace_requests_total", status="429", **route) >= 1


def test_a_key_holds_its_place_until_the_stream_ends_and_only_it_can_abort(keyed):
    with keyed.stepping() as step:
        call = keyed.worker.Generate(request(stream=True, request_id="x"), metadata=key("single"))
        step(2)
        next(call)
        with fails("RESOURCE_EXHAUSTED", "at a time"):
            keyed.complete(metadata=key("single"))
        keyed.worker.Abort(pb.AbortRequest(request_ids=["x"]), metadata=key("bob"))
    assert list(call)[-1].complete.finish_reason == "length"
    assert keyed.complete(metadata=key("single")).completion_tokens == 8


def test_overload_is_refused_before_any_header_so_that_a_router_retries(serve):
    server = serve(max_num_seqs=1, max_queued_requests=0)
    with server.stepping():
        running = server.worker.Generate(request())
        wait_until(lambda: server.stats().running)
        with fails("RESOURCE_EXHAUSTED", "queue is full") as refusal:
            next(server.worker.Generate(request(stream=True)))
        assert healthy(server)
    assert not refusal.value.initial_metadata()
    assert int(dict(refusal.value.trailing_metadata())["retry-after-ms"]) > 0
    assert server.metric("headrace_refusals_total", reason="queue_full") == 1
    assert next(running).complete.completion_tokens == 8


def test_the_callers_patience_bounds_its_wait(serve):
    server = serve(max_num_seqs=1)
    with server.stepping():
        running = server.worker.Generate(request())
        wait_until(lambda: server.stats().running)
        with fails("RESOURCE_EXHAUSTED", "overloaded"):
            server.complete(metadata=[("x-max-wait-ms", "20")])
        with fails("INVALID_ARGUMENT", "X-Max-Wait-Ms"):
            server.complete(metadata=[("x-max-wait-ms", "soon")])

        queued = server.worker.Generate(request(stream=True), timeout=20)
        wait_until(lambda: server.stats().waiting)
        waits = {call.generations[0].caller.max_wait for call in server.gateway.requests}
    assert 10 < max(waits - {None}) < 20
    assert list(running)
    assert list(queued)


def test_a_message_past_the_body_limit_is_refused(serve):
    with fails("RESOURCE_EXHAUSTED", "larger than max"):
        serve(max_body_bytes=1000).complete("a" * 1001)


def test_a_failed_step_is_an_error_and_never_a_finish(server, monkeypatch):
    with server.stepping() as step:
        call = server.worker.Generate(request(stream=True))
        step(1)
        next(call)
        with monkeypatch.context() as patch:
            patch.setattr(server.engine.core.runner, "advance", lambda step: ValueError("secret"))
            step(1)
            with fails("INTERNAL", "failed with ValueError") as failure:
                assert not any(frame.HasField("complete") for frame in call)
    assert "secret" not in failure.value.details()
    assert server.complete().completion_tokens == 8


def test_a_dead_engine_is_unhealthy_and_unavailable(serve):
    server = serve()
    server.on_loop(server.engine.close)
    assert not healthy(server)
    with fails("UNAVAILABLE", "stopped"):
        server.complete()


def test_draining_refuses_new_work_and_finishes_the_old(serve):
    server = serve(drain_timeout=60)
    watch = HealthStub(server.channel).Watch(HealthCheckRequest())
    events = server.worker.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest())
    assert next(watch).status == SERVING
    with server.stepping():
        running = server.worker.Generate(request(stream=True))
        wait_until(lambda: server.stats().running)
        server.on_loop(server.service.stop)
        assert next(watch).status == NOT_SERVING
        assert not healthy(server)
        with fails("UNAVAILABLE", "shutting down"):
            server.complete()
    watch.cancel()
    assert list(running)[-1].complete.finish_reason == "length"
    list(events)
    assert events.code().name == "OK"


def test_what_outlasts_the_drain_is_unavailable(serve):
    server = serve(drain_timeout=0)
    with server.stepping() as step:
        running = server.worker.Generate(request(stream=True))
        step(1)
        next(running)
        server.on_loop(server.service.stop)
        with fails("UNAVAILABLE"):
            list(running)


def test_a_stalled_reader_is_dropped_and_its_reply_freed(serve):
    server = serve(client_timeout=0.3)
    narrow = ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)
    large = request(stream=True, n=32, max_tokens=2000, logprobs=20)
    with server.connect(*narrow) as channel:
        stalled = VllmEngineStub(channel).Generate(large)
        stalled.initial_metadata()
        generation = server.on_loop(
            lambda: weakref.ref(next(iter(server.gateway.requests)).generations[0])
        )
        server.wait_idle()
        assert server.stats().generated_tokens < 32 * 2000
        wait_until(lambda: gc.collect() is None or generation() is None)
        assert server.complete().completion_tokens == 8

        with fails("DEADLINE_EXCEEDED", "--client-timeout"):
            assert not any(frame.HasField("complete") for frame in stalled)


async def test_a_port_in_use_is_a_clear_error(server, monkeypatch):
    taken = replace(server.settings, grpc_port=server.service.grpc_port)
    monkeypatch.setattr(server.gateway, "settings", taken)
    with pytest.raises(StartupError, match=f"127.0.0.1:{taken.grpc_port} for gRPC"):
        await start_grpc(server.gateway)

"""A whole server with a real gRPC channel to it, and short ways to write its messages."""

import threading
from contextlib import contextmanager

import grpc
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from headrace.app.rpc.proto.sessions_pb2_grpc import SessionsStub
from tests.app.live import LiveServer


class GrpcServer(LiveServer):
    def __init__(self, model, **flags):
        super().__init__(model, grpc_port=0, **flags)
        self.channel = self.connect()
        self.worker = VllmEngineStub(self.channel)
        self.sessions = SessionsStub(self.channel)

    def connect(self, *options):
        address = f"127.0.0.1:{self.service.grpc_port}"
        return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), *options])

    def complete(self, *prompt, metadata=(), **fields):
        """The one frame of a Generate that is not streamed."""
        (frame,) = self.worker.Generate(request(*prompt, **fields), metadata=metadata)
        assert frame.WhichOneof("response") == "complete"
        return frame.complete

    @contextmanager
    def stepping(self):
        """Holds the engine's steps back. Yields a function that lets so many through."""
        runner, permits = self.engine.core.runner, threading.Semaphore(0)
        advance = runner.advance

        def held(step):
            permits.acquire(timeout=60)
            return advance(step)

        runner.advance = held
        try:
            yield permits.release
        finally:
            del runner.advance
            permits.release(2)

    def close(self):
        self.channel.close()
        super().close()


def request(prompt="Once upon a time", *, stream=False, request_id="", extra=None, **sampling):
    """Greedy, and of eight tokens whatever they are, unless `sampling` says otherwise."""
    usual = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "skip_special_tokens": True}
    given = {"text": prompt} if isinstance(prompt, str) else {"tokenized": {"input_ids": prompt}}
    return pb.GenerateRequest(
        request_id=request_id,
        stream=stream,
        sampling_params=usual | sampling,
        **given | (extra or {}),
    )


def key(name):
    return [("authorization", f"Bearer {name}-secret")]


@contextmanager
def fails(code, details=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code().name == code, caught.value.details()
    assert details in caught.value.details()

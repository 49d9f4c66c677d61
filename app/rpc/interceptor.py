"""What every gRPC method shares: key, deadline, slow readers, and errors as statuses."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from headrace.app.errors import ApiError
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.gateway import Gateway
from headrace.engine.errors import InvalidRequestError

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    409: grpc.StatusCode.ABORTED,
    416: grpc.StatusCode.OUT_OF_RANGE,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.RESOURCE_EXHAUSTED,  # UNAVAILABLE would tell a router that we are broken
}
_LONGEST_DETAILS = 2000  # bytes; escaping may triple them, and clients take 8 KiB of trailers


class OutOfRangeError(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__(416, message, code="out_of_range")


class UnimplementedError(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__(501, message, code="unimplemented")


@dataclass(frozen=True)
class _Failure:
    code: grpc.StatusCode
    details: str
    metadata: tuple[tuple[str, str], ...]


class Interceptor:
    """Serves a service from an object with an `async Method(ctx, request)` for each method.

    A streaming method returns an async generator. Headers go out once it has returned, so that
    a refusal comes alone, which is what lets a router retry it.
    """

    def __init__(
        self,
        gateway: Gateway,
        service: ServiceDescriptor,
        servicer: object,
        *,
        trusted: bool = False,
        public: Collection[str] = (),
        polled: Collection[str] = (),
    ) -> None:
        """`public` methods need no key, nor does any if `trusted`. `polled` ones log quietly."""
        self.name = service.full_name
        self._gateway = gateway
        self._servicer = servicer
        self._methods = [method for method in service.methods if hasattr(servicer, method.name)]
        self._public = service.methods_by_name.keys() if trusted else public
        self._polled = polled

    def handler(self) -> grpc.GenericRpcHandler:
        handlers = {method.name: self._method_handler(method) for method in self._methods}
        return grpc.method_handlers_generic_handler(self.name, handlers)

    def _method_handler(self, method: MethodDescriptor) -> "grpc.RpcMethodHandler[Any, Any]":
        # Requests come as bytes, so that nothing is parsed for a caller without a key.
        async def handle(request: bytes, context: Context) -> bytes | None:
            reply = await self._serve(method, request, context)
            if isinstance(reply, _Failure):
                # This can wait on a stalled reader, so by now nothing of the reply is held.
                await context.abort(reply.code, reply.details, reply.metadata)
            return reply

        wrap: Callable[..., Any] = grpc.unary_unary_rpc_method_handler
        if method.server_streaming:
            wrap = grpc.unary_stream_rpc_method_handler
        handler: grpc.RpcMethodHandler[Any, Any] = wrap(handle)
        return handler

    async def _serve(
        self, method: MethodDescriptor, request: bytes, context: Context
    ) -> bytes | _Failure | None:
        gateway, metadata = self._gateway, read_metadata(context)
        route, request_id = f"/{self.name}/{method.name}", metadata.get("x-request-id")
        with RequestContext(gateway, "grpc", route, request_id) as ctx:
            ctx.quiet = method.name in self._polled
            try:
                ctx.identify(metadata, public=method.name in self._public)
                ctx.timeout = context.time_remaining()
                reply = await getattr(self._servicer, method.name)(ctx, _parse(method, request))
                await context.send_initial_metadata(tuple(ctx.response_headers().items()))
                if method.server_streaming:
                    async with aclosing(reply):
                        async for frame in reply:
                            await self._write(context, frame)
                    return None
                serialized: bytes = reply.SerializeToString()
                return serialized
            except Exception as error:
                if context.cancelled() or isinstance(error, grpc.aio.InternalError):
                    raise asyncio.CancelledError from None  # a write found the client gone
                return self._failure(ctx, ctx.fail(error))

    async def _write(self, context: Context, frame: Message) -> None:
        seconds = self._gateway.settings.client_timeout
        try:
            async with asyncio.timeout(seconds):
                await context.write(frame.SerializeToString())
        except TimeoutError:
            message = f"The client read nothing for {seconds:g} s (--client-timeout)."
            raise ApiError(408, message, code="stalled_reader") from None

    def _failure(self, ctx: RequestContext, error: ApiError) -> _Failure:
        code = _CODES.get(error.status, grpc.StatusCode.INTERNAL)
        going = self._gateway.draining or self._gateway.fault()
        if going and error.status in (500, 503):
            code = grpc.StatusCode.UNAVAILABLE
        details = str(error).encode()[:_LONGEST_DETAILS].decode(errors="ignore")
        return _Failure(code, details, tuple((ctx.response_headers() | error.headers).items()))


def read_metadata(context: Context) -> dict[str, str]:
    pairs: Any = context.invocation_metadata() or ()
    return {name: value for name, value in pairs if isinstance(value, str)}


def _parse(method: MethodDescriptor, request: bytes) -> Message:
    try:
        return GetMessageClass(method.input_type).FromString(request)
    except DecodeError:
        raise InvalidRequestError(f"the message is not a valid {method.input_type.name}") from None

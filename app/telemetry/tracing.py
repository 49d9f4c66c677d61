"""OpenTelemetry spans with the GenAI conventions, written whole when a call has ended."""

import time
from typing import TYPE_CHECKING, Any

from headrace.engine.errors import StartupError

if TYPE_CHECKING:
    from headrace.app.gateway.context import RequestContext

_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/v1/completions": "text_completion",
}
_REQUEST_FIELDS = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "presence_penalty",
    "frequency_penalty",
    "seed",
)


class Tracing:
    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError as error:
            message = "otlp_traces_endpoint needs the otel extra: pip install 'headrace[otel]'"
            raise StartupError(message) from error
        if not endpoint.startswith(("http://", "https://")):
            raise StartupError("otlp_traces_endpoint must be an http:// or https:// URL")
        named = Resource.create({"service.name": "headrace"})
        self._provider = TracerProvider(resource=named.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("headrace")

    def record(self, ctx: "RequestContext") -> None:
        from opentelemetry.propagate import extract
        from opentelemetry.trace import SpanKind, StatusCode

        attributes, name = _attributes(ctx), ctx.route
        if operation := attributes.get("gen_ai.operation.name"):
            name = f"{operation} {ctx.gateway.model_name}"
        span = self._tracer.start_span(
            name,
            extract({"traceparent": ctx.traceparent} if ctx.traceparent else {}),
            SpanKind.SERVER,
            attributes,
            start_time=time.time_ns() - int((time.monotonic() - ctx.began_at) * 1e9),
        )
        if ctx.status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        """Send what is still held."""
        self._provider.shutdown()


def _attributes(ctx: "RequestContext") -> dict[str, Any]:
    attributes: dict[str, Any] = {"headrace.request_id": ctx.id, "headrace.key": ctx.key.name}
    if ctx.protocol == "http":
        attributes |= {"http.route": ctx.route, "http.response.status_code": ctx.status}
    else:
        attributes |= {"rpc.system.name": ctx.protocol, "rpc.method": ctx.route}
    if ctx.error:
        attributes["error.type"] = ctx.error.code or str(ctx.status)
    if ctx.generations or ctx.route in _OPERATIONS:
        embeds = any(g.prompts[0].embedding is not None for g in ctx.generations)
        operation = "embeddings" if embeds else _OPERATIONS.get(ctx.route, "text_completion")
        attributes["gen_ai.operation.name"] = operation
        attributes["gen_ai.provider.name"] = "headrace"
        attributes["gen_ai.request.model"] = ctx.gateway.model_name
    for field in _REQUEST_FIELDS if ctx.params else ():
        if (value := getattr(ctx.params, field)) is not None and abs(value) < 1 << 63:
            attributes[f"gen_ai.request.{field}"] = value
    for generation in ctx.generations[-1:]:
        attributes["gen_ai.request.choice.count"] = generation.n
        attributes["gen_ai.response.model"] = ctx.gateway.model_name
        attributes["gen_ai.usage.input_tokens"] = generation.prompt_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = generation.cached_tokens
        attributes["gen_ai.usage.output_tokens"] = generation.generated_tokens
        if generation.first_token_at is not None:
            first_token = generation.first_token_at - ctx.began_at
            attributes["gen_ai.response.time_to_first_chunk"] = first_token
    return attributes

"""OpenTelemetry spans with the GenAI conventions, written whole when a request has ended."""

import time
from typing import Any

from headrace.app.telemetry.record import RequestRecord
from headrace.engine.errors import StartupError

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

    def record(self, request: RequestRecord, model_name: str) -> None:
        from opentelemetry.propagate import extract
        from opentelemetry.trace import SpanKind, StatusCode

        attributes, name = _attributes(request, model_name), request.route
        if operation := attributes.get("gen_ai.operation.name"):
            name = f"{operation} {model_name}"
        span = self._tracer.start_span(
            name,
            extract({"traceparent": request.traceparent} if request.traceparent else {}),
            SpanKind.SERVER,
            attributes,
            start_time=time.time_ns() - int((time.monotonic() - request.began_at) * 1e9),
        )
        if request.status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        """Send what is still held."""
        self._provider.shutdown()


def _attributes(request: RequestRecord, model_name: str) -> dict[str, Any]:
    attributes: dict[str, Any] = {"headrace.request_id": request.id, "headrace.key": request.tenant}
    if request.protocol == "http":
        attributes |= {"http.route": request.route, "http.response.status_code": request.status}
    else:
        attributes |= {"rpc.system.name": request.protocol, "rpc.method": request.route}
    if request.error:
        attributes["error.type"] = request.error.code or str(request.status)
    if request.generations or request.route in _OPERATIONS:
        embeds = any(g.prompts[0].embedding is not None for g in request.generations)
        operation = "embeddings" if embeds else _OPERATIONS.get(request.route, "text_completion")
        attributes["gen_ai.operation.name"] = operation
        attributes["gen_ai.provider.name"] = "headrace"
        attributes["gen_ai.request.model"] = model_name
    for field in _REQUEST_FIELDS if request.params else ():
        if (value := getattr(request.params, field)) is not None and abs(value) < 1 << 63:
            attributes[f"gen_ai.request.{field}"] = value
    for generation in request.generations[-1:]:
        attributes["gen_ai.request.choice.count"] = generation.n
        attributes["gen_ai.response.model"] = model_name
        attributes["gen_ai.usage.input_tokens"] = generation.prompt_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = generation.cached_tokens
        attributes["gen_ai.usage.output_tokens"] = generation.generated_tokens
        if generation.first_token_at is not None:
            first_token = generation.first_token_at - request.began_at
            attributes["gen_ai.response.time_to_first_chunk"] = first_token
    return attributes

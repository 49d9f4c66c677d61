"""GET /health, /ready and /metrics"""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Authenticated

router = APIRouter()


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(ctx: Authenticated) -> JsonReply:
    """503 once the engine is stuck or dead. Load never turns it red."""
    if fault := ctx.gateway.engine.fault():
        return JsonReply({"status": "failed", "reason": fault}, 503)
    return JsonReply({"status": "ok"})


@router.get("/ready")
@router.head("/ready", include_in_schema=False)
async def ready(ctx: Authenticated) -> JsonReply:
    """As /health, and 503 while draining too."""
    if ctx.gateway.draining:
        return JsonReply({"status": "draining"}, 503)
    return await health(ctx)


@router.get("/metrics", response_class=Response)
async def metrics(ctx: Authenticated) -> Response:
    """In Prometheus' text format."""
    text = generate_latest(ctx.gateway.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

"""Routes for probes, dashboards and operators."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Authenticated, Metered
from headrace.app.telemetry.metrics import OneKeysView
from headrace.app.version import version

router = APIRouter()


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(ctx: Authenticated) -> JsonReply:
    """503 once the engine is stuck or dead. Load never turns it red."""
    if fault := ctx.gateway.fault():
        return JsonReply({"status": "failed", "reason": fault}, 503)
    return JsonReply({"status": "ok"})


@router.get("/ready")
@router.head("/ready", include_in_schema=False)
async def ready(ctx: Authenticated) -> JsonReply:
    """As /health, and 503 while draining too."""
    if ctx.gateway.draining:
        return JsonReply({"status": "draining"}, 503)
    return await health(ctx)


@router.get("/ping")
@router.post("/ping", include_in_schema=False)
async def ping(ctx: Authenticated) -> JsonReply:
    """/health, under the name that vLLM and SageMaker give it."""
    return await health(ctx)


@router.get("/version")
async def installed_version(ctx: Authenticated) -> JsonReply:
    """Headrace's own."""
    return JsonReply({"version": version()})


@router.get("/load")
async def load(ctx: Authenticated) -> JsonReply:
    """How many requests, of every key, are running or waiting."""
    return JsonReply({"server_load": len(ctx.gateway.requests)})


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(ctx: Metered) -> JsonReply:
    """Forget this key's prompts, in every tier. Other keys and running requests keep theirs."""
    await ctx.gateway.models.flush_cache(ctx.tenant)
    return JsonReply({"success": True})


@router.get("/metrics", response_class=Response)
async def metrics(ctx: Authenticated) -> Response:
    """In Prometheus' text format. A key of the keys file sees no other's use, unless an admin."""
    registry = ctx.gateway.metrics.registry
    text = generate_latest(registry if ctx.key.sees_all_use else OneKeysView(registry, ctx.tenant))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

"""vLLM's routes that load and unload LoRA adapters."""

import logging

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from headrace.app.errors import ApiError
from headrace.app.gateway.context import RequestContext
from headrace.app.http.routing import JsonRoute, Metered, Schema
from headrace.engine.errors import InvalidRequestError

logger = logging.getLogger("headrace")
router = APIRouter(route_class=JsonRoute)


class UnloadAdapterRequest(Schema):
    lora_name: str
    model: str | None = None  # its base, on a server that has several


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: str
    load_inplace: bool = False


@router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
async def load_lora_adapter(ctx: Metered, request: LoadAdapterRequest) -> str:
    """Serve an adapter from within `--lora-dir`. With `load_inplace`, it may replace another."""
    await _choose_base(ctx, request)
    name = request.lora_name
    if name in ctx.model.names:
        raise InvalidRequestError(f"{name!r} is a name of the base model", "lora_name")
    if (owner := ctx.gateway.models.named(name)) not in (None, ctx.model):
        raise InvalidRequestError(f"{name!r} is taken by {owner and owner.name!r}", "lora_name")
    await ctx.model.engine.adapters.load(name, request.lora_path, replace=request.load_inplace)
    return _report(ctx, name, "loaded")


@router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
async def unload_lora_adapter(ctx: Metered, request: UnloadAdapterRequest) -> str:
    """Forget an adapter's name. Requests and sessions that are using it go on."""
    await _choose_base(ctx, request)
    await ctx.model.engine.adapters.unload(request.lora_name)
    return _report(ctx, request.lora_name, "unloaded")


async def _choose_base(ctx: RequestContext, request: UnloadAdapterRequest) -> None:
    """Unless the request names one, it is the adapter's own, or the first that takes adapters."""
    models = ctx.gateway.models
    owners = [model for model in models if request.lora_name in model.adapters]
    takers = [model for model in models if model.settings.lora_dir]
    base = models.find(request.model) if request.model else [*owners, *takers, ctx.model][0]
    if base.settings.lora_dir is None:
        message = "Adapters can be loaded and unloaded only on a server started with --lora-dir."
        raise ApiError(403, message, code="lora_updates_disabled")
    if not ctx.key.admin:
        message = "All keys share the adapters, so this needs a key with admin = true in --keys."
        raise ApiError(403, message, code="admin_key_required")
    await ctx.use_model(base)


def _report(ctx: RequestContext, name: str, change: str) -> str:
    logger.info(f"adapter {change}", extra={"fields": {"adapter": name, "key": ctx.tenant}})
    return f"Success: LoRA adapter '{name}' {change}."

"""GET /v1/models"""

from typing import Any

from fastapi import APIRouter

from headrace.app.gateway.gateway import Gateway
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Authenticated

router = APIRouter()


@router.get("/v1/models")
async def list_models(ctx: Authenticated) -> JsonReply:
    """The one served model, under each of its names, and then its adapters."""
    names = [*ctx.gateway.model_names, *ctx.gateway.engine.adapters.loaded]
    cards = [_card(ctx.gateway, name) for name in names]
    return JsonReply({"object": "list", "data": cards})


@router.get("/v1/models/{model:path}")
async def retrieve_model(ctx: Authenticated, model: str) -> JsonReply:
    ctx.gateway.check_model(model)
    return JsonReply(_card(ctx.gateway, model or ctx.gateway.model_name))


def _card(gateway: Gateway, name: str) -> dict[str, Any]:
    adapter = gateway.engine.adapters.loaded.get(name)
    return {
        "id": name,
        "object": "model",
        "created": int(gateway.started_at),
        "owned_by": "headrace",
        "max_model_len": gateway.engine.limits.max_model_len,
        **({"parent": gateway.model_name, "root": adapter.source} if adapter else {}),
    }

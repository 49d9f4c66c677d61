"""GET /v1/models"""

from typing import Any

from fastapi import APIRouter

from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.served_model import ServedModel
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Authenticated

router = APIRouter()


@router.get("/v1/models")
async def list_models(ctx: Authenticated) -> JsonReply:
    """Each served model, under each of its names, and then its adapters."""
    cards = [
        _card(ctx.gateway, model, name)
        for model in ctx.gateway.models
        for name in (*model.names, *model.engine.adapters.loaded)
    ]
    return JsonReply({"object": "list", "data": cards})


@router.get("/v1/models/{model:path}")
async def retrieve_model(ctx: Authenticated, model: str) -> JsonReply:
    ctx.choose_model(model)
    return JsonReply(_card(ctx.gateway, ctx.model, model or ctx.model.name))


def _card(gateway: Gateway, model: ServedModel, name: str) -> dict[str, Any]:
    adapter = model.engine.adapters.loaded.get(name)
    inputs = ["text", "image"] if model.engine.info.vision else ["text"]
    return {
        "id": name,
        "object": "model",
        "created": int(gateway.started_at),
        "owned_by": "headrace",
        "max_model_len": model.engine.limits.max_model_len,
        "architecture": {"input_modalities": inputs},  # as OpenRouter gives it
        **({"parent": model.name, "root": adapter.source} if adapter else {}),
    }

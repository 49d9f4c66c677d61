"""GET /v1/models"""

from typing import Any

from fastapi import APIRouter

from headrace.app.gateway.gateway import Gateway
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Authenticated

router = APIRouter()


@router.get("/v1/models")
async def list_models(ctx: Authenticated) -> JsonReply:
    """The one served model."""
    return JsonReply({"object": "list", "data": [_card(ctx.gateway)]})


@router.get("/v1/models/{model:path}")
async def retrieve_model(ctx: Authenticated, model: str) -> JsonReply:
    ctx.gateway.check_model(model)
    return JsonReply(_card(ctx.gateway))


def _card(gateway: Gateway) -> dict[str, Any]:
    return {
        "id": gateway.model_name,
        "object": "model",
        "created": int(gateway.started_at),
        "owned_by": "headrace",
        "max_model_len": gateway.engine.limits.max_model_len,
    }

"""GET /v1/models"""

from typing import Any

from fastapi import APIRouter

from app.gateway import Gateway
from app.http.replies import JsonReply
from app.http.routing import Authenticated

router = APIRouter()


@router.get("/v1/models")
async def list_models(call: Authenticated) -> JsonReply:
    """The one served model."""
    return JsonReply({"object": "list", "data": [_card(call.gateway)]})


@router.get("/v1/models/{model:path}")
async def retrieve_model(call: Authenticated, model: str) -> JsonReply:
    call.gateway.check_model(model)
    return JsonReply(_card(call.gateway))


def _card(gateway: Gateway) -> dict[str, Any]:
    return {
        "id": gateway.model_name,
        "object": "model",
        "created": int(gateway.started_at),
        "owned_by": "headrace",
        "max_model_len": gateway.engine.limits.max_model_len,
    }

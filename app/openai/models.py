"""GET /v1/models"""

from typing import Any

from fastapi import APIRouter

from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.served_model import Job, ServedModel
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import Authenticated

router = APIRouter()

_OUTPUTS: dict[Job, str] = {"embed": "embeddings", "score": "scores", "classify": "classes"}


@router.get("/v1/models")
async def list_models(ctx: Authenticated) -> JsonReply:
    """Each served model, under each of its names, and then its adapters."""
    cards = [
        _card(ctx.gateway, model, name)
        for model in ctx.gateway.models
        for name in (*model.names, *model.adapters)
    ]
    return JsonReply({"object": "list", "data": cards})


@router.get("/v1/models/{model:path}")
async def retrieve_model(ctx: Authenticated, model: str) -> JsonReply:
    found = ctx.gateway.models.find(model)
    return JsonReply(_card(ctx.gateway, found, model or found.name))


def _card(gateway: Gateway, model: ServedModel, name: str) -> dict[str, Any]:
    adapter = model.adapters.get(name)
    inputs = ["text", "image"] if model.takes_images else ["text"]
    output = next((kind for job, kind in _OUTPUTS.items() if model.fitness(job) == 2), "text")
    return {
        "id": name,
        "object": "model",
        "created": int(gateway.started_at),
        "owned_by": "headrace",
        "max_model_len": model.limits.max_model_len,
        "loaded": model.is_loaded,
        # As OpenRouter gives it.
        "architecture": {"input_modalities": inputs, "output_modalities": [output]},
        **({"alias_of": model.name} if name in model.names[1:] else {}),
        **({"parent": model.name, "root": adapter.source} if adapter else {}),
    }

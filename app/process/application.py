"""The HTTP application: every route, behind the middleware."""

from fastapi import FastAPI, Request
from starlette.datastructures import State
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from headrace.app import anthropic, web
from headrace.app.batches import routes as batches
from headrace.app.errors import ApiError
from headrace.app.gateway.gateway import Gateway
from headrace.app.http import status
from headrace.app.http.middleware import RequestMiddleware
from headrace.app.http.replies import JsonReply, error_reply
from headrace.app.http.root_path import RootPathMiddleware
from headrace.app.openai import (
    adapters,
    chat,
    completions,
    embeddings,
    models,
    responses,
    scoring,
    sessions,
    tokenize,
)
from headrace.app.version import version

_ROUTERS = (
    chat.router,
    completions.router,
    embeddings.router,
    scoring.router,
    responses.router,
    responses.conversation_router,
    anthropic.router,
    sessions.router,
    batches.router,
    batches.upload_router,
    models.router,
    adapters.router,
    tokenize.router,
    status.router,
    web.router,
)
_ERROR = {"description": "A JSON object whose `error.message` names the cause."}


def create_app(gateway: Gateway, state: State) -> ASGIApp:
    """`state` is where routes find their stores."""
    root_path = gateway.settings.root_path.rstrip("/")
    api = FastAPI(
        title="Headrace",
        version=version(),
        servers=[{"url": root_path}] if root_path else None,
        docs_url=None,  # its page loads scripts from another site
        redoc_url=None,
        responses={"4XX": _ERROR, "5XX": _ERROR},  # or FastAPI lists a 422 that we never send
        exception_handlers={HTTPException: _routing_error},
        telemetry={"tracing": False, "metrics": False, "logs": False},  # ours covers gRPC too
    )
    api.state = state
    for router in _ROUTERS:
        api.include_router(router)
    api.add_middleware(RequestMiddleware, gateway=gateway)
    if origins := gateway.settings.allowed_origins:  # outermost, so that a page can read errors
        everything = ["*"]
        api.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=everything,
            allow_headers=everything,
            expose_headers=everything,
        )
    return RootPathMiddleware(api, root_path) if root_path else api


async def _routing_error(request: Request, error: HTTPException) -> JsonReply:
    path = request.scope["path"]
    message = f"{error.detail}: {request.method} {path}"
    return error_reply(ApiError(error.status_code, message, headers=error.headers), path)

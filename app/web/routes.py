"""Serves the playground's files, and parses Markdown for it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import Response

from headrace.app.http.replies import JsonReply
from headrace.app.web import markdown

_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Own files and own origin only. Trusted Types make the browser refuse any string used as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old scripts with new
}
# A request picks from this table; its path never reaches the file system.
_FILES = {
    path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
    for path in Path(__file__).with_name("static").iterdir()
    if path.suffix in _MEDIA_TYPES
}
# One thread of its own, so that many texts at once hold up only other texts.
_PARSER = ThreadPoolExecutor(1, "headrace-markdown")

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return await static_file("index.html")


@router.api_route("/static/{name}", methods=["GET", "HEAD"])
async def static_file(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404, "The playground has no such file")
    content, media_type = _FILES[name]
    return Response(content, media_type=media_type, headers=_HEADERS)


@router.post("/playground/markdown")
async def parse_markdown(request: Request) -> JsonReply:
    source = await request.body()
    blocks = await asyncio.get_running_loop().run_in_executor(_PARSER, markdown.parse, source)
    return JsonReply({"blocks": blocks})

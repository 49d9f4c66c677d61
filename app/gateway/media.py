"""Images in a chat: from their URLs, within the server's limits, to their places in a prompt."""

import asyncio
import base64
import ssl
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

from headrace.app.chat.conversation import ImagePart
from headrace.app.gateway.limits import check_limit
from headrace.app.gateway.served_model import ServedModel
from headrace.app.settings import Settings
from headrace.engine.errors import InvalidRequestError
from headrace.engine.inputs import Prompt
from headrace.engine.scheduling.executor import FairExecutor

if TYPE_CHECKING:
    import httpx

_PARAM = "messages"
_FETCH_SECONDS = 20.0  # for all of a request's images
_MOST_REDIRECTS = 5
_DEFAULT_PORTS = {"http": 80, "https": 443}

# One thread, so that one image at a time is held at its full size. Keys take turns at it.
_DECODER = FairExecutor("headrace-images", threads_each=1, threads_in_all=1)


async def attach_images(
    model: ServedModel, token_ids: Sequence[int], images: Sequence[ImagePart]
) -> Prompt:
    """`token_ids` holds one image token for each image."""
    # Here, since a server of text never needs Pillow.
    from headrace.engine.frontend.images import Picture, build_prompt

    engine, settings = model.engine, model.settings
    check_limit(settings, "max_images", len(images), "images", _PARAM)
    try:
        async with asyncio.timeout(_FETCH_SECONDS):
            files = [await _read(image.url, settings) for image in images]
    except TimeoutError:
        message = f"the images did not arrive within {_FETCH_SECONDS:g} s"
        raise InvalidRequestError(message, _PARAM) from None
    tiles = engine.options.max_image_tiles
    pictures = [
        Picture(file, tiles if image.detail == "high" else 1, image.detail == "low")
        for file, image in zip(files, images, strict=True)
    ]
    limits = (engine.limits.max_model_len, settings.max_image_pixels)
    return await asyncio.get_running_loop().run_in_executor(
        _DECODER, build_prompt, engine.info, token_ids, pictures, *limits
    )


async def _read(url: str, settings: Settings) -> bytes:
    if url[:5].lower() != "data:":
        return await _fetch(url, settings)
    file = await asyncio.to_thread(_decode_data_url, url)
    _check_bytes(len(file), settings)
    return file


def _decode_data_url(url: str) -> bytes:
    """The stated media type counts for nothing: the file itself says what it is."""
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise InvalidRequestError("an image's data URL must begin data:image/...;base64,", _PARAM)
    try:
        text = b"".join(unquote_to_bytes(payload).split()).rstrip(b"=")
        return base64.b64decode(text + b"=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise InvalidRequestError("an image's data URL is not valid base64", _PARAM) from error


async def _fetch(address: str, settings: Settings) -> bytes:
    import httpx

    try:
        url = _allowed(httpx.URL(address), settings)
        # Uncompressed, so that the bytes counted are the bytes held.
        headers = {"accept": "image/*", "accept-encoding": "identity"}
        tls = await asyncio.to_thread(_tls_context)
        async with httpx.AsyncClient(headers=headers, verify=tls, timeout=None) as client:
            for _ in range(_MOST_REDIRECTS + 1):
                async with client.stream("GET", url, follow_redirects=False) as reply:
                    if reply.next_request is None:
                        return await _read_reply(reply, settings)
                    url = _allowed(reply.next_request.url, settings)
    except InvalidRequestError:
        raise
    except (httpx.InvalidURL, ValueError) as error:
        raise InvalidRequestError("an image's URL is not valid", _PARAM) from error
    except httpx.HTTPError as error:
        message = f"an image could not be fetched: {type(error).__name__}"
        raise InvalidRequestError(message, _PARAM) from error
    raise InvalidRequestError(f"an image's URL redirects over {_MOST_REDIRECTS} times", _PARAM)


def _allowed(url: "httpx.URL", settings: Settings) -> "httpx.URL":
    """An entry is a whole host name, with or without a port."""
    if url.scheme not in _DEFAULT_PORTS:
        raise InvalidRequestError("an image's URL must be a data, http or https URL", _PARAM)
    port = _DEFAULT_PORTS[url.scheme] if url.port is None else url.port
    if not 0 < port < 1 << 16:
        raise ValueError(port)
    entries = {entry.lower() for entry in settings.allowed_media_domains}
    if entries.isdisjoint((url.host, f"{url.host}:{port}")):
        raise InvalidRequestError(
            f"images are not fetched from {url.host!r}: send a data URL, or have the host "
            "listed in --allowed-media-domains",
            _PARAM,
        )
    return url


async def _read_reply(reply: "httpx.Response", settings: Settings) -> bytes:
    if reply.status_code != 200:
        message = f"an image could not be fetched: {reply.url.host} answered {reply.status_code}"
        raise InvalidRequestError(message, _PARAM)
    file = bytearray()
    async for piece in reply.aiter_raw():
        file += piece
        _check_bytes(len(file), settings)
    return bytes(file)


def _check_bytes(size: int, settings: Settings) -> None:
    check_limit(settings, "max_image_bytes", size, "bytes or more in an image", _PARAM)


@cache
def _tls_context() -> ssl.SSLContext:
    """Reading the certificates would hold up the event loop."""
    import httpx

    return httpx.create_ssl_context()

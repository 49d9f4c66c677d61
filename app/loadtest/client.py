"""Sending one request and timing it.

The client is aiohttp, because httpx spends over three times the processor time on a streamed
chunk, and a load tester often shares its cores with the server.
"""

import asyncio
import json
import math
import os
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Literal, Self

import aiohttp
import orjson
from yarl import URL

from headrace.app.loadtest.bodies import Body
from headrace.app.loadtest.errors import LoadTestError
from headrace.app.loadtest.replies import Reply, ReplyError, error_message, printable

_REFUSALS = (429, 503)
_PROXY_FAULTS = (502, 504)
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30.0
_LISTING_TIMEOUT = 30.0


@dataclass(slots=True)
class Sample:
    """What became of a request. Times are seconds from when it was due, so retries count."""

    outcome: Literal["succeeded", "refused", "error"]
    cause: str = ""
    retries: int = 0
    latency: float = 0.0
    ttft: float | None = None
    tpot: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cut_short: bool = False
    token_times: Sequence[float] = ()  # by time.perf_counter; only if the caller asked


class Client:
    """Each request opens its own connection, as separate users' requests do."""

    def __init__(
        self, url: str, api_key: str | None = None, timeout: float = 600.0, retries: int = 0
    ) -> None:
        self.url = _api_root(url)
        self._timeout, self._retries = timeout, retries
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if api_key := (api_key or "").strip():
            if not (api_key.isascii() and api_key.isprintable()):
                raise LoadTestError("the API key holds characters that a header cannot carry")
            self._headers["Authorization"] = f"Bearer {api_key}"

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def first_model(self) -> str:
        url = self.url / "models"
        try:
            async with (
                asyncio.timeout(min(self._timeout, _LISTING_TIMEOUT)),
                self._session.get(url, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    raise LoadTestError(f"{url} answered {await _status_cause(response)}")
                cards = orjson.loads(await response.read())["data"]
                return str(next(filter(_writes_text, cards), cards[0])["id"])
        except (aiohttp.ClientError, OSError) as error:
            raise LoadTestError(f"cannot reach {url}: {_connection_cause(error)}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise LoadTestError(f"{url} lists no model: name one with --model") from error

    async def send(self, body: Body, due: float | None = None, *, trace: bool = False) -> Sample:
        """`due` is by `time.perf_counter`; by default, now. `trace` keeps each chunk's time."""
        due = time.perf_counter() if due is None else due
        deadline, retries = due + self._timeout, 0
        while True:
            try:
                async with asyncio.timeout(deadline - time.perf_counter()):
                    sample, retry_after = await self._attempt(body, due)
            except TimeoutError:
                sample, retry_after = Sample("error", f"no end within {self._timeout:g} s"), None
            sample.retries = retries
            if not trace:
                sample.token_times = ()
            if retry_after is None or retries == self._retries:
                return sample
            backoff = min(_FIRST_BACKOFF * 2 ** min(retries, 16), _LONGEST_BACKOFF)
            # Jitter only lengthens a wait, so that Retry-After still holds.
            wait = max(retry_after, backoff) + random.uniform(0, backoff / 4)
            if time.perf_counter() + wait >= deadline:
                return sample
            await asyncio.sleep(wait)
            retries += 1

    async def _attempt(self, body: Body, due: float) -> tuple[Sample, float | None]:
        """Also returns the least wait before another try, or None if that would be no use."""
        url = self.url / ("chat/completions" if "messages" in body else "completions")
        try:
            response = await self._session.post(url, data=_encode(body), allow_redirects=False)
        except (aiohttp.ClientError, OSError) as error:
            return Sample("error", _connection_cause(error)), 0.0
        async with response:
            try:
                if response.status == 200:
                    return _success(await _read(response, body["stream"]), body, due), None
                cause = await _status_cause(response)
            except (aiohttp.ClientError, OSError):
                return Sample("error", "the connection broke during the reply"), None
            except ReplyError as error:
                return Sample("error", str(error)), None
        sample = Sample("refused" if response.status in _REFUSALS else "error", cause)
        if response.status in _REFUSALS + _PROXY_FAULTS:
            return sample, retry_after_seconds(response.headers.get("Retry-After", ""))
        return sample, None


def retry_after_seconds(header: str) -> float:
    """The header holds seconds or a date. Anything else asks for no wait."""
    with suppress(ValueError):
        return max(seconds, 0.0) if math.isfinite(seconds := float(header)) else 0.0
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0.0)
    return 0.0


def _api_root(text: str) -> URL:
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError as error:
        raise LoadTestError(f"{text!r} is not a URL: {error}") from error
    if url.user or url.password or url.query_string:  # they would be saved with the results
        raise LoadTestError("the URL must hold no credentials and no query: use --api-key")
    if url.scheme not in ("http", "https") or not url.host:
        raise LoadTestError(f"{text!r} is not an http or https URL")
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return url.with_path(path if "v1" in path.split("/") else f"{path}/v1")


def _encode(body: Body) -> bytes:
    try:
        return orjson.dumps(body)
    except TypeError:  # scraped datasets hold lone surrogates; the server may judge them
        return json.dumps(body).encode()


async def _read(response: aiohttp.ClientResponse, stream: bool) -> Reply:
    reply = Reply()
    if not stream:
        reply.take(await response.read(), time.perf_counter())
    elif response.content_type == "application/json":
        raise ReplyError("the server did not stream its reply: try --no-stream")
    else:
        while piece := await response.content.readany():
            reply.feed(piece, time.perf_counter())
        reply.feed(b"\n", time.perf_counter())
    if not (reply.finished or (reply.token_times and not stream)):
        raise ReplyError("the reply ended before it was finished")
    return reply


def _success(reply: Reply, body: Body, due: float) -> Sample:
    sample = Sample("succeeded", latency=time.perf_counter() - due, token_times=reply.token_times)
    sample.input_tokens, sample.output_tokens = reply.input_tokens, reply.output_tokens
    length = (reply.output_tokens or 0) / body.get("n", 1)  # hypotheses advance side by side
    sample.cut_short = body.get("ignore_eos", False) and 0 < length < body["max_tokens"]
    if body["stream"]:
        times = reply.token_times or [due + sample.latency]
        sample.ttft = times[0] - due
        sample.tpot = (times[-1] - times[0]) / (length - 1) if length > 1 else None
    return sample


async def _status_cause(response: aiohttp.ClientResponse) -> str:
    message = error_message(await response.read()) or printable(response.reason or "")
    hint = " (see --api-key)" if response.status == 401 else ""
    return f"{response.status}: {message}{hint}"


def _connection_cause(error: Exception) -> str:
    if type(error) is aiohttp.ClientConnectorError and error.errno:  # its own text hides the cause
        return os.strerror(error.errno)
    return printable(str(error)) or type(error).__name__


def _writes_text(card: Body) -> bool:
    return "text" in (card.get("architecture") or {}).get("output_modalities", ["text"])

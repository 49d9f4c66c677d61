"""Runs background responses in the engine's spare capacity, on whichever server can."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from contextvars import Context
from itertools import islice

import orjson
from fastapi import Response

from headrace.app.errors import ApiError, as_api_error
from headrace.app.gateway.background import BackgroundContext
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.keys import Key
from headrace.app.gateway.turn import omission_headers, render_prompt
from headrace.app.http.replies import JsonReply
from headrace.app.http.routing import read_request
from headrace.app.http.streams import EventStream, event
from headrace.app.openai.responses.exchange import Exchange
from headrace.app.openai.responses.history import History
from headrace.app.openai.responses.jobs import Job, Jobs
from headrace.app.openai.responses.listing import Json
from headrace.app.openai.responses.replay import Replay
from headrace.app.openai.responses.request import ResponsesRequest
from headrace.app.openai.responses.store import Stored
from headrace.app.openai.responses.writer import ResponseWriter, blank_response, error_event
from headrace.app.storage.data_dir import StorageError
from headrace.app.storage.quota import StorageQuota
from headrace.engine.errors import ContextLengthError

_RETRY_AFTER = 1.0  # seconds
_LOOK_AGAIN = 0.25  # seconds; another server may be writing the events that a stream waits for
_EXPIRE_AFTER = 60.0  # seconds
_PATIENCE = 24 * 3600  # seconds that a response waits for a server with its model and key


class BackgroundResponses:
    def __init__(self, gateway: Gateway, jobs: Jobs, quota: StorageQuota) -> None:
        self._gateway = gateway
        self._jobs = jobs
        self._quota = quota
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._written = asyncio.Event()  # replaced each time that it is set
        self._stopped = False
        self._next_expiry = 0.0
        # More of one key's would only wait in the engine, each with a lock and its tokens.
        window = 2 * gateway.models.largest_batch
        self._places: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(window))

    async def create(self, ctx: RequestContext, exchange: Exchange) -> Response:
        """Stores a request that can be answered, and replies before it is."""
        request, conversation = exchange.request, exchange.conversation()
        params = request.to_params()
        ctx.check(params)
        # Of a model that was never loaded there is no tokenizer, so such a response fails later.
        if params.truncate_prompt_tokens is None and ctx.model.loads:
            chat = await render_prompt(ctx.model, conversation, must_fit=True)
            length, context = len(chat.prompt.token_ids), ctx.model.engine.limits.max_model_len
            if length >= context:
                raise ContextLengthError(context, f"but the input has {length}", "input")
        response = blank_response(ctx.model_name, request) | {"status": "queued"}
        job = Job(response["id"], ctx.tenant)
        # Its history is its own copy, so that it holds on to nothing that should be evicted.
        history = History(None, exchange.history.messages(), exchange.history.tools())
        stored = Stored(orjson.dumps(response), history, {}, orjson.dumps(exchange.items))
        seed = secrets.randbits(63) if request.seed is None else request.seed
        settled = {"input": exchange.tool_items(), "model": ctx.model_name, "seed": seed}
        body = orjson.dumps(request.given | settled)
        await self._quota.check(ctx.tenant, stored.size() + len(body))
        await self._jobs.create(job, body, stored, request.stream)
        self._launch(job)
        ctx.release()  # or its stream would hold the place that the job waits for
        headers = omission_headers(conversation)
        if request.stream:
            return await self.stream(ctx, job.id, -1, headers)
        return Response(stored.body, headers=headers, media_type=JsonReply.media_type)

    async def stream(
        self,
        ctx: RequestContext,
        response_id: str,
        after: int,
        headers: dict[str, str] | None = None,
    ) -> Response:
        """Sends the events that follow number `after`, as they are written."""
        job = Job(response_id, ctx.tenant)
        first = await self._jobs.events(job, after)  # before the headers, so that a 404 is one

        async def rendered() -> AsyncIterator[bytes]:
            nonlocal after
            (events, ended), written = first, self._written
            while True:
                if events:
                    after = events[-1]["sequence_number"]
                    yield b"".join(event(data, data["type"]) for data in events)
                elif not ended:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(written.wait(), _LOOK_AGAIN)
                if ended:
                    return
                if self._gateway.draining:
                    message = "The server is shutting down. Resume the stream with starting_after."
                    raise ApiError(503, message, code="draining")
                written = self._written
                events, ended = await self._jobs.events(job, after)

        def failure(error: ApiError) -> bytes:
            return event(error_event(error, after + 1), "error")

        return EventStream(ctx, rendered(), failure, headers=headers)

    async def cancel(self, tenant: str, response_id: str) -> bytes:
        body = await self._jobs.abort(Job(response_id, tenant), {"status": "cancelled"})
        self.interrupt(tenant, response_id)
        return body

    def interrupt(self, tenant: str, response_id: str) -> None:
        """Stops the work on a response that has been cancelled or deleted."""
        if task := self._tasks.get(Job(response_id, tenant)):
            task.cancel()
        self._wake_streams()

    async def keep_house(self) -> None:
        """Takes up what other servers, earlier or running, have begun or cancelled."""
        launched = set(self._tasks)
        unfinished = await self._jobs.unfinished()
        for job in launched.difference(unfinished):
            self.interrupt(job.tenant, job.id)
        for job in unfinished:
            self._launch(job)
        if time.monotonic() >= self._next_expiry:
            await self._jobs.expire()
            self._next_expiry = time.monotonic() + _EXPIRE_AFTER

    async def stop(self) -> None:
        self._stopped = True
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _launch(self, job: Job) -> None:
        if not self._stopped and job not in self._tasks:
            self._tasks[job] = task = asyncio.create_task(self._run(job), context=Context())
            task.add_done_callback(lambda _: self._tasks.pop(job))

    async def _run(self, job: Job) -> None:
        """Tries until the response has ended: a full disk or a missing model is not its fault."""
        while True:
            try:
                await self._attempt(job)
                return self._wake_streams()
            except StorageError:
                pass
            except Exception as error:
                if not (failure := as_api_error(error)).is_refusal:
                    await self._fail(job, failure)
            await asyncio.sleep(_RETRY_AFTER)

    async def _attempt(self, job: Job) -> None:
        if (needs := await self._jobs.needs(job)) is None:
            return
        key = await self._wait_until_served(job, *needs)
        async with self._places[job.tenant]:
            while (lock := self._jobs.database.folder.try_lock(job.id)) is None:
                await asyncio.sleep(_RETRY_AFTER)  # another server is answering it
            with lock:
                if found := await self._jobs.read(job):
                    body, stored, sent = found
                    request = await read_request(ResponsesRequest, body, self._gateway.settings)
                    await self._answer(job, key, request, stored, sent)

    async def _wait_until_served(self, job: Job, model_name: str, created_at: int) -> Key:
        """Returns the response's key, once this server has both that and its model."""
        gateway = self._gateway
        while True:
            key = gateway.keys.named(job.tenant)
            if key and gateway.models.named(model_name):
                return key
            if time.time() > created_at + _PATIENCE:
                raise ApiError(500, "No server with its model and key answered it within a day.")
            await asyncio.sleep(_RETRY_AFTER)

    async def _answer(
        self, job: Job, key: Key, request: ResponsesRequest, stored: Stored, sent: list[Json]
    ) -> None:
        while wait := key.quota.seconds_until_spare():
            await asyncio.sleep(wait)
        gateway, replay = self._gateway, Replay(sent)
        with BackgroundContext(gateway, key, "background", "/v1/responses", asyncio.Event()) as ctx:
            try:
                ctx.meter()
                key.quota.spend("requests", -1)  # it was counted when it was made
                await ctx.choose_model(request.model)
                exchange = Exchange(request, stored.history, [])
                turn = await exchange.begin(ctx, exchange.conversation())
                await self._jobs.begin(job)
                response = orjson.loads(stored.body) | {"status": "in_progress"}
                writer = ResponseWriter(ctx, request, response, turn)
                if request.stream:
                    await self._record(job, replay, islice(writer.begin(), 1, None))
                    async for piece in turn:
                        await self._record(job, replay, writer.add(piece))
                    replay.check_ended()
                else:
                    await writer.add_whole()
                await self._jobs.finish(job, response)
                ctx.status = 200
            except Exception as error:
                raise ctx.blame(error) from None

    async def _record(self, job: Job, replay: Replay, events: Iterable[Json]) -> None:
        # Each is copied before the next is made, since they share objects with the response.
        unsent = filter(None, map(replay.unsent, events))
        if copies := [orjson.loads(orjson.dumps(data)) for data in unsent]:
            await self._jobs.append(job, copies)
            self._wake_streams()

    async def _fail(self, job: Job, error: ApiError) -> None:
        code = "invalid_prompt" if error.status < 500 else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        with suppress(StorageError):  # then it is tried again
            try:
                await self._jobs.abort(job, failed)
            except StorageError:
                raise
            except ApiError:
                await self._jobs.forget(job)
        self._wake_streams()

    def _wake_streams(self) -> None:
        self._written.set()
        self._written = asyncio.Event()

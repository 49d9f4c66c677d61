"""vllm.grpc.engine.VllmEngine: what a fleet router, such as SMG, expects of a worker."""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import NoReturn
from weakref import WeakKeyDictionary, WeakSet

from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from headrace.app.errors import ApiError
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.gateway import Gateway
from headrace.app.rpc import kv_transfer, worker_info
from headrace.app.rpc.health import ailment
from headrace.app.rpc.images import read_images
from headrace.app.rpc.interceptor import UnimplementedError
from headrace.app.rpc.kv_events import KvEvents
from headrace.app.rpc.sampling import worker_params
from headrace.app.rpc.tokenizer_bundle import bundle_tokenizer
from headrace.app.rpc.worker_frames import frames
from headrace.app.telemetry.record import RequestRecord
from headrace.engine.errors import AbortedError, InvalidRequestError
from headrace.engine.inputs import Prompt


class WorkerService:
    def __init__(self, gateway: Gateway, kv_events: KvEvents) -> None:
        self._gateway = gateway
        self._kv_events = kv_events
        self._load = worker_info.LoadMeter(gateway)
        self._request_ids: WeakKeyDictionary[RequestRecord, str] = WeakKeyDictionary()
        self._aborted: WeakSet[RequestRecord] = WeakSet()
        self._last_received_at = 0.0
        self._tokenizer_pieces: list[common.GetTokenizerChunk] = []
        self._bundling = asyncio.Lock()

    async def Generate(
        self, ctx: RequestContext, request: pb.GenerateRequest
    ) -> AsyncIterator[pb.GenerateResponse]:
        _check_supported(request)
        ctx.kv_ticket = kv_transfer.read_ticket(ctx.model, request)
        await self._begin(ctx, request.request_id)
        params = worker_params(request.sampling_params, ctx.model)
        prompt = await self._prompt(ctx, request)
        try:
            await ctx.submit([prompt], params, streamed=request.stream)
        except AbortedError:
            if ctx not in self._aborted:
                raise
        if ctx in self._aborted:  # perhaps while there was nothing to stop yet
            ctx.abort()
        (generation,) = ctx.generations
        replies = frames(
            generation, stream=request.stream, abort_asked=lambda: ctx in self._aborted
        )
        if kv_transfer.is_prefill(ctx.model, request):
            return kv_transfer.with_ticket(replies, ctx.model, generation, prompt)
        return replies

    async def Embed(self, ctx: RequestContext, request: pb.EmbedRequest) -> pb.EmbedResponse:
        await self._begin(ctx, request.request_id)
        prompt = Prompt(request.tokenized.input_ids)
        try:
            generation = await ctx.run(partial(ctx.model.engine.submit_embedding, [prompt]))
            (result,) = await generation.results()
        except AbortedError as error:
            if ctx in self._aborted:
                raise ApiError(409, str(error), code="aborted") from None
            raise
        assert result.prompt.embedding is not None
        vector = result.prompt.embedding.tolist()
        return pb.EmbedResponse(
            embedding=vector, embedding_dim=len(vector), prompt_tokens=generation.prompt_tokens
        )

    async def Abort(self, ctx: RequestContext, request: pb.AbortRequest) -> pb.AbortResponse:
        """Ids that are unknown, or another key's, are passed over."""
        request_ids = set(request.request_ids)
        for other in self._gateway.requests:
            if other.tenant == ctx.tenant and self._request_ids.get(other) in request_ids:
                self._aborted.add(other)
                other.abort()
        return pb.AbortResponse()

    async def HealthCheck(self, ctx: RequestContext, request: object) -> pb.HealthCheckResponse:
        problem = ailment(self._gateway)
        return pb.HealthCheckResponse(healthy=problem is None, message=problem or "ok")

    async def GetModelInfo(self, ctx: RequestContext, request: object) -> pb.GetModelInfoResponse:
        return worker_info.model_info(ctx.model)

    async def GetServerInfo(self, ctx: RequestContext, request: object) -> pb.GetServerInfoResponse:
        return worker_info.server_info(self._gateway, self._last_received_at)

    async def GetLoads(
        self, ctx: RequestContext, request: pb.GetLoadsRequest
    ) -> pb.GetLoadsResponse:
        _check_rank(request.dp_rank, "dp_rank")
        return self._load.read()

    async def FlushCache(self, ctx: RequestContext, request: object) -> common.FlushCacheResponse:
        """Running requests keep their blocks, so only the tiers are waited for."""
        ctx.meter()
        await self._gateway.models.flush_cache(ctx.tenant)
        return common.FlushCacheResponse(success=True, message="the prefix cache was flushed")

    async def GetTokenizer(
        self, ctx: RequestContext, request: object
    ) -> AsyncIterator[common.GetTokenizerChunk]:
        async def pieces() -> AsyncIterator[common.GetTokenizerChunk]:
            for piece in self._tokenizer_pieces:
                yield piece

        async with self._bundling:
            if not self._tokenizer_pieces:
                engine = ctx.model.engine
                self._tokenizer_pieces = await asyncio.to_thread(
                    bundle_tokenizer, engine.tokenizer, engine.info.eos_token_ids
                )
        return pieces()

    async def SubscribeKvEvents(
        self, ctx: RequestContext, request: common.SubscribeKvEventsRequest
    ) -> AsyncIterator[common.KvEventBatch]:
        return self._kv_events.follow(ctx.tenant, request.start_sequence_number)

    async def StartProfile(self, ctx: RequestContext, request: object) -> NoReturn:
        raise UnimplementedError("This server has no remote profiler.")

    StopProfile = StartProfile

    async def _begin(self, ctx: RequestContext, request_id: str) -> None:
        self._last_received_at = time.time()
        if request_id:
            self._request_ids[ctx] = request_id
        await ctx.admit()

    async def _prompt(self, ctx: RequestContext, request: pb.GenerateRequest) -> str | Prompt:
        batches = (request.mm_inputs, *request.extra_mm_inputs)
        media = [batch for batch in batches if batch.ListFields()]
        if not request.HasField("tokenized"):
            if media:
                raise InvalidRequestError("mm_inputs needs a tokenized prompt", "mm_inputs")
            text: str = request.text
            return text
        token_ids = request.tokenized.input_ids
        if not media:
            return Prompt(token_ids)
        tiles = await asyncio.to_thread(read_images, ctx.model, token_ids, media)
        return Prompt(token_ids, tiles)


def _check_supported(request: pb.GenerateRequest) -> None:
    if request.media_refs.items:
        raise UnimplementedError("media_refs is not supported. Send inline tensors in mm_inputs.")
    _check_rank(request.data_parallel_rank, "data_parallel_rank")


def _check_rank(rank: int, param: str) -> None:
    if rank:
        raise InvalidRequestError(f"{param} must be 0: a worker is one engine", param)

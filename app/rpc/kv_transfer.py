"""Prefill and decode on different workers, as the router drives them.

It asks a prefill worker for one token, and gives the JSON of that reply to a decode worker.
"""

from collections.abc import AsyncIterator

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from headrace.app.gateway.served_model import ServedModel
from headrace.app.rpc.interceptor import UnimplementedError
from headrace.engine.frontend.generation import Generation
from headrace.engine.inputs import Prompt

# For a name that it does not know, the router passes the prefill worker's JSON on as it is.
_CONNECTOR = "HeadraceConnector"
_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def describe(model: ServedModel, info: pb.GetServerInfoResponse) -> None:
    """The router pairs only workers that agree on these."""
    settings, backend = model.settings, model.engine.backend
    if settings.kv_role:
        info.kv_connector, info.kv_role = _CONNECTOR, _ROLES[settings.kv_role]
        info.kv_cache_dtype = settings.kv_cache_dtype
        info.attention_backend = f"{backend.name}-{backend.instruction_set}"


def read_ticket(model: ServedModel, request: pb.GenerateRequest) -> str:
    ticket: str = request.kv_transfer_params_json
    if request.HasField("kv_transfer_params"):
        raise UnimplementedError("KV transfer needs kv_transfer_params_json; use a newer router.")
    if ticket and model.settings.kv_role != "decode":
        raise UnimplementedError("KV transfer needs a worker started with --kv-role decode.")
    media = request.mm_inputs
    lacks_pixels = media.ListFields() and not media.HasField("pixel_values")
    if lacks_pixels and model.settings.kv_role == "decode":  # so it could never compute them
        raise UnimplementedError("KV transfer does not take images. Use workers without a role.")
    return ticket


def is_prefill(model: ServedModel, request: pb.GenerateRequest) -> bool:
    is_one_token = request.sampling_params.max_tokens == 1 and not request.stream
    return model.settings.kv_role == "prefill" and is_one_token


async def with_ticket(
    frames: AsyncIterator[pb.GenerateResponse],
    model: ServedModel,
    generation: Generation,
    prompt: str | Prompt,
) -> AsyncIterator[pb.GenerateResponse]:
    images = prompt.images if isinstance(prompt, Prompt) else ()
    computed = Prompt(generation.prompts[0].token_ids, images)
    async for frame in frames:
        if frame.complete.index == 0 and frame.complete.finish_reason != "abort":
            ticket = await model.engine.offer_blocks(computed, generation.caller.tenant)
            if ticket:
                frame.complete.kv_transfer_params_json = ticket
        yield frame

"""What a router asks about a worker: its model, its settings and its load."""

import json
import time
from datetime import UTC, datetime

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.served_model import ServedModel
from headrace.app.rpc import kv_transfer
from headrace.app.rpc.images import takes_tiles
from headrace.app.version import version

_RATE_PERIOD = 1.0  # seconds; a shorter one would mostly measure where steps happen to end


def model_info(model: ServedModel) -> pb.GetModelInfoResponse:
    engine = model.engine
    info, tokenizer = engine.info, engine.tokenizer.pretrained
    defaults = {k: v for k, v in info.sampling_defaults.items() if k != "suppress_tokens"}
    return pb.GetModelInfoResponse(
        model_path=model.settings.model,
        served_model_name=model.name,
        tokenizer_path=str(engine.tokenizer.folder.absolute()),
        model_type=info.model_type,
        architectures=[info.architecture],
        is_generation=info.generates,
        supports_vision=takes_tiles(info),
        max_context_length=engine.limits.max_model_len,
        max_req_input_len=engine.limits.max_model_len,
        vocab_size=info.vocab_size,
        eos_token_ids=sorted(info.eos_token_ids),
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.bos_token_id,
        default_sampling_params_json=json.dumps(defaults) if defaults else "",
    )


def server_info(gateway: Gateway, last_received_at: float) -> pb.GetServerInfoResponse:
    engine = gateway.models.find(None).engine
    info = pb.GetServerInfoResponse(
        server_type="vllm-grpc",  # the protocol's name for itself
        active_requests=len(gateway.requests),
        is_paused=gateway.draining,
        last_receive_timestamp=last_received_at,
        uptime_seconds=time.time() - gateway.started_at,
        data_parallel_size=1,
        block_size=engine.limits.block_size,
        max_num_seqs=engine.limits.max_num_seqs,
        constrained_decoding_start="first_token",
    )
    if takes_tiles(engine.info):
        info.mm_item_limits = f"image={gateway.settings.max_images}"
        info.multimodal_encoder_dtype = "float32"
    kv_transfer.describe(gateway.models.find(None), info)
    return info


class LoadMeter:
    """The load of the whole engine, whichever protocol brought it."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._counted_at = time.monotonic()
        self._engine = gateway.models.find(None).engine
        self._counted = self._engine.stats().generated_tokens
        self._rate = 0.0

    def read(self) -> pb.GetLoadsResponse:
        stats, limits = self._engine.stats(), self._engine.limits
        load = pb.SchedulerLoad(
            num_running_reqs=stats.running,
            num_waiting_reqs=stats.waiting,
            num_total_reqs=stats.running + stats.waiting,
            num_used_tokens=stats.used_blocks * limits.block_size,
            max_total_num_tokens=limits.cache_tokens,
            token_usage=stats.used_blocks / stats.total_blocks,
            gen_throughput=self._tokens_per_second(stats.generated_tokens),
            cache_hit_rate=stats.cached_tokens / max(1, stats.prompt_tokens),
            utilization=stats.running / limits.max_num_seqs,
            max_running_requests=limits.max_num_seqs,
            num_waiting_uncached_tokens=self._queued_tokens(),
        )
        timestamp = datetime.now(UTC).isoformat()
        return pb.GetLoadsResponse(
            timestamp=timestamp, version=version(), dp_rank_count=1, loads=[load]
        )

    def _tokens_per_second(self, generated: int) -> float:
        """Since an earlier reading."""
        now = time.monotonic()
        if now - self._counted_at >= _RATE_PERIOD:
            self._rate = (generated - self._counted) / (now - self._counted_at)
            self._counted, self._counted_at = generated, now
        return self._rate

    def _queued_tokens(self) -> int:
        """An upper bound: a prompt's cache hits are known only once it runs."""
        generations = (
            generation for call in self._gateway.requests for generation in call.generations
        )
        return sum(g.prompt_tokens for g in generations if g.begun_at is None)

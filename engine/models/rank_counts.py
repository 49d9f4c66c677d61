"""How many ranks a model can be shared among."""

import math

from headrace.engine.backends import mxfp4
from headrace.engine.backends.parallel.shard import Shard
from headrace.engine.errors import StartupError
from headrace.engine.models.config import ModelConfig

ONLY_TUNED = "tensor parallelism needs the tuned path, and this model runs on transformers' modules"


def check_rank_count(size: int, config: ModelConfig) -> None:
    shared, narrowest = _shared_heads(config), config.mlp_size
    if width := config.expert_size:  # may be in MXFP4, whose blocks cannot be cut
        narrowest = width if width % mxfp4.BLOCK else width // mxfp4.BLOCK
    heads = f"{config.heads} heads and {config.kv_heads} KV heads"
    unrepeated = config.heads
    if any(map(config.is_recurrent, range(config.layers))):
        key_heads = config.size("linear_num_key_heads")
        heads += f", and {key_heads} key heads in its delta layers"
        unrepeated = math.gcd(config.heads, key_heads)

    def works(size: int) -> bool:
        shard = Shard(size - 1, size)
        has_tokens = shard.tokens(config.vocab_size).start < config.vocab_size
        even = unrepeated % size == 0 and all(map(shard.divides, shared))
        return even and has_tokens and size <= narrowest

    if not works(size):
        if size > narrowest:
            heads += f", and a width of {config.expert_size or config.mlp_size} in its MLPs"
        *first, last = (str(size) for size in range(1, config.heads + 1) if works(size))
        raise StartupError(
            f"tensor_parallel_size {size} cannot share out this model, with {heads}: "
            f"use {', '.join(first)}{' or ' * bool(first)}{last}"
        )


def _shared_heads(config: ModelConfig) -> set[int]:
    """The numbers of KV heads, which in Gemma 4 differ by layer."""
    values = config.values
    by_layer = (values.get("per_layer_config") or {}).values()
    counts = [layer.get("num_key_value_heads") for layer in by_layer]
    if values.get("attention_k_eq_v"):
        counts.append(values.get("num_global_key_value_heads"))
    return {config.kv_heads, *filter(None, counts)}

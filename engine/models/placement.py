"""Chooses the layers whose routed experts stay in host memory, when a card is too small for all."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from headrace.engine.errors import StartupError
from headrace.engine.models.blocks.experts import Experts
from headrace.engine.models.footprint import Footprint
from headrace.engine.models.parameters import dotted
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.options import EngineOptions

USUAL_CONTEXT = 32768  # that memory is kept for, if `max_model_len` does not say
_LEAST_CONTEXT = 4096  # for less, it is worth giving up the card's speed
WORKING_BYTES = 2 << 30  # the CUDA context, the sampler, graphs and a step's activations
_STATES = 16  # recurrent ones: of a few sequences, their prefixes and their drafts
_CACHE_MARGIN = 1.25  # for an MTP head's layer, and for cache groups that do not fill their blocks
_ROUTED = r"(\d+)\.(?:(?:\w+\.)*experts\.|block_sparse_moe\.(?:in|out)put_linear\.)"
_GIB = 1 << 30


@dataclass(frozen=True)
class WeightBytes:
    total: int
    experts: Mapping[int, int]  # the routed ones, by layer

    @classmethod
    def of(cls, sizes: Mapping[str, int], body: str) -> "WeightBytes":
        """`sizes` is by name, and `body` is what the names of the decoder's weights start with."""
        routed, experts = re.compile(re.escape(dotted(body, "layers.")) + _ROUTED), Counter[int]()
        for name, size in sizes.items():
            if found := routed.match(name):
                experts[int(found[1])] += size
        return cls(sum(sizes.values()), experts)

    def on_host(self, layers: int) -> int:
        return sum(size for layer, size in self.experts.items() if layer < layers)


def count_host_layers(
    plan: DecoderPlan, weights: WeightBytes, options: EngineOptions, card: int, host: int
) -> int:
    """Returns how many of the first layers keep their experts on the host, as few as will do.

    `card` and `host` are the bytes that each has for this model. Raises if it fits in no way.
    """

    def needed(layers: int, context: int) -> int:
        context = options.max_model_len or min(context, plan.config.context_length)
        return weights.total - weights.on_host(layers) + room_to_work(plan, options, context)

    depth, layers = len(plan.layers), options.n_cpu_moe
    if layers is None:
        fitting = (count for count in range(depth) if needed(count, USUAL_CONTEXT) <= card)
        layers = 0 if needed(0, _LEAST_CONTEXT) <= card else next(fitting, depth)
    on_host, on_card = weights.on_host(layers := min(layers, depth)), needed(layers, _LEAST_CONTEXT)
    if layers and (on_host > host or on_card > card):
        raise StartupError(
            f"not enough memory for {options.model}: with the experts of {layers} of its {depth} "
            f"layers in host memory, it needs {on_card / _GIB:.1f} GiB on the GPU, which has "
            f"{card / _GIB:.1f}, and {on_host / _GIB:.1f} GiB on the host, which has "
            f"{max(host, 0) / _GIB:.1f}"
        )
    return layers


def room_to_work(plan: DecoderPlan, options: EngineOptions, context: int) -> int:
    """Returns the card's bytes, other than weights, for one sequence of this length."""
    itemsize = 4 if options.dtype in ("float32", "float") else 2
    size = Footprint.of(plan, 1 if options.kv_cache_dtype == "fp8" else itemsize)
    cache = context * (size.token_bytes + plan.config.hidden_size * itemsize) + size.window_bytes
    return WORKING_BYTES + int(_CACHE_MARGIN * cache) + _STATES * size.state_bytes


def keep_on_host(plan: DecoderPlan, layers: int) -> None:
    for layer in plan.layers[:layers]:
        for _, block in (each for outer in layer for each in outer.named_blocks()):
            if isinstance(block, Experts):
                block.on_host = True

"""Attention over paged keys and values, which groups of query heads share."""

from dataclasses import replace

from torch import Tensor

from headrace.engine.backends.layers import Attention, Norm
from headrace.engine.cache.specs import PagedKV
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.parameters import Matrix, Parameter, Vector, side_by_side
from headrace.engine.models.weights import Weights


class SelfAttention(Block):
    """Ranks share its heads. With too few KV heads, neighbouring ranks repeat one."""

    parameters: dict[str, Parameter]

    def __init__(
        self,
        config: ModelConfig,
        name: str = "self_attn",
        *,
        window: int = 0,
        rotates: bool = True,
        scale: float | None = None,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        head_norms: tuple[str, str] | None = None,  # the names of the queries' and the keys'
        learned_sinks: bool = False,
        fused: bool = False,  # Q, K and V are stored as one weight
        output: str = "o_proj",
    ) -> None:
        shard, hidden, heads = config.shard, config.hidden_size, config.heads
        kv_heads, size = kv_heads or config.kv_heads, head_dim or config.head_dim
        if heads % kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        even = heads % shard.size == 0 and shard.divides(kv_heads)
        shard.require(even, f"{heads} heads and {kv_heads} KV heads")

        self.name, self._output, self._head_norms = name, output, head_norms or ("", "")
        self._eps, self._offset = float(config["rms_norm_eps"]), config.get("norm_offset", 0.0)
        rope = config.rope(sliding=window > 0, head_dim=size) if rotates else None
        own = shard.head_count(heads), shard.head_count(kv_heads)
        self.attention = Attention(*own, size, scale or size**-0.5, rope, window)
        self.cache_spec = PagedKV(own[1], size, window)
        self.attention_width = heads * size

        queries = heads * size, shard.heads(heads, size)
        keys = kv_heads * size, shard.heads(kv_heads, size)
        inputs = {"q_proj": [queries], "k_proj": [keys], "v_proj": [keys]}
        inputs = {"qkv_proj": [queries, keys, keys]} if fused else inputs
        self.inputs = list(inputs)
        self.parameters = {
            module: Matrix(sum(whole for whole, _ in parts), hidden, side_by_side(*parts))
            for module, parts in inputs.items()
        }
        self.parameters[output] = Matrix(hidden, heads * size, columns=queries[1])
        self.parameters |= {f"{norm}.weight": Vector((size,)) for norm in head_norms or ()}
        if learned_sinks:
            self.parameters["sinks"] = Vector((heads,), (shard.heads(heads),))

    def load(self, weights: Weights) -> None:
        self.load_inputs(weights)
        self.output = weights.linear(self._output)
        query_norm, key_norm = (self._head_norm(weights, name) for name in self._head_norms)
        rope = self.attention.rope
        self.attention = replace(
            self.attention,
            rope=rope and weights.on_device(rope),
            query_norm=query_norm,
            key_norm=key_norm,
            sinks=weights.vector("sinks") if "sinks" in self.parameters else None,
        )

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.all_reduce(context.ops.linear(self.attend(x, context), self.output))

    # A variant of attention overrides some of the next three.

    def load_inputs(self, weights: Weights) -> None:
        self.qkv = weights.linear(*self.inputs)

    def project(self, x: Tensor, context: ForwardContext) -> list[Tensor]:
        """Queries, keys and values, before the heads' norms and the rotation."""
        own = self.attention
        keys = own.kv_heads * own.head_dim
        return context.split(context.ops.linear(x, self.qkv), own.heads * own.head_dim, keys, keys)

    def attend(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[T, H] to [T, heads * head_dim]."""
        queries, keys, values = self.project(x, context)
        cache = context.paged(self)
        context.ops.store(keys, values, self.attention, cache, context.batch)
        return context.ops.attend(queries, self.attention, cache, context.batch)

    def _head_norm(self, weights: Weights, name: str) -> Norm | None:
        if f"{name}.weight" not in self.parameters:
            return None
        return Norm(weights.vector(f"{name}.weight") + self._offset, self._eps)

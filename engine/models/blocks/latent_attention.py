"""Multi-head latent attention, as DeepSeek has it: all heads read one small vector of each token.

`kv_b_proj` would expand that vector to each head's key and value. Its key half is folded into the
queries, and its value half into the results, for prompts as for decodes, so both get the same bits.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.layers import LatentHeads
from headrace.engine.backends.quantized import Weight, dequantize
from headrace.engine.cache.specs import PagedLatent
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.lora_targets import Part, Target
from headrace.engine.models.parameters import Matrix, Parameter, by_part, dotted
from headrace.engine.models.weights import Weights

_INNER_EPS = 1e-6  # of the two norms inside, whatever the configuration says
_KEYS, _VALUES = "k_b_proj.{}", "v_b_proj.{}"  # `kv_b_proj` head by head, the first transposed


class LatentAttention(Block):
    """Ranks share its heads, and each caches all of the latent vectors."""

    parameters: dict[str, Parameter]

    def __init__(
        self, config: ModelConfig, name: str = "self_attn", *, by_head: bool = False
    ) -> None:
        """`by_head`: the checkpoint has `kv_b_proj` already cut up."""
        shard, hidden, heads = config.shard, config.hidden_size, config.heads
        shard.require(heads % shard.size == 0, f"{heads} heads")
        latent, rope = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
        self._plain = plain = config.size("qk_nope_head_dim")  # a query's unrotated part
        self._value = value = config.size("v_head_dim")
        self._rank = rank = config.get("q_lora_rank", 0)
        self._pairs_neighbours = bool(config["rope_interleave"])

        self.name, self._own_heads = name, range(heads)[shard.heads(heads)]
        scale = (plain + rope) ** -0.5 * _yarn_magnitude(config) ** 2
        self.heads = LatentHeads(
            len(self._own_heads), latent, rope, scale, config.rope(head_dim=rope)
        )
        self.cache_spec = PagedLatent(latent, rope)
        self.attention_width = heads * (2 * latent + rope) // 2

        queries = Matrix(
            heads * (plain + rope), rank or hidden, (shard.heads(heads, plain + rope),)
        )
        self._expansion = Matrix(heads * (plain + value), latent)
        self._latent_norm = RMSNorm(config, "kv_a_layernorm", latent, eps=_INNER_EPS)
        self._query_norm = RMSNorm(config, "q_a_layernorm", rank, eps=_INNER_EPS)
        self.children = [self._latent_norm, self._query_norm] if rank else [self._latent_norm]
        self.parameters = {
            "kv_a_proj_with_mqa": Matrix(latent + rope, hidden),
            "o_proj": Matrix(hidden, heads * value, columns=shard.heads(heads, value)),
        }
        if rank:
            self.parameters |= {"q_a_proj": Matrix(rank, hidden), "q_b_proj": queries}
        else:
            self.parameters["q_proj"] = queries
        if by_head:
            self.parameters[_KEYS] = Matrix(latent, plain, experts=heads, uses=heads)
            self.parameters[_VALUES] = Matrix(value, latent, experts=heads, uses=heads)
        else:
            self.parameters["kv_b_proj"] = self._expansion

    def load(self, weights: Weights) -> None:
        own, latent = self.heads, self.heads.latent_dim
        self.heads = replace(own, rope=weights.on_device(own.rope))
        query_rows = torch.arange(own.heads * (self._plain + own.rope_dim))
        plain, rotated = by_part(query_rows, [self._plain, own.rope_dim])
        query_rows = torch.cat([plain, self._in_halves(rotated)])
        key_rows = torch.arange(latent + own.rope_dim)
        key_rows[latent:] = self._in_halves(key_rows[latent:])
        if self._rank:
            first, rows = "q_a_proj", torch.arange(self._rank)
            self._queries = weights.linear("q_b_proj", rows=query_rows)
        else:
            first, rows = "q_proj", query_rows
        self._query_width = len(rows)
        self._input = weights.linear(
            first, "kv_a_proj_with_mqa", rows=torch.cat([rows, len(rows) + key_rows])
        )
        self._fold_keys, self._unfold_values = self._load_expansion(weights)
        self._output = weights.linear("o_proj")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, own, cache = context.ops, self.heads, context.paged(self)
        widths = self._query_width, own.latent_dim, own.rope_dim
        queries, latent, key = context.split(ops.linear(x, self._input), *widths)
        ops.store_latent(self._latent_norm.forward(latent, context), key, own, cache, context.batch)
        if self._rank:
            queries = ops.linear(self._query_norm.forward(queries, context), self._queries)
        plain, rotated = context.split(queries, own.heads * self._plain, own.heads * own.rope_dim)
        folded = self._fold_keys.apply(plain, context)
        mixed = ops.attend_latent(folded, rotated, own, cache, context.batch)
        values = self._unfold_values.apply(mixed, context)
        return context.all_reduce(ops.linear(values, self._output))

    def _in_halves(self, rows: Tensor) -> Tensor:
        """Rotated rows as `Rope` pairs them: i with i + R, where they are stored 2i with 2i + 1."""
        pairs = rows.view(-1, self.heads.rope_dim // 2, 2)
        return pairs.mT.flatten() if self._pairs_neighbours else rows

    def _load_expansion(self, weights: Weights) -> tuple["_PerHead", "_PerHead"]:
        size, latent = self._plain + self._value, self.heads.latent_dim
        key_rows = [slice(head * size, head * size + self._plain) for head in self._own_heads]
        value_rows = [slice(rows.stop, rows.start + size) for rows in key_rows]
        keys: list[Weight]
        if _KEYS in self.parameters:

            def read(name: str, *shape: int) -> list[Weight]:
                names = (weights.stored_name(f"{name.format(h)}.weight") for h in self._own_heads)
                each = (weights.checkpoint.matrix(name, *shape) for name in names)
                return [mxfp4.widen(own) if mxfp4.is_packed(own) else own for own in each]

            keys, values = read(_KEYS, latent, self._plain), read(_VALUES, self._value, latent)
        else:
            whole = weights.matrix("kv_b_proj")
            keys = [dequantize(whole[rows]).T for rows in key_rows]
            values = [whole[rows] for rows in value_rows]

        def parts(runs: list[slice], *, transposed: bool) -> list[Part]:
            module, shape = dotted(weights.block, "kv_b_proj"), (self._expansion.outputs, latent)
            rows = (torch.arange(run.start, run.stop) for run in runs)
            return [Part(module, shape, own, slice(None), transposed) for own in rows]

        return (
            _PerHead(weights, keys, parts(key_rows, transposed=True)),
            _PerHead(weights, values, parts(value_rows, transposed=False)),
        )


class _PerHead:
    """A linear for each head. They run as one, unless each must have slots for adapters."""

    def __init__(self, weights: Weights, matrices: Sequence[Weight], parts: Sequence[Part]) -> None:
        backend = weights.backend
        self._each = [backend.pack(matrix) for matrix in matrices] if weights.with_adapters else []
        self._grouped = None if self._each else backend.pack_grouped(matrices)
        weights.lora_targets.extend(
            Target(one, [part]) for one, part in zip(self._each, parts, strict=False)
        )

    def apply(self, x: Tensor, context: ForwardContext) -> Tensor:
        if self._grouped:
            return context.ops.grouped_linear(x, self._grouped)
        heads = context.split(x, *(linear.inputs for linear in self._each))
        return context.ops.concat(*map(context.ops.linear, heads, self._each))


def _yarn_magnitude(config: ModelConfig) -> float:
    """Under YaRN, queries and keys are each scaled by this, their unrotated parts too."""
    rope = config.rope_parameters()
    if rope["rope_type"] == "default":
        return 1.0
    return 1 + 0.1 * float(rope.get("mscale_all_dim") or 0) * math.log(max(rope["factor"], 1))

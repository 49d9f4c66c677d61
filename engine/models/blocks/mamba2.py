"""Mamba-2: a recurrent block in attention's place, with a convolution before a selective scan."""

from dataclasses import dataclass

from torch import Tensor

from headrace.engine.backends.layers import Convolution, Norm, SelectiveScan
from headrace.engine.cache.specs import RecurrentState
from headrace.engine.checkpoints.gguf.translation import Metadata, Source, TensorNames
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.parameters import Matrix, Vector, side_by_side
from headrace.engine.models.weights import Weights


@dataclass(frozen=True)
class Mamba2Sizes:
    heads: int
    head_dim: int
    groups: int  # of heads, which share B and C, and are normed together
    state_dim: int
    taps: int

    @classmethod
    def from_gguf(cls, meta: Metadata) -> "Mamba2Sizes":
        heads = meta.size("ssm.time_step_rank")
        others = ("group_count", "state_size", "conv_kernel")
        head_dim = meta.size("ssm.inner_size") // heads
        return cls(heads, head_dim, *(meta.size(f"ssm.{key}") for key in others))


class Mamba2(Block):
    """Ranks share its heads. With too few groups, neighbouring ranks repeat one's B and C."""

    def __init__(self, config: ModelConfig, name: str, sizes: Mamba2Sizes) -> None:
        shard, hidden, heads, groups = config.shard, config.hidden_size, sizes.heads, sizes.groups
        if heads % groups:
            raise ValueError("the Mamba heads are not a multiple of their groups")
        even = heads % shard.size == 0 and shard.divides(groups)
        shard.require(even, f"{heads} heads in {groups} groups in its Mamba layers")

        self.name, self._sizes, self._eps = name, sizes, float(config["rms_norm_eps"])
        self._own = (
            shard.head_count(heads),
            sizes.head_dim,
            shard.head_count(groups),
            sizes.state_dim,
        )
        # transformers writes an infinite limit as {"__float__": "Infinity"}.
        limits = config.get("time_step_limit", (0, "inf"))
        low, high = (float(n["__float__"] if isinstance(n, dict) else n) for n in limits)
        self._step_limits = low, high

        x = width, self._columns = heads * sizes.head_dim, shard.heads(heads, sizes.head_dim)
        shared = groups * sizes.state_dim, shard.heads(groups, sizes.state_dim)  # B's, or C's
        channels, own_channels = width + 2 * shared[0], side_by_side(x, shared, shared)
        own_count = sum(run.stop - run.start for run in own_channels)
        state = width // shard.size * sizes.state_dim + (sizes.taps - 1) * own_count
        self.cache_spec = RecurrentState(state)
        self._gathers = groups < shard.size  # a group's mean needs other ranks' heads

        by_head = Vector((heads,), (shard.heads(heads),))
        inputs = side_by_side(x, x, shared, shared, (heads, shard.heads(heads)))
        self.parameters = {
            "in_proj": Matrix(width + channels + heads, hidden, inputs),  # gate, x, B, C and steps
            "conv1d.weight": Vector((channels, 1, sizes.taps), own_channels),
            "conv1d.bias": Vector((channels,), own_channels, optional=True),
            **dict.fromkeys(("A_log", "dt_bias", "D"), by_head),
            "norm.weight": Vector((width,), () if self._gathers else (self._columns,)),
            "out_proj": Matrix(hidden, width, columns=self._columns),
        }

    @property
    def multiplies(self) -> int:
        sizes = self._sizes  # a state decays, is added to, and is read
        return super().multiplies + 3 * sizes.heads * sizes.head_dim * sizes.state_dim

    def load(self, weights: Weights) -> None:
        taps = weights.vector("conv1d.weight")[:, 0].T.contiguous()
        bias = weights.vector("conv1d.bias") if "conv1d.bias" in weights else None
        self._convolution = Convolution(taps, bias, silu=True)
        rates = weights.vector("A_log").exp(), weights.vector("dt_bias"), weights.vector("D")
        self._scan = SelectiveScan(*self._own, *rates, self._step_limits)
        groups = self._sizes.groups if self._gathers else self._scan.groups
        self._norm = Norm(weights.vector("norm.weight"), self._eps, groups)
        self._input, self._output = weights.linear("in_proj"), weights.linear("out_proj")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, scan, batch, states = context.ops, self._scan, context.batch, context.states(self)
        projected = ops.linear(x, self._input)
        gate, x, steps = context.split(projected, scan.outputs, scan.inputs, scan.heads)
        x = ops.convolve(x, self._convolution, states[:, scan.state_size :], batch)
        x = ops.selective_scan(x, steps, scan, states[:, : scan.state_size], batch)
        x = ops.multiply(x, ops.activate(gate, "silu"))
        if self._gathers:
            whole = ops.norm(ops.all_gather(x), self._norm)
            x = ops.columns(whole, self._columns.start, self._columns.stop)
        else:
            x = ops.norm(x, self._norm)
        return context.all_reduce(ops.linear(x, self._output))


def gguf_names(block: str) -> TensorNames:
    """For a `Mamba2` of this name."""
    names = {
        "in_proj": Source("ssm_in"),
        "conv1d": Source("ssm_conv1d"),
        "A_log": Source("ssm_a", adjust=lambda a: (-a).log()),
        "dt_bias": Source("ssm_dt.bias"),
        "D": Source("ssm_d"),
        "norm": Source("ssm_norm"),
        "out_proj": Source("ssm_out"),
    }
    return {f"layers.{block}.{name}": source for name, source in names.items()}

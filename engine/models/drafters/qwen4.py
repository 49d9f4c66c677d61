"""The MTP head of Qwen4, whose state is all the residual streams, before their last mixer."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from headrace.engine.backends.quantized import columns
from headrace.engine.models.architectures import qwen
from headrace.engine.models.architectures.qwen3_5 import GatedAttention
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.blocks.streams import GatedResidual, StreamMixer
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.drafters.mtp import MtpPlan
from headrace.engine.models.parameters import Matrix
from headrace.engine.models.weights import Weights

_MIXER = "hyper_connection_mixer"
_GGUF_NAMES = {
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "eh_proj": "nextn.eh_proj",
    f"{_MIXER}.hc_norm": "nextn.hc_head_norm",
    **{f"{_MIXER}.input_mix_weight_{part}": f"nextn.hc_head_{part}" for part in ("down", "up")},
}


class StreamJoin(Block):
    """Norms and projects an embedding and each stream of a state, and adds the one to the others.

    transformers and llama.cpp norm the streams one by one, as here. vLLM norms them together.
    """

    def __init__(self, config: ModelConfig) -> None:
        self._hidden, self._streams = hidden, streams = config.hidden_size, config.size("hc_count")
        self.children = [
            RMSNorm(config, "pre_fc_norm_embedding"),
            RMSNorm(config, "pre_fc_norm_hidden", streams * hidden, groups=streams),
        ]
        self.parameters = {
            "fc_embedding": Matrix(hidden, hidden),
            "fc_hidden": Matrix(hidden, hidden, uses=streams),
        }
        if config.get("joined_mtp_inputs"):
            self.parameters = {"eh_proj": Matrix(hidden, 2 * hidden)}

    def load(self, weights: Weights) -> None:
        matrices, hidden = [weights.matrix(name) for name in self.parameters], self._hidden
        if len(matrices) == 1:
            matrices = [columns(matrices[0], start, start + hidden) for start in (0, hidden)]
        self._fc_embedding, self._fc_hidden = map(weights.backend.pack, matrices)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, hidden = context.ops, self._hidden
        parts = zip(self.children, context.split(x, hidden, self._streams * hidden), strict=True)
        embedding, state = (norm.forward(part, context) for norm, part in parts)
        projected = ops.linear(embedding, self._fc_embedding)
        streams = context.split(state, *[hidden] * self._streams)
        return ops.concat(*(ops.add(ops.linear(s, self._fc_hidden), projected) for s in streams))


def _plan(config: ModelConfig, mlp: Callable[[ModelConfig, int], Block]) -> MtpPlan:
    """Its attention is dense, which is the same as sparse within the indexer's budget.

    An indexer has a recurrent state, which a head cannot keep.
    """
    layer = [
        GatedResidual(config, "attn_hyper_connection", GatedAttention(config)),
        GatedResidual(config, "mlp_hyper_connection", mlp(config, config.layers - 1)),
    ]
    return MtpPlan(
        "mtp",
        StreamJoin(config),
        layer,
        StreamMixer(config, _MIXER),
        _GGUF_NAMES,
        layer_name="layers.0",
        stream_width=config.size("hc_count") * config.hidden_size,
    )


_plan_experts = partial(_plan, mlp=partial(qwen.sparse, shared=True))

HEADS = {
    "qwen4_text": partial(_plan, mlp=qwen.dense),
    "qwen4_exp_text": _plan_experts,
    "qwen4_moe_text": _plan_experts,
}

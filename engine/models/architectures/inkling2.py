"""Inkling-2-Mini: relative attention, block attention residuals, and middle layers that loop."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from headrace.engine.backends.layers import GATE_SOFTCAP, UP_SOFTCAP
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.models.architecture import Architecture, Wrapper
from headrace.engine.models.blocks.attention_residual import BlockHistory, DepthMix
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.embedding import Embedding, Head
from headrace.engine.models.blocks.experts import Experts, Routing
from headrace.engine.models.blocks.messages import (
    MESSAGES,
    MessageGate,
    MessageQueries,
)
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.blocks.relative_attention import RelativeAttention
from headrace.engine.models.blocks.residual import Chain
from headrace.engine.models.blocks.residual_convolution import ResidualConvolution
from headrace.engine.models.blocks.revisit import Revisit
from headrace.engine.models.config import Config, ModelConfig, UnsupportedError
from headrace.engine.models.inkling_files import FULL, GGUF_TRANSLATIONS, PUBLISHED_NAMES, SLIDING
from headrace.engine.models.plan import DecoderPlan

_Each = TypeVar("_Each")

# The blocks are built for only these values. transformers' modules can run any other.
_BUILT = {"scoring_func": "sigmoid", "mlp_gate_softcap": GATE_SOFTCAP, "mlp_up_softcap": UP_SOFTCAP}
# Any other value of these would be ignored by transformers too.
_REQUIRED = {
    "n_shared_experts": 0,
    **dict.fromkeys(["use_value_norm_no_gamma", "attn_res_normalize_values"], True),
    **dict.fromkeys(["q_bias", "o_bias", "pre_norm_pre_affine", "final_norm_pre_affine"], False),
}
# The published config.json has these under `loop_config`.
_LOOP_KEYS = {
    "core_start": "loop_layer_index_start",
    "core_end": "loop_layer_index_end",
    "num_passes": "loop_num_passes",
    "gate_rank": "loop_gate_rank",
}


class NormedEmbedding(Embedding):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.children = [RMSNorm(config, "embed_tokens.embed_norm")]

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.children[0].forward(x, context)


class Layer(Block):
    """In a later pass, it finds its messages [T, 4H] under itself in `ForwardContext.shared`."""

    def __init__(
        self, config: ModelConfig, index: int, history: BlockHistory, *, looped: bool
    ) -> None:
        self._history, self._hidden = history, config.hidden_size
        self._opens_block = index % config.size("n_layers_per_attn_res_block") == 0
        sliding = _slides(config, index)
        # A full layer mixes and norms the inputs of its queries, keys and values apart.
        prefixes = [""] if sliding else ["q_", "k_", "v_"]
        self._mix = DepthMix(config, "attention_input", history, len(prefixes)) if index else None
        self._norms = [RMSNorm(config, f"{prefix}input_layernorm") for prefix in prefixes]
        self._attention = RelativeAttention(config, sliding=sliding)
        self._convolution = ResidualConvolution(config, "post_attention_convolution", self._hidden)
        self._mlp_mix = DepthMix(config, "mlp_input", history)
        self._mlp = Chain(
            RMSNorm(config, "post_attention_layernorm"),
            _experts(config),
            ResidualConvolution(config, "post_mlp_convolution", self._hidden),
        )
        self.gates = [MessageGate(config, f"{each}_message_gate") for each in MESSAGES] * looped
        blocks = (self._mix, *self._norms, self._attention, self._convolution, self._mlp_mix)
        self.children = [*filter(None, blocks), self._mlp, *self.gates]

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, joined = context.ops, context.shared.pop(self, None)
        messages = [] if joined is None else context.split(joined, *[self._hidden] * len(MESSAGES))
        attended = self._attention.attend(self._inputs(x, messages, context), context)
        branch = self._convolution.forward(attended, context)
        if self._opens_block:
            self._history.forward(x, context)
        x = branch if self._opens_block else ops.add(x, branch)
        mixed = self._mlp_mix.forward(x, context)
        if messages:
            mixed = self.gates[-1].forward(ops.concat(mixed, messages[-1]), context)
        return ops.add(x, self._mlp.forward(mixed, context))

    def _inputs(
        self, x: Tensor, messages: Sequence[Tensor], context: ForwardContext
    ) -> list[Tensor]:
        """What the queries, the keys and the values are projected from."""
        inputs = [x] * len(self._norms)
        if self._mix:
            inputs = context.split(self._mix.forward(x, context), *[self._hidden] * len(inputs))
        if messages:
            inputs = [
                gate.forward(context.ops.concat(own, message), context)
                for gate, own, message in zip(self.gates, _three(inputs), messages, strict=False)
            ]
        pairs = zip(_three(self._norms), inputs, strict=False)
        return _three([norm.forward(own, context) for norm, own in pairs])


class LaterPass(Block):
    """Runs the looped layers again from their first input, with messages from the last pass."""

    def __init__(
        self,
        config: ModelConfig,
        layers: dict[int, Layer],
        history: BlockHistory,
        queries: MessageQueries,
    ) -> None:
        self._layers, self._history, self._queries = layers, history, queries
        self.children = [Revisit(layer) for layer in layers.values()]
        self._hidden, block = config.hidden_size, config.size("n_layers_per_attn_res_block")
        self._blocks_before, self._blocks = min(layers) // block, len(layers) // block

    @property
    def multiplies(self) -> int:
        return sum(gate.cost for layer in self._layers.values() for gate in layer.gates)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, shared, hidden = context.ops, context.shared, self._hidden
        history, start = shared[self._history], self._blocks_before * hidden
        # The last pass added its input to the history, and then each of its blocks but the last.
        last, earlier = x, x  # a softmax over one state, or over it twice, gives the same
        if self._blocks > 1:
            earlier = ops.columns(history, start + hidden, start + self._blocks * hidden)
        shared[self._history], x = context.split(history, start, hidden)
        for (index, layer), visit in zip(self._layers.items(), self.children, strict=True):
            shared[layer] = ops.mix_depths(earlier, last, self._queries.of_layer[index])
            x = visit.forward(x, context)
        return x


def _three(each: list[_Each]) -> list[_Each]:
    """One for the queries, the keys and the values, from one for all or from three."""
    return each * (3 // len(each))


def _slides(config: ModelConfig, index: int) -> bool:
    listed = config.get("local_layer_ids")
    usually = (index + 1) % 6 > 0 if listed is None else index in listed
    return config.layer_type(index, SLIDING if usually else FULL) == SLIDING


def _experts(config: ModelConfig) -> Experts:
    routing = Routing(
        config.size("n_routed_experts"),
        config.size("num_experts_per_tok"),
        scoring="sigmoid",
        choice_bias="gate.e_score_correction_bias",
        scale=config.multiplier("route_scale"),
    )
    width = config.size("moe_intermediate_size")
    return Experts(config, routing, width, activation="softcapped_swiglu")


def _build(stated: ModelConfig) -> DecoderPlan:
    loop = stated.get("loop_config", {})
    if loop.get("is_varloop"):
        raise ValueError("loop_config.is_varloop is set, but only a fixed number of passes is run")
    flat = {key: loop[own] for own, key in _LOOP_KEYS.items() if own in loop}
    config = ModelConfig({**stated.values, **flat}, stated.shard)
    for key, value in _REQUIRED.items():
        config.require(key, value)
    for key, built in _BUILT.items():
        if config.get(key, built) != built:
            raise UnsupportedError(f"its {key} is {config[key]}")
    config.require_layer_types(SLIDING, FULL)
    looped, history = _looped(config), BlockHistory()
    layers = [Layer(config, i, history, looped=i in looped) for i in range(config.layers)]
    queries, core = MessageQueries(config, looped), {i: layers[i] for i in looped}
    passes = [
        LaterPass(config, core, history, queries) for _ in range(1, config.size("loop_num_passes"))
    ]
    return DecoderPlan(
        config,
        [[layer, *(passes if i == looped[-1] else ())] for i, layer in enumerate(layers)],
        embedding=NormedEmbedding(config),
        final_norm=Chain(
            queries, DepthMix(config, "final_input", history), RMSNorm(config, "norm")
        ),
        head=Head(config, config.multiplier("final_logit_softcapping")),
    )


def _looped(config: ModelConfig) -> range:
    start, end = (config.size(f"loop_layer_index_{edge}") for edge in ("start", "end"))
    block = config.size("n_layers_per_attn_res_block")
    if not start < end <= config.layers or start % block or end % block:
        raise ValueError(
            f"the loop from layer {start} to {end} must be whole blocks of {block} of the "
            f"{config.layers} layers"
        )
    return range(start, end)


_DEFAULTS: Config = {
    "vocab_size": 201024,
    "unpadded_vocab_size": 200058,
    "hidden_size": 2304,
    "num_hidden_layers": 24,
    **dict.fromkeys(["num_attention_heads", "swa_num_attention_heads"], 24),
    **dict.fromkeys(["num_key_value_heads", "swa_num_key_value_heads"], 8),
    **dict.fromkeys(["head_dim", "swa_head_dim"], 128),
    **dict.fromkeys(["sliding_window_size", "rel_extent"], 1024),
    "d_rel": 16,
    "log_scaling_n_floor": 8192,
    "log_scaling_alpha": 0.1,
    "max_position_embeddings": 1048576,
    "conv_kernel_size": 4,
    "moe_intermediate_size": 1152,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "route_scale": 8.0,
    "qk_l2_clip_threshold": 22.627416997969522,
    "rel_l2_clip_threshold": 8.0,
    "n_layers_per_attn_res_block": 6,
    "final_logit_softcapping": 30.0,
    **dict(zip(_LOOP_KEYS.values(), (6, 18, 3, 64), strict=True)),
}


def _prepare(checkpoint: Checkpoint) -> None:
    """The tables have rows of padding, which are no tokens and must never be drawn."""
    checkpoint.rename(PUBLISHED_NAMES)
    config = {**_DEFAULTS, **checkpoint.text_config}
    if config["unpadded_vocab_size"] < config["vocab_size"]:
        checkpoint.resize_vocabulary(config["unpadded_vocab_size"], config["vocab_size"])


ARCHITECTURES = [
    Architecture(
        "inkling2_loop_text",
        "Inkling2LoopForCausalLM",
        _build,
        _DEFAULTS,
        GGUF_TRANSLATIONS,
        synonyms={
            "sliding_window": "sliding_window_size",
            "num_local_experts": "n_routed_experts",
            "sconv_kernel_size": "conv_kernel_size",
            "model_max_length": "max_position_embeddings",
            "intermediate_size": "moe_intermediate_size",
            "routed_scaling_factor": "route_scale",
        },
        prepare=_prepare,
    ),
    Wrapper("inkling2_loop", "inkling2_loop_text"),
]

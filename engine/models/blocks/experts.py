"""A mixture of experts: a router sends each token to a few of many small MLPs."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.layers import Activation, Router
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.expert_layouts import DOWN, GATE, UP, ExpertReader
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.parameters import Matrix, Parameter, Vector
from headrace.engine.models.weights import Weights

# Checkpoints of one architecture differ in these, by the version of transformers that wrote them.
_OTHER_NAME = "block_sparse_moe"
_OTHER_ROUTERS = ("router", "router.layer")


@dataclass(frozen=True)
class Routing:
    """The settings of a `Router`, which explains them."""

    experts: int
    chosen: int
    renormalize: bool = True
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    eps: float = 1e-20
    choice_bias: str | None = None  # the name of that weight
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0  # of every expert's weight

    def __post_init__(self) -> None:
        if self.experts % self.groups or self.chosen_groups > self.groups:
            raise ValueError(f"the {self.experts} experts cannot be chosen in those groups")
        if self.chosen > self.experts // self.groups * self.chosen_groups:
            raise ValueError(f"num_experts_per_tok is more than the {self.experts} experts")

    @classmethod
    def softmax(cls, config: ModelConfig, *, renormalize: bool = True) -> "Routing":
        experts = config.size("num_experts" if config.get("num_experts") else "num_local_experts")
        return cls(experts, config.size("num_experts_per_tok"), renormalize)

    @classmethod
    def grouped_sigmoid(cls, config: ModelConfig) -> "Routing":
        """DeepSeek-V3's, which GLM and Nemotron have taken over."""
        config.require("scoring_func", "sigmoid")
        config.require("topk_method", "noaux_tc")
        return cls(
            config.size("n_routed_experts"),
            config.size("num_experts_per_tok"),
            bool(config["norm_topk_prob"]),
            "sigmoid",
            choice_bias="gate.e_score_correction_bias",
            groups=config.size("n_group", 1),
            chosen_groups=config.size("topk_group", 1),
            scale=config.multiplier("routed_scaling_factor"),
        )


class Experts(Block):
    """Every rank has the whole router, and a share of each expert's width."""

    parameters: dict[str, Parameter]
    on_host = False  # beside a GPU, the routed experts stay in host memory

    def __init__(
        self,
        config: ModelConfig,
        routing: Routing,
        width: int,
        name: str = "mlp",
        *,
        shared: MLP | None = None,  # an expert that every token takes
        router: str = "gate",
        activation: Activation | None = None,
        inputs: int | None = None,  # and outputs, of the routed experts, if not the hidden size
        interleaved: bool = False,  # stacked gates and ups are stored row by row in turn
    ) -> None:
        shard, inputs = config.shard, inputs or config.hidden_size
        # They may be in MXFP4, whose blocks cannot be cut.
        pieces = width if width % mxfp4.BLOCK else width // mxfp4.BLOCK
        shard.require(pieces >= shard.size, f"a width of {width} in its MLPs")
        self.name, self.routing, self.shared = name, routing, shared
        self.activation = activation or config.activation
        self._router, self._interleaved = router, interleaved
        self.children = [shared] if shared else []

        own, count, chosen = shard.neurons(width), routing.experts, routing.chosen
        first = Matrix(width, inputs, (own,), experts=count, uses=chosen)
        self.parameters = {router: Matrix(count, config.hidden_size)}
        self.parameters |= dict.fromkeys([UP] if self.activation == "relu2" else [GATE, UP], first)
        self.parameters[DOWN] = Matrix(inputs, width, columns=own, experts=count, uses=chosen)
        if routing.choice_bias:
            self.parameters[routing.choice_bias] = Vector((count,))

    def load(self, weights: Weights) -> None:
        weights, router = self._find_router(weights)
        rule, declared = self.routing, self.parameters[self._router]
        assert isinstance(declared, Matrix)
        stored = weights.stored_name(f"{router}.weight")
        self.router = weights.backend.pack_router(
            Router(
                weights.checkpoint.weight(stored, declared.outputs, declared.inputs),
                weights.of(weights.block, {router: declared}).bias(router),
                rule.chosen,
                rule.renormalize,
                rule.scoring,
                rule.eps,
                weights.vector(rule.choice_bias) if rule.choice_bias else None,
                rule.groups,
                rule.chosen_groups,
                self.load_scales(weights),
            )
        )
        reader = ExpertReader(weights, interleaved=self._interleaved)
        each = [reader.read(number) for number in range(rule.experts)]
        pack = weights.backend.pack_host_experts if self.on_host else weights.backend.pack_experts
        self.experts = pack(each, self.activation)

    def load_scales(self, weights: Weights) -> Tensor | None:
        """What each expert's weight is multiplied by."""
        rule, device = self.routing, weights.backend.device
        return None if rule.scale == 1 else torch.full((rule.experts,), rule.scale, device=device)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops = context.ops
        shared = None if self.shared is None else self.shared.partial_sum(x, context)
        routed = self.mix(x, ops.route(x, self.router), context)
        return context.all_reduce(routed if shared is None else ops.add(shared, routed))

    def mix(self, x: Tensor, routes: Tensor, context: ForwardContext) -> Tensor:
        """This rank's term of the routed experts' sum."""
        return context.ops.mix_experts(x, routes, self.experts)

    def _find_router(self, weights: Weights) -> tuple[Weights, str]:
        renamed = weights.of(weights.block.removesuffix(self.name) + _OTHER_NAME, self.parameters)
        places = ((own, r) for own in (weights, renamed) for r in (self._router, *_OTHER_ROUTERS))
        found = ((own, router) for own, router in places if f"{router}.weight" in own)
        return next(found, (weights, self._router))

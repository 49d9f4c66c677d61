"""Multi-token prediction: one more layer, which a checkpoint has for guessing a further token.

It takes a token's embedding and the target's state at the token before, and gives the state from
which the target's head guesses the next. A deeper draft takes the layer's own last state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.operations import Operations, StagedBatch
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.translation import ExpectedTensor, TensorNames
from headrace.engine.models.base import LayerCache
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.decoder import Decoder
from headrace.engine.models.drafters.base import AfterTarget, BeforeTarget, DeviceDrafter, deeper
from headrace.engine.models.drafters.coarse_head import CoarseHead
from headrace.engine.models.parameters import Matrix, dotted
from headrace.engine.models.weights import Weights


class Join(Block):
    """Norms an embedding and a state, which come side by side, and projects the two to one."""

    def __init__(self, config: ModelConfig, embedding_norm: str, state_norm: str, fc: str) -> None:
        self._hidden, self._fc = config.hidden_size, fc
        self.children = [RMSNorm(config, embedding_norm), RMSNorm(config, state_norm)]
        self.parameters = {fc: Matrix(self._hidden, 2 * self._hidden)}

    def load(self, weights: Weights) -> None:
        self._projection = weights.linear(self._fc)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        parts = zip(self.children, context.split(x, self._hidden, self._hidden), strict=True)
        normed = [norm.forward(part, context) for norm, part in parts]
        return context.ops.linear(context.ops.concat(*normed), self._projection)


@dataclass(frozen=True)
class MtpPlan:
    """A head as blocks that have no weights yet. Only one of them may have a cache, a paged one."""

    prefix: str  # what the names of all its weights start with, in safetensors
    join: Block  # from an embedding and a state [T, H + width] to the residual stream
    layer: Sequence[Block]
    final_norm: Block
    gguf_names: TensorNames  # of the modules of `join` and `final_norm`, within the extra block
    layer_name: str = ""  # what comes between the prefix and the names of the layer's weights
    # If set, a state is the residual stream, this wide, as it is before the final norm.
    stream_width: int = 0

    def named_blocks(self) -> Iterator[tuple[str, Block]]:
        yield from self.join.named_blocks()
        for block in self.layer:
            yield from block.named_blocks(self.layer_name)
        yield from self.final_norm.named_blocks()

    def tensors(self) -> dict[str, ExpectedTensor]:
        """Returns every weight, by the name that it would have within a layer of the target."""
        return {
            tensor.name.removeprefix(f"{self.layer_name}."): tensor._replace(
                name=dotted(self.prefix, tensor.name)
            )
            for at, block in self.named_blocks()
            for name, parameter in block.parameters.items()
            for tensor in parameter.tensors(dotted(at, name))
        }


class MtpHead(DeviceDrafter):
    """Its key at a position comes from that token, and from the state at the one before."""

    name = "the model's MTP head"

    def __init__(self, plan: MtpPlan, own: Checkpoint, target: Decoder, head: CoarseHead) -> None:
        self._plan, self._target, self._head = plan, target, head
        self._hidden = target.info.hidden_size
        self.state_width = plan.stream_width or self._hidden
        self.taps = [len(target.plan.layers) - 1] if plan.stream_width else []
        weights, blocks = Weights(own, target.backend, plan.prefix), list(plan.named_blocks())
        for name, block in blocks:
            block.load(weights.of(name, block.parameters))
        specs = {block: block.cache_spec for _, block in blocks if block.cache_spec}
        self._cached_blocks, self.cache_specs = list(specs), list(specs.values())
        multiplies = sum(block.multiplies for _, block in blocks)
        self._share = (multiplies + head.cost) / target.info.token_parameters

    def relative_cost(self, depth: int) -> float:
        return depth * self._share

    def bind(self, caches: Sequence[LayerCache]) -> None:
        by_block = dict(zip(self._cached_blocks, caches, strict=True))
        self._predict = self._target.backend.compile(partial(self._run, by_block))
        self._store = self._target.backend.compile(partial(self._run_for_keys, by_block))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head.logits(hidden)

    def draft(self, step: BeforeTarget) -> None:
        runs, states = step.drafting, None
        while runs:
            batch = step.pack(runs)
            # No state comes before the first token, so a window hides the key in its place.
            batch.windows = np.maximum(batch.positions, 1)
            states = step.previous_states(batch) if states is None else states[: len(runs)]
            staged = step.stage(batch)
            result = self._predict(torch.cat([self._embed(staged), states.float()], 1), staged)
            tokens = step.draw(result[:, : self._hidden], [(run.row, run.end) for run in runs])
            runs, states = deeper(runs, tokens), result[:, -self.state_width :]

    def absorb(self, step: AfterTarget) -> None:
        """Stores the keys of all tokens, and so redoes those that drafting made from guesses."""
        embeddings = step.with_images(self._embed(step.batch))
        self._store(torch.cat([embeddings, step.previous_states()], 1), step.batch)

    def _embed(self, batch: StagedBatch) -> Tensor:
        return self._target.plan.embedding.look_up(self._target.backend, batch.token_ids)

    def _run(
        self, caches: dict[Block, LayerCache], ops: Operations, x: Tensor, batch: StagedBatch
    ) -> Tensor:
        """Returns the head's input, and behind it the next state if that is another."""
        plan, context = self._plan, ForwardContext(ops, batch, caches, self._ranks)
        for block in (plan.join, *plan.layer):
            x = block.forward(x, context)
        normed = plan.final_norm.forward(x, context)
        return ops.concat(normed, x) if plan.stream_width else normed

    def _run_for_keys(
        self, caches: dict[Block, LayerCache], ops: Operations, x: Tensor, batch: StagedBatch
    ) -> Tensor:
        """Drops the result, so that a recording ends with the store."""
        self._run(caches, ops, x, batch)
        return x

    @property
    def _ranks(self) -> int:
        return self._target.backend.shard.size

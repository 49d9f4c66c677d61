"""The one decoder: it loads a plan's blocks, and runs them in order."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.operations import CompiledStack, Operations, StagedBatch
from headrace.engine.backends.quantized import Weight
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.errors import StartupError
from headrace.engine.info import ModelInfo
from headrace.engine.models.base import LayerCache, Model
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.parameters import dotted
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.models.weights import Weights
from headrace.engine.options import EngineOptions

# Where checkpoints keep the decoder's body, and its head.
_LAYOUTS = {
    "model": "lm_head",
    "model.text_model": "lm_head",
    "model.language_model": "lm_head",
    "language_model.model": "language_model.lm_head",
    "backbone": "lm_head",
    "": "lm_head",
}


def find_layout(plan: DecoderPlan, checkpoint: Checkpoint) -> tuple[str, str]:
    """What the names of the body's weights start with in this checkpoint, and the head's name."""
    table = f"{plan.embedding.table_name}.weight"
    body = next((body for body in _LAYOUTS if dotted(body, table) in checkpoint), "model")
    return body, _LAYOUTS[body]


def stored_head(plan: DecoderPlan, checkpoint: Checkpoint) -> Weight:
    """The head's weight as the checkpoint has it."""
    body, head = find_layout(plan, checkpoint)
    if f"{head}.weight" not in checkpoint:
        head = dotted(body, plan.embedding.table_name)
    return checkpoint.matrix(f"{head}.weight", plan.config.vocab_size, plan.config.hidden_size)


class Decoder(Model):
    _embedding_cache: LayerCache | None = None

    def __init__(
        self, plan: DecoderPlan, checkpoint: Checkpoint, backend: Backend, options: EngineOptions
    ) -> None:
        self.plan, self.checkpoint, self.backend = plan, checkpoint, backend
        self.info = describe_decoder(plan, checkpoint)
        specs = plan.cache_specs()
        self._cached_blocks, self.cache_specs = list(specs), list(specs.values())
        body, head = find_layout(plan, checkpoint)
        _check_depth(plan, checkpoint, body)
        weights = Weights(checkpoint, backend, body, options.enable_lora)
        self._load(weights, head)
        self.lora_targets = [*weights.lora_targets, plan.head.lora_target(backend)]
        self.unused_modules = {
            dotted(name, module) for name, block in plan.named_blocks() for module in block.unused
        }

    def bind(self, caches: Sequence[LayerCache]) -> None:
        self.checkpoint.close_files()  # any drafter has been loaded by now
        self.caches = dict(zip(self._cached_blocks, caches, strict=True))
        self._stack = self._compile(caches)
        if self.plan.embedding.cache_spec:
            self._embedding_cache = caches[0]

    def embed(self, batch: StagedBatch) -> Tensor:
        return self.plan.embedding.embed(self.backend, batch, self._embedding_cache)

    def forward(self, embeddings: Tensor, batch: StagedBatch) -> Tensor:
        return self._stack(embeddings, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.plan.head.logits(self.backend, hidden)

    def _load(self, weights: Weights, head: str) -> None:
        """The largest weights go first, while there is the most room to hold one twice."""
        embedding = self.plan.embedding
        for name, block in self.plan.named_blocks():
            own = weights.of(name, block.parameters)
            block.load(own)
            if block is embedding:
                self.plan.head.load(head, embedding, own)

    def _compile(self, caches: Sequence[LayerCache]) -> CompiledStack:
        by_block = dict(zip(self._cached_blocks, caches, strict=True))
        blocks, ranks = self.plan.stack(), self.backend.shard.size
        tapped = [self.plan.layers[layer][-1] for layer in self.taps]
        return self.backend.compile(partial(_run_blocks, blocks, tapped, by_block, ranks))


def _run_blocks(
    blocks: Sequence[Block],
    tapped: Sequence[Block],
    caches: dict[Block, LayerCache],
    ranks: int,
    ops: Operations,
    x: Tensor,
    batch: StagedBatch,
) -> Tensor:
    context = ForwardContext(ops, batch, caches, ranks)
    outputs = {}
    for block in blocks:
        x = block.forward(x, context)
        if block in tapped:
            outputs[block] = x
    return ops.concat(x, *(outputs[block] for block in tapped)) if tapped else x


def describe_decoder(plan: DecoderPlan, checkpoint: Checkpoint) -> ModelInfo:
    config, stored = plan.config, checkpoint.config
    return ModelInfo(
        folder=checkpoint.folder,
        architecture=(stored.get("architectures") or config["architectures"])[0],
        model_type=stored["model_type"],
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        context_length=config.context_length,
        body_parameters=plan.multiplies,
        attention_width=plan.attention_width,
        eos_token_ids=checkpoint.eos_token_ids(),
        sampling_defaults=checkpoint.sampling_defaults(),
    )


def _check_depth(plan: DecoderPlan, checkpoint: Checkpoint, body: str) -> None:
    """A config.json with too few layers would otherwise load, and write nonsense."""
    past = dotted(body, f"layers.{len(plan.layers)}.")
    drafts = f"{past}eh_proj.weight" in checkpoint  # as the layer after DeepSeek's last does
    if not drafts and any(name.startswith(past) for name in checkpoint):
        raise StartupError(
            f"the weights have more layers than the {len(plan.layers)} in config.json"
        )

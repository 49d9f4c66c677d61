"""Any other decoder: its own modules, attention and cache, a sequence at a time."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from headrace.engine.backends.base import Backend
from headrace.engine.backends.batch import Ints
from headrace.engine.backends.kv_cache import CacheLayer, KVCache
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import Unpaged
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.info import ModelInfo, OwnCacheInfo
from headrace.engine.models.base import LayerCache, Model
from headrace.engine.models.fallback.cache_strategy import (
    TRIAL_TOKENS,
    choose_feeder,
    relative_error,
)
from headrace.engine.models.fallback.compatibility import IncompatibleError
from headrace.engine.models.fallback.packing import (
    check_room_for_float32,
    load_pretrained,
    pack_layers,
    pack_tables,
    quiet,
    to_float32,
)
from headrace.engine.models.fallback.split import SplitModel
from headrace.engine.models.fallback.states import StateCache, size_of
from headrace.engine.models.fallback.tracer import OperationTracer

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_UNSTATED_CONTEXT = 2048  # for a model without positions, unless more is asked for
_TOKENS_PER_STATE = 256  # every sequence is charged so many, which pay for a state of fixed size
_PREFILL_GAIN = 16  # about how many tokens of a prefill take the time of one that is fed alone


class OwnCacheDecoder(Model):
    usual_sequences = 16  # more would only wait for each other, each with a state in memory

    def __init__(
        self,
        kind: Any,
        config: Any,
        checkpoint: Checkpoint,
        backend: Backend,
        max_model_len: int | None,
        reason: str,
    ) -> None:
        """`reason` says why it cannot run on paged attention."""
        self.backend = backend
        text = config.get_text_config(decoder=True)
        # Two prompts from the middle of the vocabulary, where the ordinary tokens are.
        prompts = torch.arange(2 * TRIAL_TOKENS).view(2, -1) + text.vocab_size // 2
        with quiet():
            self._model, multiplied, packed = _load(kind, config, checkpoint, backend, prompts[0])
            prompts = prompts.to(backend.device)
            self._feeder = choose_feeder(
                self._model, prompts, getattr(text, "num_attention_heads", 0)
            )
            hidden, _ = self._model.body(prompts[0])
            spec, self._least_tokens = self._measure_cache(prompts.flatten())
        self.cache_specs = [spec]
        self._rope_switch = _rope_switch(text)

        lacks = "no batching, prefix cache, speculation, windowed sessions or bit-for-bit answers"
        lacks += "" if packed else "; weights are in float32"
        lacks += "" if self._feeder.caches else "; no cache, so each token reruns its sequence"
        self.info = ModelInfo(
            folder=checkpoint.folder,
            architecture=kind.__name__,
            model_type=config.model_type,
            vocab_size=self.logits(hidden[:1]).shape[1],
            hidden_size=hidden.shape[1],
            context_length=_context(self._model.model, text) or max_model_len or _UNSTATED_CONTEXT,
            body_parameters=multiplied,
            attention_width=getattr(text, "num_hidden_layers", 1) * hidden.shape[1],
            eos_token_ids=checkpoint.eos_token_ids(),
            sampling_defaults=checkpoint.sampling_defaults(),
            prefix_cacheable=False,
            output_cacheable=False,  # a state cannot be taken back past a rejected draft
            rotary=False,
            own_cache=OwnCacheInfo(
                least_tokens=self._least_tokens, resumes_in_chunks=self._feeder.chunks
            ),
            path=f"its own modules and cache, because {reason}; {lacks}",
        )

    def allocate_cache(self, layout: CacheLayout, blocks: int, block_size: int) -> KVCache:
        return StateCache(layout, blocks, block_size, self._least_tokens)

    def bind(self, caches: Sequence[LayerCache]) -> None:
        assert isinstance(caches[0], CacheLayer) and isinstance(caches[0].cache, StateCache)
        self._states = caches[0].cache

    def embed(self, batch: StagedBatch) -> Tensor:
        """Nothing: the modules embed the ids themselves."""
        return torch.empty((len(batch.token_ids), 0), device=self.backend.device)

    def forward(self, embeddings: Tensor, batch: StagedBatch) -> Tensor:
        host, token_ids, parts = batch.host, batch.token_ids.tolist(), []
        for table, (first, last) in zip(host.block_tables[0], pairwise(host.starts), strict=True):
            start = int(host.positions[first])
            end = start + int(last - first)
            cache = self._states.take(table, start, end)
            self._states.write(host.slots[0, first:last], token_ids[first:last])
            parts.append(self._advance(table, start, end, cache))
        return torch.cat(parts).float()

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.head(hidden.float())

    def _advance(self, table: Ints, start: int, end: int, cache: Any) -> Tensor:
        """Run one sequence's tokens from `start` to `end`, or from the first if that is needed."""
        afresh = (
            cache is None
            or start <= self._rope_switch < end
            or (not self._feeder.chunks and start < _PREFILL_GAIN * (end - start - 1))
        )
        first = 0 if afresh else start
        token_ids = self.backend.upload(self._states.token_ids(table, end)[first:])
        hidden, cache = self._feeder.feed(token_ids, first, cache)
        if cache is not None:
            self._states.put(table, end, cache)
        return hidden[start - first :]

    def _measure_cache(self, token_ids: Tensor) -> tuple[Unpaged, int]:
        """A token's bytes, and the least tokens, that together cover the model's own cache."""
        half = len(token_ids) // 2
        short, long = (size_of(self._feeder.feed(token_ids[:n], 0, None)[1]) for n in (half, None))
        growth = max(0, long - short) / half
        fixed = max(0, short - growth * half)
        # A small fixed part is paid for by fewer tokens, each of which costs a 16th more.
        least = min(_TOKENS_PER_STATE, int(16 * fixed / max(growth, 1)) + 1)
        return Unpaged(int(growth + fixed / least) + 1), least


def _load(
    kind: Any, config: Any, checkpoint: Checkpoint, backend: Backend, prompt: Tensor
) -> tuple[SplitModel, int, bool]:
    """The model, how many weights a token is multiplied by, and whether they could be packed."""

    def load(packed: bool) -> tuple[SplitModel, int, bool]:
        # Only eager attention is sure to do all that a model asks for, soft-capping included.
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        # The tracer runs the model before it is packed, and so needs its real weights.
        model = load_pretrained(kind, config, checkpoint, widen_all=True, **eager)
        if not packed:
            check_room_for_float32(model, torch.device("cpu"))
        tracer = OperationTracer(model if packed else model.float(), prompt)
        _drop_towers(model, tracer.called)
        split, multiplied = SplitModel(model, tracer.called), 0
        if packed:
            pack_tables(model, backend, keep=tracer.read_directly)
            multiplied = pack_layers(model, backend, keep=tracer.read_directly)
        else:
            to_float32(model, backend)
        logits = split.head(split.body(prompt.to(backend.device))[0])
        if not relative_error(logits.cpu(), tracer.logits.float()) < 0.1:
            raise IncompatibleError("its logits do not follow from its final hidden states")
        return split, multiplied or sum(weight.numel() for weight in model.parameters()), packed

    with suppress(IncompatibleError, AttributeError, IndexError, RuntimeError, TypeError):
        return load(packed=True)  # some model asks more of a module than its stand-in has
    return load(packed=False)


def _drop_towers(model: nn.Module, called: set[nn.Module]) -> None:
    """Vision and audio, which text never reaches."""
    for name, child in model.named_children():
        if isinstance(child, PreTrainedModel) and called.isdisjoint(child.modules()):
            model.set_submodule(name, nn.Identity())
        else:
            _drop_towers(child, called)


def _context(model: Any, config: Any) -> int:
    """0 if it has no stated limit."""
    stated = next((n for name in _CONTEXT_NAMES if (n := getattr(config, name, None))), 0)
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(positions, "padding_idx", None)) is not None:
        stated -= padding + 1  # RoBERTa and its kin count positions from there
    return max(0, int(stated))


def _rope_switch(config: Any) -> int:
    """The length past which LongRoPE rotates every key differently; -1 without LongRoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    is_long = rope.get("rope_type") == "longrope"
    return int(rope.get("original_max_position_embeddings", -1)) if is_long else -1

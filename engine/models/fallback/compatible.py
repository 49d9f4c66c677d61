"""Any compatible decoder: transformers' modules on paged attention, with the batch as one row."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from headrace.engine.backends.base import Backend
from headrace.engine.backends.batch import simple_batch
from headrace.engine.backends.kv_cache import CacheLayer
from headrace.engine.backends.layers import Attention
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.cache.specs import PagedKV
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.info import ModelInfo
from headrace.engine.models.base import LayerCache, Model
from headrace.engine.models.fallback import compatibility
from headrace.engine.models.fallback.compatibility import IncompatibleError
from headrace.engine.models.fallback.packing import load_pretrained, pack_layers, pack_tables

_IMPLEMENTATION = "headrace"
_TRIAL_TOKENS = 4

Attend = Callable[[Any, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]
"""A layer, its Q, K and V [1, heads, T, head_dim] and its arguments, to [1, T, heads, head_dim]."""


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **arguments: Any
) -> tuple[Tensor, None]:
    """transformers hands a model's unknown keyword arguments down to this function."""
    if (attend := arguments.get("paged_attend")) is None:
        raise IncompatibleError("its layers do not pass arguments on to attention")
    return attend(module, query, key, value, arguments | {"attention_mask": attention_mask}), None


class CompatibleDecoder(Model):
    def __init__(self, kind: Any, config: Any, checkpoint: Checkpoint, backend: Backend) -> None:
        """Raises `IncompatibleError` if it would be wrong on paged attention."""
        self.backend = backend
        self._load(kind, config, checkpoint)

    def bind(self, caches: Sequence[LayerCache]) -> None:
        self._caches = [cache for cache in caches if isinstance(cache, CacheLayer)]

    def embed(self, batch: StagedBatch) -> Tensor:
        """Nothing: the modules embed the ids themselves, and some need them later on."""
        return torch.empty((len(batch.token_ids), 0), device=self.backend.device)

    def forward(self, embeddings: Tensor, batch: StagedBatch) -> Tensor:
        layers = zip(self._caches, self._layers, strict=True)

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any) -> Tensor:
            cache, attention = next(layers)
            q, k, v = (
                part[0].transpose(0, 1).flatten(1).contiguous() for part in (query, key, value)
            )
            self.backend.store(k, v, attention, cache, batch)
            result = self.backend.attend(q, attention, cache, batch)
            return result.float().view(1, -1, attention.heads, attention.head_dim)

        positions = self.backend.upload(batch.host.positions)
        return self._run(batch.token_ids.long(), positions, attend)

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model(inputs_embeds=hidden.float()[None]).logits[0]
        return logits.contiguous()

    def _run(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        output = self._body(
            input_ids=token_ids[None],
            position_ids=positions[None],
            use_cache=False,
            paged_attend=attend,
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden.contiguous()

    def _load(self, kind: Any, config: Any, checkpoint: Checkpoint) -> None:
        text = config.get_text_config()
        compatibility.check_class(kind, text)
        context = text.max_position_embeddings
        self._model = model = load_pretrained(kind, config, checkpoint, attn_implementation="eager")
        pack_tables(model, self.backend)
        multiplied = pack_layers(model, self.backend)
        body = model.get_decoder()
        self._body = body.forward

        # Two short prompts from the middle of the vocabulary, where the ordinary tokens are.
        ids = torch.arange(2 * _TRIAL_TOKENS, device=self.backend.device).view(2, -1)
        ids += text.vocab_size // 2
        stock = self._body(input_ids=ids, use_cache=False)
        AttentionInterface.register(_IMPLEMENTATION, _dispatch)
        model.set_attn_implementation(_IMPLEMENTATION)
        self._layers = self._survey(ids[0])
        compatibility.check_layers(self._layers, text, context)
        self._specs = [PagedKV(each.kv_heads, each.head_dim, each.window) for each in self._layers]
        self.cache_specs = self._specs
        expected = stock.last_hidden_state.transpose(0, 1).flatten(0, 1)
        compatibility.check_agreement(self._decode_side_by_side(ids.tolist()), expected)

        # With its body cut out, the model is its head, and whatever scaling or capping follows.
        output = type(stock)
        body.forward = lambda *_, inputs_embeds, **__: output(last_hidden_state=inputs_embeds)
        self.info = ModelInfo(
            folder=checkpoint.folder,
            architecture=kind.__name__,
            model_type=config.model_type,
            vocab_size=self.logits(expected[:1]).shape[1],
            hidden_size=expected.shape[1],
            context_length=context,
            body_parameters=multiplied,
            attention_width=sum(layer.heads * layer.head_dim for layer in self._layers),
            eos_token_ids=checkpoint.eos_token_ids(),
            sampling_defaults=checkpoint.sampling_defaults(),
            rotary=False,  # if it rotates, it does so before the backend can clamp a position
            path="transformers' modules; no windowed sessions or bit-for-bit answers",
        )

    def _survey(self, token_ids: Tensor) -> list[Attention]:
        """What each layer asks of attention, in the order of their calls."""
        layers = []

        def note(module: Any, query: Tensor, key: Tensor, value: Tensor, arguments: Any) -> Tensor:
            layers.append(compatibility.describe_call(module, query, key, value, arguments))
            return torch.zeros_like(query).transpose(1, 2).contiguous()

        self._run(token_ids, torch.arange(len(token_ids), device=token_ids.device), note)
        return layers

    def _decode_side_by_side(self, prompts: list[list[int]]) -> Tensor:
        """A token of each prompt a step, so that all that is remembered must be in the cache."""
        block_size = math.lcm(16, self.backend.block_multiple)
        layout = self.backend.plan_cache(self._specs, context=0)  # one group, as the batch has
        cache = self.allocate_cache(layout, len(prompts), block_size)
        self.bind([cache.layer(index) for index in range(len(self._specs))])
        states = []
        for position, tokens in enumerate(zip(*prompts, strict=True)):
            spans = [([token], position, [block]) for block, token in enumerate(tokens)]
            batch = self.backend.stage(simple_batch(spans, block_size))
            states.append(self.forward(self.embed(batch), batch))
        return torch.cat(states)

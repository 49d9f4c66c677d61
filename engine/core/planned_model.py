"""A model as its configuration and its files' headers describe it. No weight is read or fetched."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from headrace.engine.backends.base import CPU_LIMITS, GPU_LIMITS
from headrace.engine.backends.kv_cache import dense_token_bytes
from headrace.engine.backends.memory import available_memory
from headrace.engine.backends.select import select_backend, select_device
from headrace.engine.backends.shard import Shard
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import CacheSpec, PagedKV, RecurrentState, TokenSpec
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.overrides import chosen_generation_config
from headrace.engine.checkpoints.tokenizer import imports_torch, locate_tokenizer
from headrace.engine.core.adapter_startup import plan_adapters
from headrace.engine.core.planned_drafter import PlannedDrafter, plan_drafter
from headrace.engine.core.sizing import CacheNeeds, check_block_size
from headrace.engine.errors import StartupError
from headrace.engine.info import HOST, ClassifierInfo, ModelInfo
from headrace.engine.models.decoder import describe_decoder, find_layout
from headrace.engine.models.fallback.pooling import Pooling
from headrace.engine.models.label_tokens import LabelTokens
from headrace.engine.models.loader import explaining, loaded_bytes, plan_checkpoint
from headrace.engine.models.placement import WeightBytes, count_host_layers
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.options import EngineOptions

_UNSTATED_CONTEXT = 2048
_OF_IMAGES = re.compile(r"(^|\.)(visual|vision_\w+|embed_vision)\.")
_OF_AUDIO = re.compile(r"(^|\.)(audio_\w+|embed_audio)\.")


class PlannedModel:
    """Making one raises for most of what a start would refuse, but not for a lack of memory."""

    def __init__(self, given: EngineOptions) -> None:
        adapters = plan_adapters(given, is_loaded=False)
        self.options = options = adapters.options
        device, self._dtype = select_device(options)
        self.device, self.card_bytes = str(device), _card_bytes(device, options)
        self._token_bytes = self._check_backend()
        self.weight_bytes = Counter[str]()  # by device, and on a GPU for each rank
        self.host_layers = 0  # whose experts stay on the host, beside a GPU
        chosen_generation_config(options)
        with explaining(options):
            tokenizer = locate_tokenizer(options)
            shard = Shard(0, options.tensor_parallel_size)
            self.checkpoint, tuned = plan_checkpoint(options, shard)
            self.needs_torch_to_tokenize = imports_torch(tokenizer or self.checkpoint.folder)
            self.is_tuned, self.takes_images = bool(tuned), bool(tuned and tuned.image_encoder)
            sizes, pooling = self._sizes(), Pooling.read(self.checkpoint, torch.device(HOST))
            plan = tuned.plan if tuned else None
            info, specs = self._tuned(plan) if plan else self._untuned(pooling)
            if plan:
                self._place_experts(plan, sizes)
                self.weight_bytes[self.device] += adapters.slots * self._adapter_bytes(plan)
            elif adapters.slots:
                raise StartupError("LoRA adapters need a model on the tuned path")
            self._drafter = plan_drafter(options, self.checkpoint, plan, self._dtype)
            if labels := LabelTokens.read(self.checkpoint, options):
                info = replace(info, classifier=_classifier(*labels.labels))
        self.weight_bytes[self.device] += sum(sizes.values())
        if self.card_bytes:
            self.weight_bytes[self.device] //= options.tensor_parallel_size
        self.weight_bytes[self.device] += self._drafter.weight_bytes if self._drafter else 0
        info = replace(info, is_embedder=pooling is not None, precision=self.checkpoint.precision)
        self.needs = self._cache_needs(replace(info, warnings=self.checkpoint.warnings), specs)

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(name for each in self._checkpoints for name in each.weight_files())

    @property
    def is_downloaded(self) -> bool:
        return all(each.is_downloaded for each in self._checkpoints)

    def download(self) -> None:
        with explaining(self.options):
            for checkpoint in self._checkpoints:
                checkpoint.download()
            if self._drafter:
                self._drafter.download()

    @property
    def _checkpoints(self) -> list[Checkpoint]:
        return [self.checkpoint, *([] if (own := self.checkpoint.projector) is None else [own])]

    def _check_backend(self) -> Callable[[TokenSpec], int]:
        """Returns its `token_bytes`. A GPU's is not made, since that compiles kernels."""
        if self.card_bytes:
            itemsize = 1 if self.options.kv_cache_dtype == "fp8" else self._dtype.itemsize
            return partial(dense_token_bytes, itemsize=itemsize)
        check_block_size(self.options, backend := select_backend(self.options))
        return backend.token_bytes

    def _sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for checkpoint in reversed(self._checkpoints):
            sizes |= loaded_bytes(checkpoint, self.options, self._dtype)
        unused = [_OF_AUDIO, *([] if self.takes_images else [_OF_IMAGES])]
        return {n: size for n, size in sizes.items() if not any(u.search(n) for u in unused)}

    def _tuned(self, plan: DecoderPlan) -> tuple[ModelInfo, list[CacheSpec]]:
        passes = plan.config.get("total_ut_steps", 1) if self.options.loop_kv == "per-pass" else 1
        return describe_decoder(plan, self.checkpoint), [*plan.cache_specs().values()] * passes

    def _untuned(self, pooling: Pooling | None) -> tuple[ModelInfo, list[CacheSpec]]:
        """Its true cache is measured as it loads. This takes every layer for plain attention."""
        from headrace.engine.models.fallback.select import choose_modules  # seconds to import

        config, decoder, pooling = choose_modules(self.checkpoint, pooling)
        text = config.get_text_config()
        context = getattr(text, "max_position_embeddings", None) or _UNSTATED_CONTEXT
        if pooling:
            context = min(context, self.options.max_model_len or pooling.trained_length or context)
        info = ModelInfo(
            folder=self.checkpoint.folder,
            architecture=(config.architectures or [config.model_type])[0],
            model_type=config.model_type,
            vocab_size=text.vocab_size,
            hidden_size=text.hidden_size,
            context_length=context,
            body_parameters=0,
            attention_width=0,
            generates=bool(decoder),
            classifier=None if decoder or pooling else _classifier(*config.id2label.values()),
            path="transformers' modules",
        )
        if not decoder:
            return info, []
        heads = getattr(text, "num_attention_heads", None) or 1
        kv_heads = getattr(text, "num_key_value_heads", None) or heads
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // heads
        return info, [PagedKV(kv_heads, head_dim)] * text.num_hidden_layers

    def _place_experts(self, plan: DecoderPlan, sizes: dict[str, int]) -> None:
        if not self.card_bytes or self.options.tensor_parallel_size > 1:
            return
        if (weights := WeightBytes.of(sizes, find_layout(plan, self.checkpoint)[0])).experts:
            room = self.card_bytes, available_memory()
            self.host_layers = count_host_layers(plan, weights, self.options, *room)
            self.weight_bytes[HOST] += weights.on_host(self.host_layers)
            self.weight_bytes[self.device] -= weights.on_host(self.host_layers)

    def _adapter_bytes(self, plan: DecoderPlan) -> int:
        """Of one slot."""
        widths = sum(sum(tensor.shape) for tensor in plan.tensors() if len(tensor.shape) == 2)
        return widths * (self.options.max_lora_rank or 0) * self._dtype.itemsize

    def _cache_needs(self, info: ModelInfo, specs: list[CacheSpec]) -> CacheNeeds:
        options = self.options
        on_gpu = bool(self.card_bytes)
        drafter = self._drafter or PlannedDrafter()
        specs = [*specs, *drafter.cache_specs]
        layout = CacheLayout.plan(
            [spec for spec in specs if not isinstance(spec, RecurrentState)],
            self._token_bytes,
            options.max_model_len or info.context_length,
        )
        itemsize = (self._dtype if on_gpu else torch.float32).itemsize
        return CacheNeeds(
            info,
            layout,
            (1 + drafter.kept_states) * info.hidden_size * itemsize,
            sum(4 * spec.floats for spec in specs if isinstance(spec, RecurrentState)),
            GPU_LIMITS if on_gpu else CPU_LIMITS,
            drafts=options.num_speculative_tokens if self._drafter else 0,
        )


def _classifier(*labels: str) -> ClassifierInfo:
    return ClassifierInfo(labels=labels, exclusive=len(labels) > 1, separator_id=None)


def _card_bytes(device: torch.device, options: EngineOptions) -> int:
    """What the server may take of a GPU; 0 for the host."""
    from headrace.engine.backends.cuda.memory import usable_memory

    return usable_memory(device, options.gpu_memory_utilization) or 0

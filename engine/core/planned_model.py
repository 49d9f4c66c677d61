"""A model as its configuration and its files' headers describe it. No weight is read or fetched."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial

import torch

from headrace.engine.backends.base import CPU_LIMITS, GPU_LIMITS
from headrace.engine.backends.kv_cache import dense_token_bytes
from headrace.engine.backends.memory import available_memory
from headrace.engine.backends.select import select_device
from headrace.engine.backends.shard import Shard
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import CacheSpec, PagedKV, RecurrentState
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.locate import find_gguf
from headrace.engine.checkpoints.tokenizer import locate_tokenizer
from headrace.engine.core.adapter_startup import plan_adapters
from headrace.engine.core.sizing import CacheNeeds
from headrace.engine.info import HOST, ClassifierInfo, ModelInfo
from headrace.engine.models.decoder import describe_decoder, find_layout
from headrace.engine.models.drafters.select import draft_options, head_plans
from headrace.engine.models.fallback.pooling import Pooling
from headrace.engine.models.label_tokens import LabelTokens
from headrace.engine.models.loader import explaining, loaded_bytes, plan_checkpoint
from headrace.engine.models.placement import WeightBytes, count_host_layers
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.options import EngineOptions

_COARSE_BITS = 4.5  # of each weight in an MTP head's copy of the model's head
_UNSTATED_CONTEXT = 2048
_OF_IMAGES = re.compile(r"(^|\.)(visual|vision_\w+|embed_vision)\.")
_OF_AUDIO = re.compile(r"(^|\.)(audio_\w+|embed_audio)\.")


class PlannedModel:
    """Making one raises for all that a start would refuse before it reads a weight, but memory."""

    def __init__(self, given: EngineOptions) -> None:
        adapters = plan_adapters(given, is_loaded=False)
        self.options = options = adapters.options
        device, self._dtype = select_device(options)
        self.device, self.card_bytes = str(device), _card_bytes(device, options)
        self.weight_bytes = Counter[str]()  # by device, and on a GPU for each rank
        self.host_layers = 0  # whose experts stay on the host, beside a GPU
        self._drafts = 0
        with explaining(options):
            locate_tokenizer(options)
            self.checkpoint, tuned = plan_checkpoint(
                options, Shard(0, options.tensor_parallel_size)
            )
            self.is_tuned, self.takes_images = bool(tuned), bool(tuned and tuned.image_encoder)
            sizes, pooling = self._sizes(), Pooling.read(self.checkpoint, torch.device(HOST))
            if tuned:
                info, specs = self._tuned(tuned.plan)
                self._place_experts(tuned.plan, sizes)
                self.weight_bytes[self.device] += adapters.slots * self._adapter_bytes(tuned.plan)
            else:
                info, specs = self._untuned(pooling)
            self.weight_bytes[self.device] += sum(sizes.values())
            if self.card_bytes:
                self.weight_bytes[self.device] //= options.tensor_parallel_size
            if options.draft_model:
                self._drafts = options.num_speculative_tokens
                self.weight_bytes[self.device] += self._draft_model(download=False)
            if labels := LabelTokens.read(self.checkpoint, options):
                info = replace(info, classifier=_classifier(*labels.labels))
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
            if self.options.draft_model:
                self._draft_model(download=True)

    @property
    def _checkpoints(self) -> list[Checkpoint]:
        return [self.checkpoint, *([] if (own := self.checkpoint.projector) is None else [own])]

    def _sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for checkpoint in reversed(self._checkpoints):
            sizes |= loaded_bytes(checkpoint, self.options, self._dtype)
        unused = [_OF_AUDIO, *([] if self.takes_images else [_OF_IMAGES])]
        return {n: size for n, size in sizes.items() if not any(u.search(n) for u in unused)}

    def _tuned(self, plan: DecoderPlan) -> tuple[ModelInfo, list[CacheSpec]]:
        options, config, specs = self.options, plan.config, [*plan.cache_specs().values()]
        if options.loop_kv == "per-pass":
            specs *= config.get("total_ut_steps", 1)
        if options.speculative == "ngram":
            self._drafts = options.num_speculative_tokens
        elif options.speculative != "none" and not options.draft_model:
            specs += self._mtp_head(plan)
        return describe_decoder(plan, self.checkpoint), specs

    def _mtp_head(self, plan: DecoderPlan) -> list[CacheSpec]:
        """Counts the weights of any head, and returns what it caches."""
        config = plan.config
        if (build := head_plans().get(config["model_type"])) is None:
            return []
        head = build(config)
        if (own := self.checkpoint.open_head(head.tensors(), head.gguf_names, None)) is None:
            return []
        self._drafts = self.options.num_speculative_tokens
        size = int(config.vocab_size * config.hidden_size * _COARSE_BITS / 8)
        if own is not self.checkpoint:
            size += sum(loaded_bytes(own, self.options, self._dtype).values())
        self.weight_bytes[self.device] += size
        return [block.cache_spec for _, block in head.named_blocks() if block.cache_spec]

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

    def _draft_model(self, *, download: bool) -> int:
        """Returns the bytes of its weights."""
        options = draft_options(self.options, self.options.draft_model or "")
        if source := find_gguf(options.model, None, options.download_dir):
            from headrace.engine.checkpoints.gguf.readable import read_if_readable  # and gguf

            if download and source.repository:
                source.repository.download(source.first)
            return sum(t.end - t.offset for t in read_if_readable(source).tensors.values())
        # It may have no tokenizer of its own.
        checkpoint = Checkpoint(replace(options, tokenizer=self.options.model))
        if download:
            checkpoint.download()
        return sum(loaded_bytes(checkpoint, options, self._dtype).values())

    def _cache_needs(self, info: ModelInfo, specs: list[CacheSpec]) -> CacheNeeds:
        options, on_gpu = self.options, bool(self.card_bytes)
        itemsize = 1 if options.kv_cache_dtype == "fp8" else self._dtype.itemsize
        layout = CacheLayout.plan(
            [spec for spec in specs if not isinstance(spec, RecurrentState)],
            partial(dense_token_bytes, itemsize=itemsize),
            options.max_model_len or info.context_length,
        )
        return CacheNeeds(
            info,
            layout,
            info.hidden_size * (self._dtype if on_gpu else torch.float32).itemsize,
            sum(4 * spec.floats for spec in specs if isinstance(spec, RecurrentState)),
            GPU_LIMITS if on_gpu else CPU_LIMITS,
            drafts=self._drafts,
        )


def _classifier(*labels: str) -> ClassifierInfo:
    return ClassifierInfo(labels=labels, exclusive=len(labels) > 1, separator_id=None)


def _card_bytes(device: torch.device, options: EngineOptions) -> int:
    """What the server may take of a GPU; 0 for the host."""
    from headrace.engine.backends.cuda.memory import usable_memory

    return usable_memory(device, options.gpu_memory_utilization) or 0

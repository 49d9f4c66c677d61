"""Loads the drafter that the options name, or else the head that the checkpoint has."""

import math
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path

import torch

from headrace.engine.backends.base import Backend
from headrace.engine.checkpoints.gguf.locate import find_gguf
from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.errors import StartupError
from headrace.engine.models import drafters
from headrace.engine.models.base import Model
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.decoder import Decoder
from headrace.engine.models.drafters.base import DeviceDrafter, Drafter
from headrace.engine.models.drafters.coarse_head import CoarseHead
from headrace.engine.models.drafters.companion import load_companion
from headrace.engine.models.drafters.dflash import DFlash
from headrace.engine.models.drafters.draft_model import DraftModel
from headrace.engine.models.drafters.gemma4 import Gemma4Assistant
from headrace.engine.models.drafters.mtp import MtpHead, MtpPlan
from headrace.engine.models.drafters.ngram import NgramLookup
from headrace.engine.models.loader import explaining, free_memory, load_model
from headrace.engine.options import EngineOptions


def load_drafter(
    options: EngineOptions, target: Model, local: Backend, tokenizer: Tokenizer
) -> Drafter | None:
    """`local` is this rank's own backend, which cuts nothing."""
    info = target.info
    can_speculate = info.generates and info.output_cacheable
    if options.speculative == "none" or not (options.names_drafter or can_speculate):
        return None
    if not can_speculate:
        raise StartupError("speculation needs a decoder that runs at full depth on paged attention")
    if options.speculative == "ngram":
        return NgramLookup()
    file = _head_file(options)
    if options.draft_model and not file:
        return _load_draft_model(options, options.draft_model, target, local, tokenizer)
    with explaining(options, f"the MTP head of {options.model}"), torch.no_grad():
        head = _load_head(options, target, file)
    if head is None and options.names_drafter:
        raise StartupError(f"{file or options.model} has no MTP head that runs with this model")
    return head


@cache
def head_plans() -> Mapping[str, Callable[[ModelConfig], MtpPlan]]:
    """By the type of their decoder. Each file lists its own as `HEADS`."""
    files = pkgutil.iter_modules(drafters.__path__, f"{drafters.__name__}.")
    listed = (getattr(import_module(file.name), "HEADS", {}) for file in files)
    return {model_type: plan for heads in listed for model_type, plan in heads.items()}


def draft_options(options: EngineOptions, name: str) -> EngineOptions:
    """Those with which to open a drafter's own checkpoint."""
    return replace(
        options,
        model=name,
        revision=None,
        tokenizer=None,
        hf_overrides=None,
        tensor_parallel_size=1,
        language_model_only=True,
        n_cpu_moe=0,
    )


def _head_file(options: EngineOptions) -> Path | None:
    """Returns `draft_model` if it is a GGUF file of only a head, whose name then says so."""
    name = options.draft_model or ""
    if "mtp" not in name.lower() or not (source := find_gguf(name, None, options.download_dir)):
        return None
    from headrace.engine.checkpoints.gguf_checkpoint import head_file  # and gguf itself

    return head_file(source)


def _load_head(options: EngineOptions, target: Model, file: Path | None) -> MtpHead | None:
    if not isinstance(target, Decoder) or target.info.is_embedder or target.info.classifier:
        return None
    config = target.plan.config
    if (build := head_plans().get(config["model_type"])) is None:
        return None
    plan = build(config)
    if (own := target.checkpoint.open_head(plan.tensors(), plan.gguf_names, file)) is None:
        return None
    if not options.names_drafter:
        _check_room(plan, target)
    head = MtpHead(plan, own, target, CoarseHead(target, target.checkpoint))
    head.folder = file
    return head


def _check_room(plan: MtpPlan, target: Decoder) -> None:
    """A head that nobody has asked for leaves at least half of the free memory to the cache."""
    backend, info = target.backend, target.info
    count = sum(math.prod(t.shape) for t in plan.tensors().values() if not t.optional)
    needed = count * backend.dtype.itemsize + info.vocab_size * info.hidden_size
    needed //= backend.shard.size if backend.is_gpu else 1
    if not backend.unanimous(2 * needed <= free_memory(backend)):
        raise StartupError(f"its {needed >> 20} MiB would leave too little memory for the cache")


def _load_draft_model(
    options: EngineOptions, name: str, target: Model, local: Backend, tokenizer: Tokenizer
) -> DeviceDrafter:
    own = draft_options(options, name)
    with explaining(own), torch.no_grad():
        shared = replace(own, tensor_parallel_size=options.tensor_parallel_size)
        if companion := load_companion(shared, target, [Gemma4Assistant, DFlash]):
            return companion
    # Every rank has all of it. Sizes of one family often pad their token tables differently.
    draft = load_model(own, local, vocab_size=target.info.vocab_size)
    info = draft.info
    if not info.generates or info.passes > 1 or not info.rotary:
        raise StartupError("the draft model must be a plain decoder with rotary positions")
    same_tokens = Tokenizer(info.folder).backend.get_vocab() == tokenizer.backend.get_vocab()
    if info.vocab_size != target.info.vocab_size or not same_tokens:
        raise StartupError("the draft model must have the same vocabulary as the served one")
    return DraftModel(draft, target, name)

"""Builds the model that a checkpoint describes, on the fastest path that is right for it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from headrace.engine.backends.base import Backend
from headrace.engine.backends.memory import available_memory
from headrace.engine.backends.quantized import Weight
from headrace.engine.backends.shard import Shard
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.locate import find_gguf
from headrace.engine.checkpoints.hub import Repository, default_prompt, one_line
from headrace.engine.checkpoints.mapped import MAPPED
from headrace.engine.checkpoints.tokenizer import tokenizer_warnings
from headrace.engine.errors import StartupError
from headrace.engine.models.base import Model
from headrace.engine.models.config import UnsupportedError
from headrace.engine.models.decoder import find_layout, stored_head
from headrace.engine.models.encoder_choice import plan_encoder
from headrace.engine.models.fallback.pooling import Pooling
from headrace.engine.models.label_tokens import LabelTokens, restore_architecture
from headrace.engine.models.placement import WeightBytes, count_host_layers, keep_on_host
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.models.registry import (
    TunedModel,
    check_rank_count,
    gguf_catalog,
    plan_model,
    prepare_checkpoint,
)
from headrace.engine.options import EngineOptions

_WITH_A_HEAD = ("ForCausalLM", "ForConditionalGeneration", "Model")
_ONLY_DRAFTS = ("AssistantForCausalLM", "DraftModel")
# Held as floats even if they come quantized: a vision tower, and latent attention's keys.
_WIDENED = re.compile(r"^model\.(vision_model|connector)\.|\.kv_b_proj\.")


def load_model(options: EngineOptions, backend: Backend, vocab_size: int | None = None) -> Model:
    """`vocab_size` pads or trims the token tables."""
    checkpoint, tuned = vet_model(options, backend, vocab_size)
    with explaining(options), torch.no_grad():
        pooling = Pooling.read(checkpoint, backend.device)
        label_tokens = LabelTokens.read(checkpoint, options)
        if tuned:
            model: Model = tuned.load(tuned.plan, checkpoint, backend, options)
            if encoder := tuned.image_encoder:
                model.image_encoder, projector = encoder, checkpoint.projector
                path = projector.folder if projector else None
                model.info = replace(model.info, vision=encoder.load(backend), projector=path)
        else:  # transformers' modelling code takes seconds to import
            from headrace.engine.models.fallback.select import load_from_modules

            model = load_from_modules(checkpoint, backend, pooling, options.max_model_len)
        model.info = replace(
            model.info,
            precision=checkpoint.precision,
            warnings=checkpoint.warnings + tokenizer_warnings(checkpoint.folder),
            is_embedder=pooling is not None,
            default_prompt=default_prompt(checkpoint.folder),
        )
        if label_tokens:
            label_tokens.apply_to(model)
        return model


def vet_model(
    options: EngineOptions, backend: Backend, vocab_size: int | None = None
) -> tuple[Checkpoint, TunedModel | None]:
    """Makes the refusals that need no weights, and plans the model if it has a tuned path."""
    with explaining(options):
        checkpoint, tuned = plan_checkpoint(options, backend.shard, vocab_size)
        if not (tuned and _place_experts(tuned.plan, checkpoint, options, backend)):
            check_memory(checkpoint, options, backend)
        return checkpoint, tuned


def plan_checkpoint(
    options: EngineOptions, shard: Shard, vocab_size: int | None = None
) -> tuple[Checkpoint, TunedModel | None]:
    """As `vet_model`, whatever the memory."""
    checkpoint = open_checkpoint(options, vocab_size)
    restore_architecture(checkpoint)
    _check_options(checkpoint, options)
    try:
        return checkpoint, _plan(checkpoint, options, shard)
    except UnsupportedError as reason:
        _check_untuned(checkpoint, options, reason)
        return checkpoint, None


@contextmanager
def explaining(options: EngineOptions, what: str | None = None) -> Iterator[None]:
    """Turns any failure to load the model, or `what` part of it, into a `StartupError`."""
    what = what or options.model
    try:
        yield
    except StartupError:
        raise
    except UnsupportedError as reason:
        raise StartupError(
            f"{options.model} is a GGUF file, which needs the tuned path, but {reason}"
        ) from reason
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise StartupError(f"not enough memory for the weights of {what}") from error
    except Exception as error:  # the files can hold anything, and libraries read them too
        cause = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
        raise StartupError(f"{what} cannot be loaded: {cause}") from error


def open_checkpoint(options: EngineOptions, vocab_size: int | None = None) -> Checkpoint:
    if source := find_gguf(options.model, options.revision, options.download_dir):
        from headrace.engine.checkpoints.gguf_checkpoint import GgufCheckpoint  # and gguf itself

        return GgufCheckpoint(source, options, gguf_catalog(), vocab_size)
    prepare_checkpoint(checkpoint := Checkpoint(options, vocab_size))
    return checkpoint


def read_head(options: EngineOptions) -> Weight:
    """The head's weight as the files of a tuned model have it."""
    with explaining(options):
        checkpoint = open_checkpoint(options)
        return stored_head(plan_model(checkpoint.config).plan, checkpoint)


def check_exists(model: str, options: EngineOptions) -> None:
    """Raises for a wrong name, without fetching any weights."""
    if not find_gguf(model, None, options.download_dir):
        Repository(model, cache=options.download_dir).locate(vet=lambda _: None)


def _plan(checkpoint: Checkpoint, options: EngineOptions, shard: Shard) -> TunedModel:
    names = checkpoint.config.get("architectures") or ()
    pooling = Pooling.read(checkpoint, torch.device("cpu"))
    if not all(name.endswith(_WITH_A_HEAD) for name in names):
        raise UnsupportedError("it is not a text decoder")
    if pooling is not None and not pooling.is_a_decoders:
        raise UnsupportedError("it pools as an encoder does")
    if options.tensor_parallel_size > 1:
        check_rank_count(checkpoint.config, options.tensor_parallel_size)
    tuned = plan_model(checkpoint.config, shard, options.max_model_len)
    _, head = find_layout(tuned.plan, checkpoint)
    only_embeds = pooling is not None or any(name.endswith("Model") for name in names)
    if only_embeds and not (tuned.plan.head.may_tie or f"{head}.weight" in checkpoint):
        raise UnsupportedError("it has no head")
    if encoder := plan_encoder(checkpoint, tuned.plan.config, options):
        return plan_model(checkpoint.config, shard, options.max_model_len, encoder)
    return tuned


def _check_untuned(checkpoint: Checkpoint, options: EngineOptions, reason: Exception) -> None:
    where = f"this model runs on transformers' modules, because {reason}"
    if options.tensor_parallel_size > 1:
        raise StartupError(f"tensor parallelism needs the tuned path, and {where}")
    if checkpoint.has_raw_mxfp4:
        raise StartupError(f"mxfp4 weights need the tuned path, and {where}")
    if any(map(MAPPED.search, checkpoint)):
        raise StartupError(f"an n-gram table needs the tuned path, and {where}")


def check_context(options: EngineOptions, context: int) -> None:
    if (options.max_model_len or 0) > context:
        raise StartupError(f"max_model_len is past the model's context of {context}")


def _check_options(checkpoint: Checkpoint, options: EngineOptions) -> None:
    is_draft = options.model == options.draft_model  # and the options are its target's
    for name in checkpoint.config.get("architectures") or ():
        if name.endswith(_ONLY_DRAFTS):
            advice = "which is not supported" if is_draft else "so give it as --draft-model"
            raise StartupError(f"{options.model} only drafts, as a {name}, {advice}")
    context = checkpoint.text_config.get("max_position_embeddings")
    if isinstance(context, int) and not is_draft:
        check_context(options, context)
    if checkpoint.config["model_type"] == "ouro" or is_draft:
        return
    if (options.early_exit_threshold or 1) < 1 or options.loop_kv == "shared":
        raise StartupError(
            f"early_exit_threshold and loop_kv are for looped models; {options.model} is not one"
        )


def free_memory(backend: Backend) -> int:
    on_gpu = backend.device.type == "cuda"
    return torch.cuda.mem_get_info(backend.device)[0] if on_gpu else available_memory()


def check_memory(checkpoint: Checkpoint, options: EngineOptions, backend: Backend) -> None:
    """Ahead of time, because a process that outgrows the host is killed without a word."""
    needed = sum(loaded_bytes(checkpoint, options, backend.dtype).values())
    needed //= options.tensor_parallel_size if backend.device.type == "cuda" else 1
    needed += sum(loaded_bytes(checkpoint.projector, options, backend.dtype).values())
    if needed > (free := free_memory(backend)):
        raise StartupError(
            f"not enough memory: the weights of {options.model} need {needed >> 20} MiB, "
            f"and {max(free, 0) >> 20} MiB are free on {backend.device}"
        )


def _place_experts(
    plan: DecoderPlan, checkpoint: Checkpoint, options: EngineOptions, backend: Backend
) -> bool:
    """Returns whether any stay in host memory. Both memories have then been checked."""
    if options.tensor_parallel_size > 1 or (card := backend.card_memory()) is None:
        return False
    sizes = loaded_bytes(checkpoint.projector, options, backend.dtype)
    sizes |= loaded_bytes(checkpoint, options, backend.dtype)
    if not (weights := WeightBytes.of(sizes, find_layout(plan, checkpoint)[0])).experts:
        return False
    layers = count_host_layers(plan, weights, options, card, available_memory())
    keep_on_host(plan, layers)
    return layers > 0


def loaded_bytes(
    checkpoint: Checkpoint | None, options: EngineOptions, dtype: torch.dtype
) -> dict[str, int]:
    """What each weight will take in memory, by its name."""
    itemsize = 1 if options.quantization else dtype.itemsize
    return checkpoint.loaded_bytes(itemsize, _WIDENED.search) if checkpoint else {}

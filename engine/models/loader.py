"""Builds the model that a checkpoint describes, on the fastest path that is right for it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from headrace.engine.backends.base import Backend
from headrace.engine.backends.memory import available_memory
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.locate import find_gguf
from headrace.engine.checkpoints.hub import Repository, one_line
from headrace.engine.errors import StartupError
from headrace.engine.models.base import Model
from headrace.engine.models.config import ModelConfig, find_model_config
from headrace.engine.models.fallback.pooling import Pooling
from headrace.engine.models.gemma4_weights import Gemma4Weights
from headrace.engine.models.hybrid_weights import HybridWeights
from headrace.engine.models.looped import load_looped
from headrace.engine.models.rank_counts import ONLY_TUNED, check_rank_count
from headrace.engine.models.weights import DecoderWeights
from headrace.engine.options import EngineOptions

_WITH_A_HEAD = ("ForCausalLM", "ForConditionalGeneration", "Model")
_WIDENED = re.compile(r"^model\.(vision_model|connector)\.|per_layer_input_gate")  # if quantized
_BUILDERS = {"plain": DecoderWeights, "hybrid": HybridWeights, "gemma4": Gemma4Weights}


def load_model(options: EngineOptions, backend: Backend, vocab_size: int | None = None) -> Model:
    """`vocab_size` pads or trims the token tables."""
    checkpoint = vet_model(options, backend, vocab_size)
    with _explaining(options), torch.no_grad():
        model = _build(checkpoint, options, backend)
        model.info = replace(
            model.info, precision=checkpoint.precision, warnings=checkpoint.warnings
        )
        return model


def vet_model(
    options: EngineOptions, backend: Backend, vocab_size: int | None = None
) -> Checkpoint:
    """The refusals that need no weights."""
    with _explaining(options):
        checkpoint = open_checkpoint(options, vocab_size)
        _check_options(checkpoint, options)
        _check_ranks(checkpoint, options)
        _check_memory(checkpoint, options, backend)
        return checkpoint


@contextmanager
def _explaining(options: EngineOptions) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise StartupError(f"not enough memory for the weights of {options.model}") from error
    except Exception as error:  # the files can hold anything, and libraries read them too
        cause = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
        raise StartupError(f"{options.model} cannot be loaded: {cause}") from error


def open_checkpoint(options: EngineOptions, vocab_size: int | None = None) -> Checkpoint:
    if source := find_gguf(options.model, options.revision, options.download_dir):
        from headrace.engine.checkpoints.gguf_checkpoint import (
            GgufCheckpoint,  # and the gguf package
        )

        return GgufCheckpoint(source, options, vocab_size)
    return Checkpoint(options, vocab_size)


def check_exists(model: str, options: EngineOptions) -> None:
    """Raises for a wrong name, without fetching any weights."""
    if not find_gguf(model, None, options.download_dir):
        Repository(model, cache=options.download_dir).locate(vet=lambda _: None)


def _build(checkpoint: Checkpoint, options: EngineOptions, backend: Backend) -> Model:
    """transformers' modelling code is imported only by the paths that need it: it takes seconds."""
    config, pooling = checkpoint.config, Pooling.read(checkpoint.folder, backend.device)
    names = config.get("architectures") or ()
    if tuned := _tuned_config(checkpoint, pooling):
        weights = _BUILDERS[tuned.family.builder](checkpoint, tuned, backend, options.max_model_len)
        if config["model_type"] == "ouro":
            return load_looped(weights, options)
        if config["model_type"] == "idefics3":
            from headrace.engine.models.media.idefics3 import load_vision

            return load_vision(weights)
        only_embeds = pooling is not None or any(name.endswith("Model") for name in names)
        if weights.has_head or not only_embeds:
            return weights.load()

    if options.tensor_parallel_size > 1:
        raise StartupError(ONLY_TUNED)
    from headrace.engine.models.fallback.select import load_from_modules

    return load_from_modules(checkpoint, backend, pooling, options.max_model_len)


def _tuned_config(checkpoint: Checkpoint, pooling: Pooling | None) -> ModelConfig | None:
    names = checkpoint.config.get("architectures") or ()
    if not all(name.endswith(_WITH_A_HEAD) for name in names):
        return None
    tuned = find_model_config(checkpoint.config)
    return tuned if pooling is None or pooling.is_a_decoders else None


def check_context(options: EngineOptions, context: int) -> None:
    if (options.max_model_len or 0) > context:
        raise StartupError(f"max_model_len is past the model's context of {context}")


def _check_options(checkpoint: Checkpoint, options: EngineOptions) -> None:
    is_draft = options.model == options.draft_model  # and the options are its target's
    context = checkpoint.text_config.get("max_position_embeddings")
    if isinstance(context, int) and not is_draft:
        check_context(options, context)
    if checkpoint.config["model_type"] == "ouro" or is_draft:
        return
    if (options.early_exit_threshold or 1) < 1 or options.loop_kv == "shared":
        raise StartupError(
            f"early_exit_threshold and loop_kv are for looped models; {options.model} is not one"
        )


def _check_ranks(checkpoint: Checkpoint, options: EngineOptions) -> None:
    if (size := options.tensor_parallel_size) == 1:
        return
    tuned = _tuned_config(checkpoint, Pooling.read(checkpoint.folder, torch.device("cpu")))
    if tuned is None:
        raise StartupError(ONLY_TUNED)
    check_rank_count(size, tuned)


def _check_memory(checkpoint: Checkpoint, options: EngineOptions, backend: Backend) -> None:
    """Ahead of time, because a process that outgrows the host is killed without a word."""
    itemsize = 1 if options.quantization else backend.dtype.itemsize
    needed = checkpoint.loaded_bytes(itemsize, _WIDENED.search)
    on_gpu = backend.device.type == "cuda"
    needed //= options.tensor_parallel_size if on_gpu else 1
    free = torch.cuda.mem_get_info(backend.device)[0] if on_gpu else available_memory()
    if needed > free:
        raise StartupError(
            f"not enough memory: the weights of {options.model} need {needed >> 20} MiB, "
            f"and {max(free, 0) >> 20} MiB are free on {backend.device}"
        )

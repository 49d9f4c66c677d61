"""Finds the architecture of a configuration among the files in `architectures`, and plans it."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import NamedTuple

from headrace.engine.backends.shard import Shard, UnshareableError
from headrace.engine.cache.specs import RecurrentState
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.translation import GgufCatalog
from headrace.engine.errors import StartupError
from headrace.engine.models import architectures
from headrace.engine.models.architecture import Architecture, LoadDecoder, Wrapper
from headrace.engine.models.config import Config, ModelConfig, UnsupportedError
from headrace.engine.models.image_encoder import ImageEncoder
from headrace.engine.models.plan import DecoderPlan

_ALONE = Shard()


class TunedModel(NamedTuple):
    plan: DecoderPlan
    load: LoadDecoder
    image_encoder: ImageEncoder | None = None


@cache
def model_types() -> Mapping[str, Architecture | Wrapper]:
    """Each file lists its own as `ARCHITECTURES`, so adding one edits no other."""
    files = pkgutil.iter_modules(architectures.__path__, f"{architectures.__name__}.")
    return {each.model_type: each for f in files for each in import_module(f.name).ARCHITECTURES}


def plan_model(
    stored: Config,
    shard: Shard = _ALONE,
    max_model_len: int | None = None,
    image_encoder: ImageEncoder | None = None,
) -> TunedModel:
    """Raises `UnsupportedError` for a model that must run on transformers' modules."""
    found, stored = _find(stored)
    if not found:
        raise UnsupportedError(f"there are no blocks for the model type {stored['model_type']}")
    both_ways = stored.get("use_bidirectional_attention")
    if (both_ways and both_ways != "vision") or stored.get("is_causal") is False:
        raise UnsupportedError("its attention is not causal")
    if image_encoder:
        stored = {**stored, **image_encoder.text_settings}
    plan = found.build(ModelConfig(found.complete(stored), shard, max_model_len))
    if stored.get("final_logit_softcapping") and not plan.head.cap:
        raise UnsupportedError("it caps its logits")
    if all(isinstance(spec, RecurrentState) for spec in plan.cache_specs().values()):
        raise UnsupportedError("none of its layers has attention")
    return TunedModel(plan, found.load, image_encoder)


def prepare_checkpoint(checkpoint: Checkpoint) -> None:
    """Applies `Architecture.prepare`, if the checkpoint has an architecture here."""
    if architecture := _find(checkpoint.config)[0]:
        architecture.prepare(checkpoint)


def _find(stored: Config) -> tuple[Architecture | None, Config]:
    """With the decoder's own configuration."""
    found = model_types().get(stored["model_type"])
    if isinstance(found, Wrapper):
        stored = found.text_config(stored)
        found = model_types().get(stored["model_type"])
    return found if isinstance(found, Architecture) else None, stored


def check_rank_count(stored: Config, size: int) -> None:
    """Raises unless every block can be cut between so many ranks, and names the sizes that can."""

    def obstacle(size: int) -> UnshareableError | None:
        try:
            plan_model(stored, Shard(size - 1, size))
        except UnshareableError as error:
            return error
        return None

    if cause := obstacle(size):
        heads = plan_model(stored).plan.config.heads
        sizes = (n for n in range(1, heads + 1) if heads % n == 0 and not obstacle(n))
        *first, last = map(str, sizes)
        raise StartupError(
            f"tensor_parallel_size {size} cannot share out this model, with {cause}: "
            f"use {', '.join(first)}{' or ' * bool(first)}{last}"
        )


def gguf_catalog() -> GgufCatalog:
    """All that a reader of GGUF files must be told about architectures."""
    translations = {
        translation.name: (each.model_type, translation)
        for each in model_types().values()
        if isinstance(each, Architecture)
        for translation in each.gguf
    }
    return GgufCatalog(translations, lambda config: plan_model(config).plan.tensors())

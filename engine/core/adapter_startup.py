"""What LoRA asks of start-up: a served adapter's base, the limits, and slots in the model."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from headrace.engine.checkpoints.adapters.files import AdapterFiles, holds_adapter, locate
from headrace.engine.checkpoints.gguf.locate import find_gguf
from headrace.engine.checkpoints.hub import Repository, read_json
from headrace.engine.checkpoints.quantization.formats import take_quantization
from headrace.engine.errors import AdapterError, StartupError
from headrace.engine.models.base import Model
from headrace.engine.models.lora_targets import AdaptedLinears
from headrace.engine.options import EngineOptions
from headrace.engine.worker.runner import SCORING_ROWS

_USUAL_SLOTS, _USUAL_RANK = 8, 16
_USUAL_TOKENS = 8192  # the largest default of max_num_batched_tokens
_SERVE_BASE = "serve the base, with --lora-modules NAME=FOLDER"
_COPY_ENDING = re.compile(r"(-unsloth)?-bnb-[48]bit$")


@dataclass(frozen=True)
class AdapterPlan:
    """Lists the adapters to start with. They are found before the base, which is slow to load."""

    options: EngineOptions  # with the base as `model`, and with LoRA's limits settled
    named: dict[str, AdapterFiles] = field(default_factory=dict)
    served: tuple[str, AdapterFiles] | None = None  # if `model` was an adapter: its name and files

    @property
    def slots(self) -> int:
        return self.options.max_loras or 0 if self.options.enable_lora else 0


def plan_adapters(options: EngineOptions, *, is_loaded: bool) -> AdapterPlan:
    """Finds the adapters that the options name, and settles LoRA's limits.

    With `is_loaded`, the caller brings the model, so `options.model` is only a name.
    """
    named = {}
    for name, source in (options.lora_modules or {}).items():
        with as_startup_error(name):
            named[name] = locate(Repository(str(source), cache=options.download_dir))
    if options.lora_dir and not Path(options.lora_dir).is_dir():
        raise StartupError(f"lora_dir {options.lora_dir} is not a folder")
    plan, repository = AdapterPlan(options, named), _repository(options)
    if not is_loaded and options.bundled_adapter != "ignore" and holds_adapter(repository):
        with as_startup_error(options.model):
            plan = _with_base(plan, locate(repository))
    files = [*named.values(), *([plan.served[1]] if plan.served else [])]
    if not (files or options.enable_lora or options.lora_dir):
        return plan
    slots = min(len(files), _USUAL_SLOTS) if files and not options.lora_dir else _USUAL_SLOTS
    rank = max([_USUAL_RANK, *(each.config.largest_rank for each in files)])
    settled = replace(
        plan.options,
        enable_lora=True,
        max_loras=options.max_loras or slots,
        max_lora_rank=options.max_lora_rank or rank,
    )
    return replace(plan, options=settled)


def add_slots(model: Model, options: EngineOptions) -> None:
    """Allocates the model's adapter slots. Call it before the cache takes the remaining memory."""
    if not model.lora_targets:
        raise StartupError(
            f"LoRA adapters need a model on the tuned path, and {model.info.architecture} is not"
        )
    if model.info.passes > 1 and (options.loop_kv == "shared" or not model.info.output_cacheable):
        raise StartupError("LoRA adapters cannot be used with early exit or a shared loop_kv")
    slots, rank = options.max_loras or _USUAL_SLOTS, options.max_lora_rank or _USUAL_RANK
    tokens = options.max_num_batched_tokens or max(_USUAL_TOKENS, options.max_num_seqs or 0)
    if vision := model.info.vision:  # for which the budget of a step may be raised
        tokens += vision.unsplit_tokens
    tokens = max(tokens, SCORING_ROWS)  # the head scores a cached prompt outside that budget
    try:
        model.lora = AdaptedLinears(model.backend, model.lora_targets, slots, rank, tokens)
    except (MemoryError, RuntimeError) as error:
        message = f"not enough memory for {slots} adapters (max_loras) of rank {rank}"
        raise StartupError(message) from error


@contextmanager
def as_startup_error(name: str) -> Iterator[None]:
    """Turns an adapter's error into a `StartupError` that names the adapter."""
    try:
        yield
    except (AdapterError, StartupError) as error:
        raise StartupError(f"the adapter {name} cannot be served: {error}") from error


def _repository(options: EngineOptions) -> Repository:
    return Repository(options.model, options.revision, options.download_dir)


def _with_base(plan: AdapterPlan, files: AdapterFiles) -> AdapterPlan:
    """Finds a served adapter's base: its config's, or the weights beside it if the user says so."""
    options, repository, folder = plan.options, _repository(plan.options), files.weights.parent
    plan = replace(plan, served=(options.model, files))
    has = partial(repository.fetch_missing, folder)
    if has("config.json") and repository.has_weights(folder):
        if options.bundled_adapter != "apply":
            command = f"headrace serve {shlex.quote(options.model)} --bundled-adapter"
            raise AdapterError(
                "there are full weights beside it, which may have it merged in already. If they "
                f"do, run `{command} ignore`. If they are its base, run `{command} apply`"
            )
        return plan
    if not (base := files.config.base):
        raise AdapterError(f"it names no base: {_SERVE_BASE}")
    config = _base_config(Repository(base, files.config.base_revision, options.download_dir))
    # A fine-tune often brings its own chat template.
    if not options.tokenizer and has("tokenizer_config.json") and has("tokenizer.json"):
        has("chat_template.jinja")
        options = replace(options, tokenizer=str(folder), tokenizer_revision=None)
    if _is_bitsandbytes(config):
        raise AdapterError(_how_to_serve_qlora(base, plan.options, options.tokenizer is not None))
    return replace(plan, options=replace(options, model=base, revision=files.config.base_revision))


def _base_config(base: Repository) -> Any:
    """Explains a missing base, which is often a folder on the machine that trained the adapter."""
    try:
        if find_gguf(base.name, base.revision, base.cache):
            return {}
        return read_json(base.locate_file("config.json") / "config.json")
    except StartupError as error:
        raise AdapterError(f"its base is not at hand ({error}): {_SERVE_BASE}") from error


def _is_bitsandbytes(config: Any) -> bool:
    stated = take_quantization(config) if isinstance(config, dict) else None
    return isinstance(stated, dict) and stated.get("quant_method") == "bitsandbytes"


def _how_to_serve_qlora(base: str, options: EngineOptions, has_tokenizer: bool) -> str:
    """A name only hints at the model that was copied, so the choice is left to the user."""
    plain = _COPY_ENDING.sub("", base) if _COPY_ENDING.search(base) else "PLAIN_BASE"
    command = ["headrace", "serve", plain, "--lora-modules", f"tuned={options.model}"]
    if has_tokenizer:
        command += ["--tokenizer", options.tokenizer or options.model]
    return (
        f"its base {base} is quantized with bitsandbytes, which is not read. It also runs on the "
        f"model that this was made from: run `{shlex.join(command)}`, and ask for the model 'tuned'"
    )

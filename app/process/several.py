"""Starts the engines of a server that has several models."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from headrace.app.settings import Settings
from headrace.app.telemetry.logs import configure_logging
from headrace.engine.errors import naming
from headrace.engine.info import MemoryPlan
from headrace.engine.options import EngineOptions
from headrace.engine.transport import forked
from headrace.engine.transport.process import Launch, ProcessClient

if TYPE_CHECKING:  # the web stack is imported while another process imports torch
    from headrace.app.gateway.pool import ModelPool


def engine_options(settings: Settings) -> EngineOptions:
    return EngineOptions(**settings.engine_options())


def on_demand(models: Sequence[Settings]) -> list[str]:
    return [model.name for model in models if model.load == "on-demand"]


def host_budget(settings: Settings) -> int | None:
    return int(settings.max_memory_gib * 2**30) if settings.max_memory_gib else None


def check_templates(settings: Settings, models: Sequence[Settings]) -> None:
    from headrace.app.chat.templates import check_template_flags  # and transformers

    for each in models or [settings]:
        with naming(each.name) if models else nullcontext():
            check_template_flags(each.chat_template, each.tool_call_parser, each.reasoning_parser)


@contextmanager
def pool_starting(
    settings: Settings, models: Sequence[Settings]
) -> Iterator[Callable[[], "ModelPool"]]:
    """Yields the function that divides the memory, and loads the models that are not on demand."""
    forked.start_importing()

    def load() -> "ModelPool":
        from headrace.app.gateway.pool import ModelPool

        options = {model.name: engine_options(model) for model in models}
        plan = forked.plan_memory(options, on_demand(models), host_budget(settings))
        devices = {name: each.device for name, each in plan.models.items()}
        seats = stack.enter_context(forked.seats_at(devices))
        set_up_logging = partial(configure_logging, settings.log_level)

        def start(model: Settings) -> ProcessClient:
            launch = Launch(engine_options(model), set_up_logging)
            return ProcessClient(launch, partial(forked.Fork, seats[model.name]))

        pool = ModelPool(_settled(models, plan), plan, start)
        stack.callback(pool.shut_down)
        pool.load_at_start()
        return pool

    with ExitStack() as stack:
        yield load


def _settled(models: Sequence[Settings], plan: MemoryPlan) -> list[Settings]:
    """Holds each to its share of the memory, and of a disk cache that several have in common."""
    no_tiers = {"kv_cache_dir": None, "kv_offload_gib": 0.0}
    settled = []
    for model in models:
        each = plan.models[model.name]
        settled.append(
            replace(model, **{**each.settled, **({} if each.info.generates else no_tiers)})
        )
    sharing = Counter(model.kv_cache_dir.parent for model in settled if model.kv_cache_dir)
    return [
        replace(model, kv_cache_dir_gib=model.kv_cache_dir_gib / sharing[folder.parent])
        if (folder := model.kv_cache_dir)
        else model
        for model in settled
    ]

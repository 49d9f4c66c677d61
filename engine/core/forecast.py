"""Says what models will take of the memory before they are loaded, and divides it between them."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import psutil

from headrace.engine.backends.base import host_cache_budget
from headrace.engine.backends.memory import available_memory
from headrace.engine.core.planned_model import PlannedModel
from headrace.engine.core.sizing import size_limits
from headrace.engine.errors import StartupError, naming
from headrace.engine.info import HOST, Forecast, MemoryPlan, in_gib
from headrace.engine.models.placement import WORKING_BYTES
from headrace.engine.options import EngineOptions

_MIB = 1 << 20
# What an engine's process holds once it has imported torch, which differs from build to build.
_IMPORTED_BYTES = psutil.Process().memory_info().rss
# These were measured on Linux, as proportional set sizes.
_GATEWAY_BYTES = 100 * _MIB
_MODULES_BYTES = 170 * _MIB  # of transformers' modelling code
_ENGINE_BYTES = 55 * _MIB  # beyond the imports and the weights
_FORK_BYTES = 20 * _MIB  # the pages of the imports that a forked process writes to
_PACKING = 0.03  # of weights on the host, that goes on padding and on whole huge pages
# For each entry of a vocabulary: in a tokenizer, and in the tables for grammars and text.
_GATEWAY_TOKEN_BYTES, _ENGINE_TOKEN_BYTES = 800, 1200
_CUDA_HOST_BYTES = 1 << 30  # not measured: the driver's own, and Triton's compiler
_STEP_FLOATS = 24  # of a step on a CPU, for each token and each unit of the model's width
_LOGIT_ROWS = 128
_LEAST_CONTEXT = 4096  # of a model that shares the memory, if `max_model_len` does not say
_HOST_SHARE = 0.9


def forecast(options: EngineOptions) -> Forecast:
    """Of a model that has a server to itself. Raises if it would not start."""
    free, model = available_memory() + _IMPORTED_BYTES, PlannedModel(options)
    ready, ranks = _ready_bytes(model), options.tensor_parallel_size
    ready[HOST] += (
        _gateway_bytes([model]) + ranks * _IMPORTED_BYTES + _MODULES_BYTES * (not model.is_tuned)
    )
    room = {HOST: free} | ({model.device: model.card_bytes} if model.card_bytes else {})
    needed = ready + _working_bytes(model)
    needed[model.device] += model.needs.bytes_for(model.options, 1)
    for device, size in needed.items():
        if size > room[device]:
            raise StartupError(
                f"not enough memory: {options.model} ({_named(model.files)}) needs "
                f"{in_gib(size)} before any context, and {device} has {in_gib(room[device])} free"
            )
    left = room[model.device] - ready[model.device]
    if model.card_bytes:
        return _describe(model, ready, (left - WORKING_BYTES, left - WORKING_BYTES))
    usual, most = host_cache_budget(left)
    return _describe(model, ready, (usual // ranks, most // ranks))


def plan_memory(
    models: Mapping[str, EngineOptions],
    on_demand: Collection[str],
    host_bytes: int | None,
    *,
    download: bool = False,
) -> MemoryPlan:
    """Raises unless the models that stay loaded fit beside any one of those `on_demand`."""
    planned = {}
    for name, options in models.items():
        with naming(name):
            planned[name] = PlannedModel(options)
    shared = _gateway_bytes(planned.values()) + _IMPORTED_BYTES + _MODULES_BYTES
    # The gateway keeps the tokenizer of a model that has been unloaded.
    shared += _GATEWAY_TOKEN_BYTES * sum(planned[name].needs.info.vocab_size for name in on_demand)
    free = available_memory() + _IMPORTED_BYTES
    if host_bytes and host_bytes > free:
        raise StartupError(f"max_memory_gib is more than the {in_gib(free)} that are free")
    budget = {HOST: host_bytes or int(_HOST_SHARE * free)}
    for model in planned.values():
        if model.card_bytes:
            budget[model.device] = max(model.card_bytes, budget.get(model.device, 0))

    ready = {
        name: _ready_bytes(each) + Counter({HOST: _FORK_BYTES}) for name, each in planned.items()
    }
    caches: dict[str, int] = {}
    for device, size in budget.items():
        own = {name: model for name, model in planned.items() if model.device == device}
        least = {name: _least_cache(model) for name, model in own.items()}
        needed = {
            name: (ready[name] + _working_bytes(model))[device] + least.get(name, 0)
            for name, model in planned.items()
        }
        spare = _spare_bytes(device, size, shared * (device == HOST), needed, on_demand)
        caches |= _divide(spare, least, own, device, on_demand)

    forecasts = {}
    for name, model in planned.items():
        with naming(name):
            if download:
                model.download()
            forecasts[name] = _describe(model, ready[name], (caches[name], caches[name]))
    return MemoryPlan(forecasts, budget, shared)


def _gateway_bytes(models: Collection[PlannedModel]) -> int:
    """If it imports torch too, it shares that library's code with the engines."""
    has_torch = any(model.needs_torch_to_tokenize for model in models)
    return _GATEWAY_BYTES + has_torch * _IMPORTED_BYTES // 2


def _ready_bytes(model: PlannedModel) -> Counter[str]:
    """What one more model takes, with an empty cache."""
    ready = Counter(model.weight_bytes)
    ready[HOST] += int(_PACKING * ready[HOST]) + _ENGINE_BYTES
    ready[HOST] += (_GATEWAY_TOKEN_BYTES + _ENGINE_TOKEN_BYTES) * model.needs.info.vocab_size
    ready[HOST] += _CUDA_HOST_BYTES if model.card_bytes else 0
    return ready


def _working_bytes(model: PlannedModel) -> Counter[str]:
    """What it takes under load, other than its cache."""
    options, info = model.options, model.needs.info
    working = Counter({HOST: int(options.kv_offload_gib * 2**30) * info.generates})
    if model.card_bytes:
        return working + Counter({model.device: WORKING_BYTES})
    tokens = options.max_num_batched_tokens or model.needs.usual_limits[1]
    tokens = tokens if info.generates else max(tokens, info.context_length)
    logits = _LOGIT_ROWS * info.vocab_size * info.generates
    working[HOST] += 4 * (_STEP_FLOATS * tokens * info.hidden_size + logits)
    return working


def _least_cache(model: PlannedModel) -> int:
    options, needs = model.options, model.needs
    context = options.max_model_len or min(_LEAST_CONTEXT, needs.info.context_length)
    stated = options.kv_cache_memory_bytes if needs.info.generates else None
    return stated or needs.bytes_for(options, context)


def _spare_bytes(
    device: str, budget: int, shared: int, needed: Mapping[str, int], on_demand: Collection[str]
) -> int:
    """Returns what is left with all the models loaded, or failing that with the fewest."""
    if (spare := budget - shared - sum(needed.values())) >= 0:
        return spare
    at_once = {name: size for name, size in needed.items() if name not in on_demand}
    if largest := max(on_demand, key=needed.__getitem__, default=None):
        at_once[largest] = needed[largest]
    if (spare := budget - shared - sum(at_once.values())) >= 0:
        return spare
    parts = [f"{name} needs {in_gib(size)}" for name, size in at_once.items() if size]
    parts += [f"the server itself {in_gib(shared)}"] if shared else []
    raise StartupError(
        f"not enough memory: {', '.join(parts)}, and the budget on {device} is {in_gib(budget)}. "
        "Give more of them `load: on-demand`, or a lower max-model-len"
    )


def _divide(
    spare: int,
    least: Mapping[str, int],
    models: Mapping[str, PlannedModel],
    device: str,
    on_demand: Collection[str],
) -> dict[str, int]:
    """Returns each cache's bytes. One whole context for each comes before more for any."""
    growing = {
        name: model
        for name, model in models.items()
        if model.needs.info.generates
        and not (model.options.kv_cache_tokens or model.options.kv_cache_memory_bytes)
    }
    contexts = {
        name: each.needs.bytes_for(
            each.options, each.options.max_model_len or each.needs.info.context_length
        )
        for name, each in growing.items()
    }
    # Together they take no more of the host by default than one model alone would.
    at_once = len(growing.keys() - on_demand) + bool(growing.keys() & on_demand)
    usual = host_cache_budget(available_memory())[0] if device == HOST else spare * len(models)
    caches = dict(least)
    for wanted in contexts, dict.fromkeys(growing, usual // max(at_once, 1)):
        lacking = {name: max(0, size - caches[name]) for name, size in wanted.items()}
        for served, name in enumerate(sorted(lacking, key=lacking.__getitem__)):
            added = min(lacking[name], spare // (len(lacking) - served))
            caches[name], spare = caches[name] + added, spare - added
    return caches


def _describe(model: PlannedModel, ready: Counter[str], cache: tuple[int, int]) -> Forecast:
    """`cache` is as from `Backend.cache_budget`."""
    limits = size_limits(model.options, model.needs, lambda _: cache)
    most, info = ready + _working_bytes(model), model.needs.info
    if info.generates:
        ranks = 1 if model.card_bytes else model.options.tensor_parallel_size
        most[model.device] += ranks * (limits.cache_bytes + limits.state_slots * limits.state_bytes)
    if model.card_bytes:
        ready = Counter({**ready, model.device: most[model.device]})
    settled = {"n_cpu_moe": model.host_layers}
    if cache[1] and (model.needs.state_bytes or not model.options.kv_cache_tokens):
        settled["kv_cache_memory_bytes"] = cache[1]
    return Forecast(
        info=replace(info, precision=info.precision or model.options.quantization),
        limits=limits,
        device=model.device,
        takes_images=model.takes_images,
        files=model.files,
        is_downloaded=model.is_downloaded,
        weight_bytes=model.weight_bytes.total(),
        ready_bytes=dict(ready),
        most_bytes=dict(most),
        settled=settled,
    )


def _named(files: tuple[str, ...]) -> str:
    return files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1} more"

"""`serve --dry-run`, `pull` and `models`: what a model takes, told before it is loaded."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from headrace.app.process.several import check_templates, engine_options, host_budget, on_demand
from headrace.app.settings import Settings
from headrace.engine.checkpoints.cached import cached_models
from headrace.engine.core.forecast import forecast, plan_memory
from headrace.engine.core.planned_model import PlannedModel
from headrace.engine.errors import StartupError, naming
from headrace.engine.info import HOST, Forecast, MemoryPlan, in_gib
from headrace.engine.options import EngineOptions


def dry_run(settings: Settings, models: Sequence[Settings]) -> str:
    check_templates(settings, models)
    if not models:
        return _facts(settings.name, forecast(engine_options(settings)))
    options = {model.name: engine_options(model) for model in models}
    plan = plan_memory(options, on_demand(models), host_budget(settings))
    blocks = [_facts(name, each) for name, each in plan.models.items()]
    return "\n\n".join([*blocks, _budget(plan)])


def pull(settings: Settings, models: Sequence[Settings]) -> str:
    """A model that is too large for this machine is fetched all the same."""
    if not models:
        PlannedModel(engine_options(settings)).download()
    for model in models:
        with naming(model.name):
            PlannedModel(engine_options(model)).download()
    try:
        return dry_run(settings, models)
    except StartupError as error:
        return f"Downloaded, but it would not start here: {error}"


def list_cached(cache: Path | None) -> str:
    rows = [["MODEL", "FILES", "PATH", "MEMORY", "AT MOST", "CONTEXT"]]
    for name, revision, size in cached_models(cache):
        row = [f"{name} --revision {revision}" if revision else name, in_gib(size)]
        try:
            each = forecast(EngineOptions(model=name, revision=revision, download_dir=cache))
        except StartupError as error:
            is_partial = "cannot be reached" in str(error)  # this command is offline
            cause = "a file is missing: pull it" if is_partial else " ".join(str(error).split())
            rows.append([*row, f"would not start: {cause}"])
            continue
        memory = (in_gib(sizes[each.device]) for sizes in (each.ready_bytes, each.most_bytes))
        rows.append([*row, each.info.path, *memory, str(each.limits.max_model_len)])
    if len(rows) == 1:
        return "No model has been downloaded. `headrace pull owner/name` fetches one."
    # A row's last cell sets no width, since it may be a whole sentence.
    widths = [max(len(row[i]) for row in rows if i < len(row) - 1) for i in range(len(rows[0]) - 1)]
    return "\n".join("  ".join([*map(str.ljust, row[:-1], widths), row[-1]]) for row in rows)


def _facts(name: str, each: Forecast) -> str:
    info, limits = each.info, each.limits
    context = f"{limits.max_model_len} tokens"
    if limits.max_model_len < info.context_length:
        context += f", of the model's {info.context_length}"
    facts = {
        "files": f"{', '.join(each.files)} ({'' if each.is_downloaded else 'not '}downloaded)",
        "path": f"{info.path}, on {each.device}",
        "weights": ", in ".join(filter(None, [in_gib(each.weight_bytes), info.precision])),
        "memory": _memory(each.ready_bytes, each.most_bytes),
        "context": context,
        **({"KV cache": f"{limits.cache_tokens} tokens"} if info.generates else {}),
    }
    lines = [f"  {label:<10}{fact}" for label, fact in facts.items()]
    return "\n".join([name, *lines, *(f"Warning: {warning}" for warning in info.warnings)])


def _memory(ready: Mapping[str, int], most: Mapping[str, int]) -> str:
    cards = [f"{in_gib(size)} on {device}" for device, size in most.items() if device != HOST]
    host = f"{in_gib(ready[HOST])} when ready, and up to {in_gib(most[HOST])} under load"
    return "; on the host ".join([*cards, host])


def _budget(plan: MemoryPlan) -> str:
    budgets = ", and ".join(f"{in_gib(size)} on {device}" for device, size in plan.budget.items())
    fit = "All fit at once." if plan.has_room(plan.models) else "Those on demand take turns."
    return f"The server itself takes {in_gib(plan.shared_bytes)}. The budget is {budgets}. {fit}"

"""The models of a server, by name. Here they are always loaded; `ModelPool` loads and unloads."""

from collections.abc import Callable, Iterator, Sequence

from headrace.app.errors import ApiError
from headrace.app.gateway.served_model import Job, ServedModel
from headrace.app.settings import Settings
from headrace.app.telemetry.record import RequestRecord
from headrace.engine.frontend.async_engine import AsyncEngine
from headrace.engine.inputs import Caller


class Catalog:
    is_pool = False  # if so, metrics and logs name each request's model

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.draining = False  # the server takes no new work
        self._models = models
        self._defaults: dict[Job, ServedModel] = {}

    @staticmethod
    def of(engine: AsyncEngine, settings: Settings) -> "Catalog":
        model = ServedModel(settings, engine.info, engine.limits)
        model.attach(engine)
        return Catalog([model])

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    def named(self, name: object) -> ServedModel | None:
        """Returns the model that has this name, or an adapter of this name."""
        if isinstance(name, str):
            return next((model for model in self if model.answers_to(name)), None)
        return None

    def find(self, name: str | None, job: Job = "generate") -> ServedModel:
        """As `named`, or raises a 404. With no name, it is the first of the fittest for the job."""
        if not name:
            if job not in self._defaults:
                self._defaults[job] = max(self, key=lambda model: model.fitness(job))
            return self._defaults[job]
        if model := self.named(name):
            return model
        served = ", ".join(repr(model.name) for model in self)
        message = f"The model {name!r} is not served here. This server has {served}."
        if any(model.adapters for model in self):
            message += " /v1/models lists its adapters."
        raise ApiError(404, message, param="model", code="model_not_found")

    @property
    def largest_batch(self) -> int:
        return max(model.limits.max_num_seqs for model in self)

    async def start(self, on_stop_signal: Callable[[], None] | None = None) -> None:
        for model in self:
            if model.loads:
                await model.start(on_stop_signal)

    async def hold(self, model: ServedModel, request: RequestRecord, caller: Caller) -> None:
        """Returns once the model is loaded, and keeps it so until `release`. It may refuse."""

    def release(self, request: RequestRecord) -> None:
        """Ends the request's hold on a model, if it has one."""

    def may_swap(self, model: ServedModel) -> bool:
        """Says whether the model is ever unloaded to make room."""
        return False

    async def flush_cache(self, tenant: str) -> None:
        """Forgets a tenant's prompts in every model, and in every tier."""
        for model in self:
            model.engine.flush_cache(tenant)
            await model.engine.cache_flushed(tenant)

    def process_ids(self) -> list[int]:
        """Of all the server's processes but this one."""
        clients = [model.engine.client for model in self]
        return [pid for each in clients for pid in each.process_ids + each.description.rank_pids]

    def fault(self) -> str | None:
        """Says why the server cannot go on, if it cannot. It is safe from any thread."""
        return next(filter(None, (model.engine.fault() for model in self)), None)

    def close(self) -> None:
        """Aborts all work."""
        for model in self:
            model.engine.close()

    def kill(self) -> None:
        """Ends the engines' processes. It is safe from any thread."""
        for model in self:
            model.engine.client.kill()

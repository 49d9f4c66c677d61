"""The message that says that the server is ready."""

from collections import Counter
from collections.abc import Mapping

import psutil

from headrace.app.chat.known_formats import describe
from headrace.app.gateway.catalog import Catalog
from headrace.app.gateway.pool import ModelPool
from headrace.app.gateway.served_model import ServedModel
from headrace.app.http.listener import is_loopback
from headrace.app.process.service import Service
from headrace.app.settings import MIB
from headrace.engine.info import HOST, in_gib

_CHAT = ("/v1/chat/completions", '{"messages": [{"role": "user", "content": "Hello!"}]}')
_COMPLETION = ("/v1/completions", '{"prompt": "Once upon a time"}')
_EMBEDDING = ("/v1/embeddings", '{"input": "Hello!"}')
_CLASSIFY = ("/classify", '{"input": "Hello!"}')
_RERANK = ("/v1/rerank", '{"query": "Who purrs?", "documents": ["Dogs bark.", "Cats purr."]}')
_EVERY_ADDRESS = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def ready_message(service: Service) -> str:
    gateway, models = service.gateway, service.gateway.models
    host = _EVERY_ADDRESS.get(gateway.settings.host, gateway.settings.host)
    host = f"[{host}]" if ":" in host else host
    scheme = "https" if gateway.settings.ssl_certfile else "http"
    url = f"{scheme}://{host}:{service.port}{gateway.settings.root_path.rstrip('/')}"
    lines = []
    for model in models:
        lines += _lines(_model_facts(model) if model.is_loaded else _unloaded_facts(model))
        lines += [""] if models.is_pool else []
    facts = {"memory": _memory(models)}
    facts |= service.stored.facts()
    if service.grpc_port is not None:
        facts["gRPC"] = f"{host}:{service.grpc_port}"
    return "\n".join(
        [
            f"Headrace is ready at {url}",
            *lines,
            *_lines(facts),
            *(f"Warning: {warning}" for warning in _warnings(service)),
            "",
            _curl_line(service, url),
            "",
        ]
    )


def _lines(facts: Mapping[str, str]) -> list[str]:
    return [f"  {name:<10}{fact}" for name, fact in facts.items()]


def _model_facts(model: ServedModel) -> dict[str, str]:
    engine, limits, backend = model.engine, model.limits, model.engine.backend
    kernels = f"{backend.name} ({backend.instruction_set})"
    place = (
        f"{backend.ranks} ranks ({backend.device} first)" if backend.ranks > 1 else backend.device
    )
    facts = {
        "model": f"{model.name}, with a context of {limits.max_model_len} tokens",
        **({"file": engine.info.folder.name} if engine.info.folder.is_file() else {}),
        "path": engine.info.path,
        "backend": f"{kernels} on {place}, {backend.precision}",
        **({"experts": backend.placement} if backend.placement else {}),
    }
    if engine.info.generates and model.chat_template.source:
        facts["replies"] = describe(model.chat_template.reply_format)
    if engine.info.generates:
        drafter, most = engine.drafter, limits.most_drafts
        facts["drafts"] = f"{drafter}, up to {most} tokens a step" if drafter else "none"
        facts["KV cache"] = f"{limits.cache_tokens} tokens, {limits.cache_bytes / MIB:.0f} MiB"
    if slots := limits.state_slots:
        size = slots * limits.state_bytes / MIB
        facts["states"] = f"{slots}, {limits.saved_states} of them for prefixes, {size:.0f} MiB"
    if slots := engine.adapters.slots:
        facts["adapters"] = f"{len(engine.adapters.loaded)} named, {slots} in a batch"
    return facts


def _unloaded_facts(model: ServedModel) -> dict[str, str]:
    context = model.limits.max_model_len
    return {"model": f"{model.name}, on demand, with a context of {context} tokens"}


def _memory(models: Catalog) -> str:
    """A cache in host memory takes its room only as it fills."""
    held, unfilled = Counter({HOST: sum(map(_resident_bytes, [None, *models.process_ids()]))}), 0
    for model in (each for each in models if each.is_loaded and each.info.generates):
        backend, limits = model.engine.backend, model.limits
        if backend.device == HOST:
            unfilled += backend.ranks * (
                limits.cache_bytes + limits.state_slots * limits.state_bytes
            )
    for model in (each for each in models if each.is_loaded and each.engine.backend.held_bytes):
        held[model.engine.backend.device] += model.engine.backend.held_bytes
    cards = [f"{in_gib(size)} on {device}" for device, size in held.items() if device != HOST]
    host = f"{in_gib(held[HOST])} now"
    if isinstance(models, ModelPool):
        host += f", of a budget of {in_gib(models.plan.budget[HOST])}"
    elif unfilled:
        host += f", and {in_gib(held[HOST] + unfilled)} with a full cache"
    return "; on the host ".join([*cards, host])


def _resident_bytes(pid: int | None) -> int:
    """Where the system can tell, a page that processes share counts once among them."""
    process = psutil.Process(pid)
    return int(process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss)


def _warnings(service: Service) -> list[str]:
    gateway, settings = service.gateway, service.gateway.settings
    warnings = [
        f"{model.name}: {warning}" if gateway.models.is_pool else warning
        for model in gateway.models
        for warning in (model.engine.warnings if model.is_loaded else model.info.warnings)
    ]
    if is_loopback(settings.host):
        return warnings
    if not gateway.keys.required:
        warnings.append(f"Anyone who can reach {settings.host} can use this server, without a key.")
    elif settings.grpc_trust_router and service.grpc_port is not None:
        warnings.append("The gRPC worker protocol takes no key: keep its port private.")
    return warnings


def _curl_line(service: Service, url: str) -> str:
    gateway, model = service.gateway, service.gateway.models.find(None)
    path, body = _COMPLETION if model.is_loaded and not model.chat_template.source else _CHAT
    if classifier := model.info.classifier:
        path, body = _CLASSIFY if len(classifier.labels) > 1 else _RERANK
    elif not model.info.generates:
        path, body = _EMBEDDING
    key = ' -H "Authorization: Bearer $HEADRACE_API_KEY"' if gateway.keys.required else ""
    return f"curl {url}{path}{key} -d '{body}'"

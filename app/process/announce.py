"""The message that says that the server is ready."""

from headrace.app.chat.known_formats import describe
from headrace.app.http.listener import is_loopback
from headrace.app.process.service import Service
from headrace.app.settings import MIB

_CHAT = ("/v1/chat/completions", '{"messages": [{"role": "user", "content": "Hello!"}]}')
_COMPLETION = ("/v1/completions", '{"prompt": "Once upon a time"}')
_EMBEDDING = ("/v1/embeddings", '{"input": "Hello!"}')
_CLASSIFY = ("/classify", '{"input": "Hello!"}')
_RERANK = ("/v1/rerank", '{"query": "Who purrs?", "documents": ["Dogs bark.", "Cats purr."]}')
_EVERY_ADDRESS = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def ready_message(service: Service) -> str:
    gateway = service.gateway
    model = gateway.default_model
    engine, limits = model.engine, model.engine.limits
    backend = engine.backend
    kernels = f"{backend.name} ({backend.instruction_set})"
    host = _EVERY_ADDRESS.get(gateway.settings.host, gateway.settings.host)
    host = f"[{host}]" if ":" in host else host
    scheme = "https" if gateway.settings.ssl_certfile else "http"
    url = f"{scheme}://{host}:{service.port}{gateway.settings.root_path.rstrip('/')}"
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
    facts |= service.stored.facts()
    if service.grpc_port is not None:
        facts["gRPC"] = f"{host}:{service.grpc_port}"
    return "\n".join(
        [
            f"Headrace is ready at {url}",
            *(f"  {name:<10}{fact}" for name, fact in facts.items()),
            *(f"Warning: {warning}" for warning in _warnings(service)),
            "",
            _curl_line(service, url),
            "",
        ]
    )


def _warnings(service: Service) -> list[str]:
    gateway, settings = service.gateway, service.gateway.settings
    warnings = [warning for model in gateway.models for warning in model.engine.warnings]
    if is_loopback(settings.host):
        return warnings
    if not gateway.keys.required:
        warnings.append(f"Anyone who can reach {settings.host} can use this server, without a key.")
    elif settings.grpc_trust_router and service.grpc_port is not None:
        warnings.append("The gRPC worker protocol takes no key: keep its port private.")
    return warnings


def _curl_line(service: Service, url: str) -> str:
    gateway, model = service.gateway, service.gateway.default_model
    path, body = _CHAT if model.chat_template.source else _COMPLETION
    if classifier := model.engine.info.classifier:
        path, body = _CLASSIFY if len(classifier.labels) > 1 else _RERANK
    elif not model.engine.info.generates:
        path, body = _EMBEDDING
    key = ' -H "Authorization: Bearer $HEADRACE_API_KEY"' if gateway.keys.required else ""
    return f"curl {url}{path}{key} -d '{body}'"

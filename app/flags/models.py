"""`models:` in the --config file: each served name with its own flags, over the common ones."""

from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import quote

from headrace.app.flags.declared import to_settings
from headrace.app.flags.flag import Values
from headrace.app.flags.values import merged
from headrace.app.settings import SERVER_WIDE, Settings
from headrace.engine.errors import StartupError, naming

_OF_ONE_MODEL = ("model", "served_model_name", "model_aliases", "lora_modules")


def read_models(common: Values, models: Mapping[str, Values]) -> list[Settings]:
    """Returns each model's settings, which are none for a server without `models:`."""
    server = to_settings(common)
    if not models:
        if server.max_memory_gib or server.load != "at-start":
            raise StartupError("--max-memory-gib and --load need `models:` in a --config file")
        return []
    if misplaced := [name for name in _OF_ONE_MODEL if name in common]:
        raise StartupError(f"with `models:`, {_key(misplaced[0])} goes under a model's name")
    if not server.engine_process:
        raise StartupError("with `models:`, each engine has a process: drop --no-engine-process")
    settings = []
    for name, own in models.items():
        with naming(name):
            settings.append(_read_model(name, common, own))
    _check_names(settings)
    return _with_own_cache_folders(settings)


def _read_model(name: str, common: Values, own: Values) -> Settings:
    if "model" not in own:
        raise StartupError("it needs the key model, with a hub id, a folder or a GGUF file")
    if "served_model_name" in own:
        raise StartupError("served-model-name is its key here; model-aliases gives more names")
    if misplaced := sorted(own.keys() & {*SERVER_WIDE, "dry_run", "input", "output"}):
        raise StartupError(
            f"{_key(misplaced[0])} is for the whole server: move it out of `models:`"
        )
    settings = to_settings(merged(common, own) | {"served_model_name": name})
    if settings.tensor_parallel_size > 1:
        raise StartupError("tensor-parallel-size needs a server of its own")
    if settings.kv_role:
        raise StartupError("kv-role needs a server of its own")
    return settings


def _check_names(models: list[Settings]) -> None:
    owners: dict[str, str] = {}
    for model in models:
        for key, names in (
            ("its name", [model.name]),
            ("model-aliases", model.model_aliases),
            ("lora-modules", model.lora_modules or ()),
        ):
            for name in names:
                if (owner := owners.setdefault(name, model.name)) != model.name:
                    with naming(model.name):
                        raise StartupError(f"{name}, in {key}, is also a name of {owner}")


def _with_own_cache_folders(models: list[Settings]) -> list[Settings]:
    """Each engine locks its disk cache, so each gets a folder within the one that is named."""
    return [
        replace(model, kv_cache_dir=folder / f"model-{quote(model.name, safe='')}")
        if (folder := model.kv_cache_dir)
        else model
        for model in models
    ]


def _key(setting: str) -> str:
    return setting.replace("_", "-")

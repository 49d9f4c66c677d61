"""What is imported once, by the process that engines are forked from."""

import gc
from contextlib import suppress
from importlib import import_module

from headrace.engine.backends.memory import release_free_memory

gc.disable()  # importing makes millions of objects, and next to no garbage
for module in (
    "transport.server",
    "core.forecast",
    "decoding.grammar",
    "backends.cpu.startup",
    "models.fallback.select",
):
    with suppress(ImportError):  # an engine that needs it will say so
        import_module(f"headrace.engine.{module}")
import_module("headrace.engine.models.registry").model_types()
release_free_memory()
gc.freeze()  # or a child's collections would write to every page, and so copy it

"""What is imported once, by the process that engines are forked from."""

import gc
from importlib import import_module

gc.disable()  # importing makes millions of objects, and next to no garbage
for module in ("transport.server", "core.forecast", "models.fallback.select"):
    import_module(f"headrace.engine.{module}")
gc.freeze()  # or a child's collections would write to every page, and so copy it

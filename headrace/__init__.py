"""Headrace's Python API. Names load on first use, so importing this does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.app.library import ChatChoice, ChatResult
    from headrace.engine.errors import (
        GenerationError,
        HeadraceError,
        InvalidRequestError,
        OverloadedError,
        StartupError,
    )
    from headrace.engine.outputs import Output, Result, TokenLogprobs
    from headrace.engine.params import Grammar, SamplingParams
    from headrace.library import Engine

__all__ = [
    "ChatChoice",
    "ChatResult",
    "Engine",
    "GenerationError",
    "Grammar",
    "HeadraceError",
    "InvalidRequestError",
    "Output",
    "OverloadedError",
    "Result",
    "SamplingParams",
    "StartupError",
    "TokenLogprobs",
]

_MODULES = (
    "headrace.engine.errors",
    "headrace.engine.params",
    "headrace.engine.outputs",
    "headrace.library",
    "headrace.app.library",
)  # lightest first


def __getattr__(name: str) -> object:
    if name in __all__:
        for module in map(import_module, _MODULES):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'headrace' has no attribute {name!r}")

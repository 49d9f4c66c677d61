"""Watches a model run as it was loaded, to learn which of its modules may be replaced."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

from headrace.engine.models.fallback.split import cache_argument, new_cache

_PACKABLE = (nn.Linear, nn.Embedding, Conv1D)
_STILL_ANSWERED = (Tensor.dtype.__get__, Tensor.device.__get__)  # type: ignore[attr-defined]


class OperationTracer(TorchFunctionMode):
    """Runs a prompt whole, and then in pieces, since a decode may take other branches."""

    def __init__(self, model: Any, token_ids: Tensor) -> None:
        self.called: set[nn.Module] = set()
        self._running: list[nn.Module] = []
        self._read: set[int] = set()
        with ExitStack() as hooks, self:
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            self.logits: Tensor = model(input_ids=token_ids[None], use_cache=False).logits[0]
            with suppress(Exception):  # a cache that fails here is found out, and done without
                _run_in_pieces(model, token_ids)
        # Mamba, for one, multiplies by a linear's weight without calling it.
        self.read_directly = {
            module
            for module in model.modules()
            if any(id(weight) in self._read for weight in module.parameters(recurse=False))
            and isinstance(module, _PACKABLE)
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_inside = self._running and isinstance(self._running[-1], _PACKABLE)
        if not is_inside and func not in _STILL_ANSWERED:
            values = tree_leaves((args, kwargs))
            self._read.update(id(value) for value in values if isinstance(value, nn.Parameter))
        return func(*args, **kwargs or {})

    def _enter(self, module: nn.Module, _: Any) -> None:
        self.called.add(module)
        self._running.append(module)

    def _leave(self, *_: Any) -> None:
        self._running.pop()


def _run_in_pieces(model: Any, token_ids: Tensor) -> None:
    name, cache = cache_argument(model), new_cache(model)
    for piece in token_ids[:5].split([2, 1, 2]):
        output = model(input_ids=piece[None], use_cache=True, **{name: cache})
        cache = getattr(output, name, cache)

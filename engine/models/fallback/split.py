"""Any of transformers' causal models, cut in two at its final hidden states."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.generation.utils import ALL_CACHE_NAMES


class _BodyFinished(Exception):
    """Leaves the model's `forward` before the head, with the body's output."""


class SplitModel:
    """Both halves run the model's own `forward`, so no scaling or capping around them is lost."""

    def __init__(self, model: Any, called: set[nn.Module]) -> None:
        """`called` holds the modules that a trial ran."""
        self.model = model
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        inner = (module for module in model.modules() if module in called and module is not model)
        # The outermost with the table and not the head: a wrapper may hold a whole causal model.
        self._body: Any = next(m for m in inner if {table, head} & set(m.modules()) == {table})
        self._output_type: Any = None
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = cache_argument(model)

    @property
    def takes_positions(self) -> bool:
        return "position_ids" in self._arguments

    def new_cache(self) -> Any:
        return new_cache(self.model)

    def body(self, token_ids: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """[T] to [T, H], and the cache after them. Without the input `cache`, none is used."""
        forward, uses_cache = self._body.forward, "cache" in inputs
        cache = inputs.pop("cache", None)
        if cache is not None:
            inputs[self._cache_name] = cache

        def stop_after(*args: Any, **kwargs: Any) -> None:
            raise _BodyFinished(forward(*args, **kwargs))

        try:
            with self._body_as(stop_after):
                self.model(input_ids=token_ids[None], use_cache=uses_cache, **inputs)
        except _BodyFinished as finished:
            (output,) = finished.args
        self._output_type = type(output)
        returned = getattr(output, self._cache_name, None)
        return output[0][0], cache if returned is None else returned

    def head(self, hidden: Tensor) -> Tensor:
        """[R, H] to [R, V]."""
        output = self._output_type(last_hidden_state=hidden[None])
        unread = torch.zeros((1, len(hidden)), dtype=torch.long, device=hidden.device)
        with self._body_as(lambda *_, **__: output):
            logits: Tensor = self.model(input_ids=unread, use_cache=False).logits[0]
        return logits.float().contiguous()

    @contextmanager
    def _body_as(self, forward: Callable[..., Any]) -> Iterator[None]:
        self._body.forward = forward
        try:
            yield
        finally:
            del self._body.forward


def cache_argument(model: Any) -> str:
    arguments = inspect.signature(model.forward).parameters
    return next((str(name) for name in ALL_CACHE_NAMES if name in arguments), "cache")


def new_cache(model: Any) -> Any:
    """As `generate` starts: None for a model that makes a cache of its own kind."""
    if not model._supports_default_dynamic_cache():
        return None
    return DynamicCache(config=model.config.get_text_config(decoder=True))

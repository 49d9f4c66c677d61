"""Loads quantized weights and experts, and proves each kernel on the first that needs it.

The start-up check runs before a model is known, and would otherwise compile every layout.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from headrace.engine.backends.cuda.experts import (
    DeviceRouter,
    StackedExperts,
    matrices,
    stack_experts,
    stack_packed_experts,
)
from headrace.engine.backends.cuda.kernels.packed import PackedLinear
from headrace.engine.backends.cuda.packed import UnevenError, pack_linear
from headrace.engine.backends.cuda.paths import describe
from headrace.engine.backends.cuda.shape_check import shapes_of
from headrace.engine.backends.cuda.tunables import ExpertsTunable, check_packed, check_routing
from headrace.engine.backends.layers import Activation, Expert
from headrace.engine.backends.quantized import Weight, parts_of
from headrace.engine.errors import StartupError

logger = logging.getLogger("headrace")

_CHECKED_ROWS = 64


class _Backend(Protocol):
    device: torch.device
    dtype: torch.dtype
    checks_shapes: bool

    def warn(self, warning: str) -> None: ...


class CheckedLoader:
    def __init__(self, backend: _Backend) -> None:
        self._backend, self._place = backend, (backend.device, backend.dtype)
        self._faults: dict[object, str | None] = {}  # by what has been checked

    def pack(
        self,
        weights: Sequence[Weight],
        bias: Tensor | None,
        activation: Activation | None = None,
        *,
        alternate: bool = False,
        lookup: bool = False,
    ) -> PackedLinear | None:
        """None for weights that are not quantized, or that must be widened."""
        parts = [part for weight in weights for part in parts_of(weight)]
        if all(isinstance(part, Tensor) for part in parts):
            return None
        if not all(self._is_sound(part[:_CHECKED_ROWS], lookup=lookup) for part in parts):
            return None
        linear = pack_linear(weights, bias, activation, *self._place, alternate=alternate)
        is_plain = len(linear.parts) == 1 and linear.parts[0].sources is None
        return linear if is_plain or not lookup else None  # no format stores a table otherwise

    def check_router(self, router: DeviceRouter) -> DeviceRouter:
        if cause := self._fault(shapes_of(router.rule), lambda: check_routing(router.rule)):
            raise StartupError(
                f"the router's kernel failed its check ({cause}): choose the reference backend"
            )
        return router

    def pack_experts(
        self, experts: Sequence[Expert], activation: Activation, *, fp8: bool
    ) -> StackedExperts:
        def fault(stacked: StackedExperts) -> str | None:
            own = ExpertsTunable(stacked, min(2, stacked.count), self._backend.dtype)
            return self._fault(own.name, lambda: own.check_values(experts, activation, fp8=fp8))

        if not all(isinstance(w, Tensor) for e in experts for w in matrices(e)):
            try:
                stacked = stack_packed_experts(experts, activation, *self._place)
            except UnevenError as error:
                self._backend.warn(f"{error}, so they are widened")
            else:
                if (cause := fault(stacked)) is None:
                    return stacked
                self._warn_of_widening("quantized experts", cause)
        stacked = stack_experts(experts, activation, *self._place, fp8=fp8)
        if cause := fault(stacked):
            raise StartupError(
                f"the experts' kernel failed its check ({cause}): choose the reference backend"
            )
        return stacked

    def _is_sound(self, rows: Weight, *, lookup: bool) -> bool:
        linear = pack_linear([rows], None, None, *self._place, alternate=False)
        planes, dtype = linear.parts[0].planes, self._backend.dtype
        key = (planes.layout, lookup)
        if cause := self._fault(key, lambda: check_packed(linear, rows, dtype, lookup=lookup)):
            self._warn_of_widening(f"{planes.kind} weights", cause)
        return cause is None

    def _fault(self, key: object, check: Callable[[], None]) -> str | None:
        if self._backend.checks_shapes and key not in self._faults:
            try:
                check()
                self._faults[key] = None
            except Exception as error:  # also a kernel that does not compile
                logger.warning("A kernel failed its check", exc_info=error)
                self._faults[key] = describe(error)
        return self._faults.get(key)

    def _warn_of_widening(self, what: str, cause: str) -> None:
        self._backend.warn(f"the kernel for {what} failed its check, so they are widened ({cause})")

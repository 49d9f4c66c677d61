"""Graphs for the interpreter, which freeze what real ones do: every address and Python value."""

import threading
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

from headrace.engine.backends.cuda import capture

_WAITING = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal")
_capturing = threading.local()


class _Noting(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        if function.overloadpacket.__name__ in _WAITING:
            raise RuntimeError(f"{function} waits for the device, which a capture cannot")
        call = partial(function, *arguments, **named or {})
        result = arguments[0] if function._schema.is_mutable else call()
        _capturing.calls.append(partial(_redo, call, result))
        return result


def _redo(call, kept):
    for old, new in zip(tree_leaves(kept), tree_leaves(call()), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


class FrozenRecorder(capture.Recorder):
    """It captures a step only after its first use, since most graphs never have one."""

    def __call__(self, step):
        captured = []

        def replay():
            if not captured:
                result = step()
                captured.extend(self._capture(step))
                return result
            for turn in captured[0]:
                turn()
            return captured[1]

        return replay

    def _on_own_stream(self):
        return nullcontext()

    @contextmanager
    def _graph(self):
        calls = _capturing.calls = []
        try:
            with _Noting():
                yield lambda: [call() for call in calls]
        finally:
            del _capturing.calls


def freeze_graphs():
    launch = GridExecutor.__call__

    def launch_or_note(*arguments, **named):
        call = partial(launch, *arguments, **named)
        _capturing.calls.append(call) if hasattr(_capturing, "calls") else call()

    GridExecutor.__call__, capture.RECORDERS["cpu"] = launch_or_note, FrozenRecorder

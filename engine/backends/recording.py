"""A stack of layers as a list of operations, which a backend can fuse and then replay."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from torch import Tensor

from headrace.engine.backends.operations import Operations, Stack, StagedBatch


class Value:
    """Stands for a tensor, or the batch, while a stack is recorded. torch cannot compute on it."""

    __slots__ = ()


class Call(NamedTuple):
    operation: str  # the name of one of the backend's methods
    arguments: tuple[Any, ...]
    results: tuple[Value, ...]  # a fused operation may return a tuple of several

    @property
    def result(self) -> Value:
        return self.results[-1]

    def operands(self) -> Iterator[Value]:
        return (each for each in self.arguments if isinstance(each, Value))


IsSpent = Callable[[Value], bool]
"""Whether a value is free to overwrite or leave out: it is no view, and nothing later reads it."""

Fusion = Callable[[Call, Call, IsSpent], Call | None]
"""One call that does the work of two neighbours, if the backend has it."""


class Recording:
    def __init__(self, inputs: Sequence[Value], calls: Sequence[Call], result: Value) -> None:
        self.inputs, self.calls, self.result = inputs, calls, result
        last_reads = {value: i for i, call in enumerate(calls) for value in call.operands()}
        self._last_reads = last_reads | {result: len(calls)}
        self._dropped: list[list[Value]] = [[] for _ in range(len(calls) + 1)]  # after each call
        for value, index in self._last_reads.items():
            self._dropped[index].append(value)

    @classmethod
    def of(cls, stack: Stack) -> "Recording":
        recorder, x, batch = _Recorder(), Value(), Value()
        result = stack(cast(Operations, recorder), cast(Tensor, x), cast(StagedBatch, batch))
        if not isinstance(result, Value):
            raise ValueError("a compiled stack may use only the backend's own operations")
        return cls((x, batch), needed_calls(recorder.calls, [result]), result)

    def fused(self, *fusions: Fusion) -> "Recording":
        """With neighbours joined for as long as any of the `fusions` applies."""
        needed_until = dict(self._last_reads)
        for call in reversed(self.calls):
            if call.operation == "columns":  # a view needs its whole, and is never free itself
                whole, until = call.arguments[0], needed_until.get(call.result, 0)
                needed_until[whole] = max(needed_until[whole], until)
                needed_until[call.result] = len(self.calls)

        def is_spent(index: int, value: Value) -> bool:
            return needed_until.get(value, 0) <= index

        calls: list[Call] = []
        for index, call in enumerate(self.calls):
            spent = partial(is_spent, index)
            while calls and (joined := _first_fused(fusions, calls[-1], call, spent)):
                calls.pop()
                call = joined
            calls.append(call)
        return Recording(self.inputs, calls, self.result)

    def run(self, backend: object, *inputs: Any) -> Any:
        """Makes each call on `backend`, and lets go of each value after its last use."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for (operation, arguments, results), dropped in zip(
            self.calls, self._dropped, strict=False
        ):
            given = [values[each] if isinstance(each, Value) else each for each in arguments]
            made = getattr(backend, operation)(*given)
            values.update(zip(results, [made] if len(results) == 1 else made, strict=True))
            for value in dropped:
                del values[value]
        return values[self.result]


def needed_calls(calls: Sequence[Call], values: Iterable[Value]) -> list[Call]:
    """The calls that lead to these values, or to a change of a cache or a state."""
    kept, read = [], set(values)
    for call in reversed(calls):
        if call.result in read or _has_effect(call):
            kept.append(call)
            read.update(call.operands())
    return kept[::-1]


def _has_effect(call: Call) -> bool:
    """Whether it changes a cache or a state."""
    takes_states = any(isinstance(each, Tensor) for each in call.arguments)
    return call.operation.startswith("store") or takes_states


def _first_fused(
    fusions: Sequence[Fusion], first: Call, second: Call, is_spent: IsSpent
) -> Call | None:
    return next(filter(None, (fuse(first, second, is_spent) for fuse in fusions)), None)


class _Recorder:
    """Takes a backend's place, and notes each operation."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __getattr__(self, operation: str) -> Callable[..., Value]:
        getattr(Operations, operation)  # raises for anything else that a backend does

        def record(*arguments: Any) -> Value:
            self.calls.append(Call(operation, arguments, (Value(),)))
            return self.calls[-1].result

        return record

"""Turns a stack into native programs: one, or one for each stretch between two collectives."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor

from headrace.engine.backends.cpu import _native
from headrace.engine.backends.cpu.program import Program
from headrace.engine.backends.operations import CompiledStack, Operations, Stack, StagedBatch
from headrace.engine.backends.recording import Call, IsSpent, Recording, Value

_COLLECTIVES = ("all_reduce", "all_gather")
_ADDING_IN_PLACE = ("linear", "norm", "mix_experts")  # those of `Program` that take an `onto`


def compile_stack(stack: Stack, machine: _native.Machine, backend: Operations) -> CompiledStack:
    """`backend` runs the collectives."""
    recording = fuse(Recording.of(stack))
    batch, calls, end = recording.inputs[1], [], 0
    for is_collective, run in groupby(recording.calls, lambda call: call.operation in _COLLECTIVES):
        own = list(run)
        end += len(own)
        if is_collective:
            calls += own
        else:
            needed = {value for call in recording.calls[end:] for value in call.operands()}
            stretch = _Stretch(machine, own, batch, needed | {recording.result})
            calls.append(Call("replay", (stretch, batch, *stretch.inputs), stretch.results))
    return partial(Recording(recording.inputs, calls, recording.result).run, _Replayer(backend))


def fuse(recording: Recording) -> Recording:
    """Lets a branch's last operation add its result to the residual in place."""
    viewed = {call.arguments[0] for call in recording.calls if call.operation == "columns"}
    sums = {call.result for call in recording.calls if call.operation == "add"}

    def add_in_place(branch: Call, add: Call, is_spent: IsSpent) -> Call | None:
        if add.operation != "add" or branch.operation not in _ADDING_IN_PLACE:
            return None
        if branch.result in sums:  # it has taken on an add already
            return None
        residual, added = add.arguments
        # The branch must not read what it writes, not even through a view.
        apart = residual not in viewed and residual not in (added, *branch.operands())
        if added is not branch.result or not (apart and is_spent(residual) and is_spent(added)):
            return None
        return Call(branch.operation, (*branch.arguments, residual), add.results)

    return _with_outputs_copied(recording).fused(add_in_place)


def _with_outputs_copied(recording: Recording) -> Recording:
    """Copies each residual that is joined into the stack's result as soon as it exists.

    Adding in place rounds otherwise than adding apart. A drafter that reads a layer's output would
    change the answer, if that kept the next layer from adding in place.
    """
    if not recording.calls or (last := recording.calls[-1]).operation != "concat":
        return recording
    calls, copies = [], {}
    for call in recording.calls[:-1]:
        calls.append(call)
        if call.result in last.arguments[1:]:
            copies[call.result] = Value()
            calls.append(Call("scale", (call.result, 1.0), (copies[call.result],)))
    calls.append(last._replace(arguments=tuple(copies.get(each, each) for each in last.arguments)))
    return Recording(recording.inputs, calls, recording.result)


class _Stretch:
    """Calls that make one program. It is built at the first run, which shows the inputs' widths."""

    def __init__(
        self,
        machine: _native.Machine,
        calls: Sequence[Call],
        batch: Value,
        needed: Collection[Value],
    ) -> None:
        self._machine, self._calls, self._batch = machine, calls, batch
        read = dict.fromkeys(value for call in calls for value in call.operands())
        made = {batch, *(call.result for call in calls)}
        self.inputs = [value for value in read if value not in made]
        self.results = tuple(call.result for call in calls if call.result in needed)
        self._program: Program | None = None

    def run(self, inputs: Sequence[Tensor], batch: StagedBatch) -> list[Tensor]:
        self._program = self._program or self._build(inputs)
        return self._program.run(inputs, batch)

    def _build(self, inputs: Sequence[Tensor]) -> Program:
        program = Program(self._machine, inputs)
        numbers: dict[Value, Any] = dict(zip(self.inputs, program.inputs, strict=True))
        numbers[self._batch] = None
        for call in self._calls:
            given = [numbers[each] if isinstance(each, Value) else each for each in call.arguments]
            numbers[call.result] = getattr(program, call.operation)(*given)
        program.finish([numbers[value] for value in self.results])
        return program


class _Replayer:
    """Makes the calls that are left of a compiled stack."""

    def __init__(self, backend: Operations) -> None:
        self.all_reduce, self.all_gather = backend.all_reduce, backend.all_gather

    def replay(self, stretch: _Stretch, batch: StagedBatch, *inputs: Tensor) -> Any:
        results = stretch.run(inputs, batch)
        return results[0] if len(results) == 1 else results

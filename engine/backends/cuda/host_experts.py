"""Routed experts that stay in host memory, on the CPU's kernels. Only activations cross the bus."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.engine.backends.cuda.capture import on_host
from headrace.engine.backends.layers import Activation, Expert, PackedExperts
from headrace.engine.backends.operations import CompiledStack, StagedBatch
from headrace.engine.backends.recording import Call, Recording, Value, needed_calls
from headrace.engine.errors import StartupError


class Sent(NamedTuple):
    """Pinned memory that a layer's inputs are on their way to."""

    x: Tensor
    routes: Tensor


class Host:
    """One set of buffers serves all layers: the host waits for each before it starts the next."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *, int8: bool) -> None:
        try:
            from headrace.engine.backends.cpu.startup import create_backend
        except ImportError as error:
            raise StartupError(
                "experts in host memory need the native CPU kernels: reinstall with a C++ compiler"
            ) from error
        dtype = dtype if dtype == torch.float32 else torch.bfloat16
        self.backend = create_backend(dtype, torch.get_num_threads(), "int8" if int8 else None)
        self.layers = 0
        self._device = device
        self._arrival = torch.cuda.Event() if device.type == "cuda" else None
        self._buffers: dict[tuple[object, ...], Tensor] = {}
        self._real_rows: int | None = None  # of the step, whose graph may have more

    def pack(self, experts: Sequence[Expert], activation: Activation) -> "HostExperts":
        self.layers += 1
        return HostExperts(len(experts), self, self.backend.pack_experts(experts, activation))

    def run(self, stack: CompiledStack, residual: Tensor, batch: StagedBatch) -> Tensor:
        """Runs a stack, and spares the CPU its rows of padding."""
        self._real_rows = len(residual)
        try:
            return stack(residual, batch)
        finally:
            self._real_rows = None

    def send(self, x: Tensor, routes: Tensor, *, early: bool) -> Sent:
        """If `early`, the host will not wait for what the card is given after this."""
        sent = Sent(*(self._buffer(n, t, t.dtype) for n, t in (("x", x), ("routes", routes))))
        sent.x.copy_(x, non_blocking=True)
        sent.routes.copy_(routes, non_blocking=True)
        if early:
            on_host(self._mark)
        return sent

    def mix(self, sent: Sent, experts: PackedExperts, *, early: bool) -> Tensor:
        """Returns the experts' sum, on the card."""
        result = self._buffer("result", sent.x, torch.float32)
        on_host(partial(self._compute, sent, experts, result, early))
        return result.to(self._device, non_blocking=True, copy=True)

    def _compute(self, sent: Sent, experts: PackedExperts, result: Tensor, is_marked: bool) -> None:
        if not is_marked:
            self._mark()
        if self._arrival:
            self._arrival.synchronize()
        real = slice(self._real_rows)
        result[real] = self.backend.mix_experts(sent.x[real].float(), sent.routes[real], experts)

    def _mark(self) -> None:
        if self._arrival:
            self._arrival.record(torch.cuda.current_stream(self._device))

    def _buffer(self, name: str, like: Tensor, dtype: torch.dtype) -> Tensor:
        """None is ever freed, since graphs hold their addresses."""
        rows, width = 1 << (len(like) - 1).bit_length(), like.shape[1]
        if (key := (name, rows, width, dtype)) not in self._buffers:
            with torch.inference_mode(False):  # so that it can be written in either mode
                pinned = self._device.type == "cuda"
                self._buffers[key] = torch.zeros(rows, width, dtype=dtype, pin_memory=pinned)
        return self._buffers[key][: len(like)]


@dataclass(eq=False)
class HostExperts(PackedExperts):
    host: Host
    packed: PackedExperts  # by `host.backend`

    def send(self, x: Tensor, routes: Tensor) -> Sent:
        return self.host.send(x, routes, early=True)

    def collect(self, sent: Sent) -> Tensor:
        return self.host.mix(sent, self.packed, early=True)

    def mix(self, x: Tensor, routes: Tensor) -> Tensor:
        return self.host.mix(self.host.send(x, routes, early=False), self.packed, early=False)


def overlapped(recording: Recording) -> Recording:
    """Sends each layer's inputs as soon as they exist, ahead of such work as a shared expert."""
    calls: list[Call] = []
    since: list[Call] = []  # the last experts on the host
    for call in recording.calls:
        if not isinstance(experts := call.arguments[-1], HostExperts):
            since.append(call)
            continue
        first = needed_calls(since, call.operands())
        made = {each.result for each in first}
        if beside := [each for each in since if each.result not in made]:
            send = Call("send_to_host", call.arguments, (Value(),))
            collect = Call("collect_from_host", (send.result, experts), call.results)
            calls += [*first, send, *beside, collect]
        else:
            calls += [*first, call]
        since = []
    return Recording(recording.inputs, calls + since, recording.result)

"""How much of a GPU's memory the KV cache may take. The reference backend uses this too."""

import gc
from dataclasses import dataclass

import torch

from headrace.engine.backends.base import TrialStep
from headrace.engine.backends.reference.fp8 import Fp8ReferenceBackend
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions

_GIB = 1 << 30
_CONTEXT_BYTES = _GIB // 2  # the CUDA context, which torch's statistics leave out
# The sampler's scratch (256 MiB) and as much again in histories for penalties; then kernels
# that load later, partial sums of attention and the allocator's fragments.
_SAMPLER_BYTES = _GIB // 2
SLACK_BYTES = _GIB // 2


@dataclass(frozen=True)
class MemoryProfile:
    total: int
    free: int  # on the whole device, which other processes may share
    held: int  # by torch in this process between steps: weights and workspaces
    step: int  # more than that, at the peak of the largest step, with the graphs

    def cache_budget(self, utilization: float) -> tuple[int, int]:
        """What keeps this process within its share of the device, and what is free at all."""
        headroom = self.step + _SAMPLER_BYTES + SLACK_BYTES
        share = int(utilization * self.total) - self.held - _CONTEXT_BYTES
        budget = min(share, self.free) - headroom
        if budget <= 0:
            raise StartupError(
                f"no GPU memory is left for the KV cache: of {self.total / _GIB:.1f} GiB, the model"
                f" holds {self.held / _GIB:.1f}, a step needs {headroom / _GIB:.1f} and"
                f" {self.free / _GIB:.1f} is free. Raise gpu_memory_utilization (now {utilization})"
                " or lower max_num_batched_tokens"
            )
        return budget, self.free - headroom


def profile_memory(device: torch.device, largest_step: TrialStep) -> MemoryProfile:
    with torch.cuda.device(device):
        _release_unused()
        torch.cuda.reset_peak_memory_stats()
        try:
            own_caches = largest_step()
        except torch.OutOfMemoryError as error:
            raise StartupError(
                "the largest step does not fit in GPU memory: lower max_num_batched_tokens"
            ) from error
        _release_unused()
        free, total = torch.cuda.mem_get_info()
        held = torch.cuda.memory_reserved()
        step = torch.cuda.max_memory_reserved() - held - own_caches
        return MemoryProfile(total, free, held, max(step, 0))


def usable_memory(device: torch.device, utilization: float) -> int | None:
    """Before a model is loaded: this process's share, with its CUDA context, if that is free."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    own = torch.cuda.memory_reserved(device) + _CONTEXT_BYTES
    return min(int(utilization * total), free + own)


def _release_unused() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


class GpuReferenceBackend(Fp8ReferenceBackend):
    """The reference backend, with its cache sized by the GPU's memory and not the host's."""

    def __init__(self, device: torch.device, dtype: torch.dtype, options: EngineOptions) -> None:
        super().__init__(device, dtype, options)
        self._utilization = options.gpu_memory_utilization

    def cache_budget(self, largest_step: TrialStep) -> tuple[int, int]:
        if self.device.type != "cuda":
            return super().cache_budget(largest_step)
        budget, most = profile_memory(self.device, largest_step).cache_budget(self._utilization)
        # Its attention holds whole score matrices, which grow with contexts that no profile sees.
        return budget // 2, most

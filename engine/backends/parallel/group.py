"""The collectives, on torch.distributed: NCCL between GPUs, and gloo for all else.

The groups are not torch's default one, which stays free for the program that embeds an engine.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.shard import Shard

dist: Any = torch.distributed  # its types leave out what a build may lack

# From this size on, less traffic is worth a second collective. The bits are the same either way.
SCATTER_BYTES = 256 << 10

_MEETING_TIME = timedelta(minutes=1)
_PATIENCE = timedelta(hours=1)  # one rank may load far longer. Steps have `step_timeout` too
_NCCL_VARIABLES = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",  # and not a network card, where GPUs cannot reach each other directly
    "NCCL_RAS_ENABLE": "0",  # would listen on a fixed port
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # would poll the store, which is gone once all have met
}


class RankGroup:
    """Every rank must make the same calls in the same order."""

    def __init__(self, shard: Shard, local: Backend, meeting_place: Path) -> None:
        """Waits for the others. `meeting_place` is a private folder, needed only until then."""
        self.shard, self._add, device = shard, local.add_ranks, local.device
        store = dist.FileStore(str(meeting_place / "store"), shard.size)  # so nothing listens
        store.set_timeout(_MEETING_TIME)
        self._host = _gloo(dist.PrefixStore("gloo", store), shard)
        self._on_gpus = device.type == "cuda"
        self._device = self._host
        if self._on_gpus:
            self._device = _nccl(dist.PrefixStore("nccl", store), shard, device)
        self.unanimous(True)

    def gather(self, x: Tensor) -> Tensor:
        """[size, *x.shape]: every rank's `x`."""
        size = self.shard.size
        parts = x.new_empty(size * x.numel())
        self._device._allgather_base(parts, x.contiguous().flatten()).wait()
        return parts.view(size, *x.shape)

    def sum(self, x: Tensor) -> Tensor:
        """Every rank's `x`, added in float32 from rank 0 on.

        An all-reduce would not do: it picks its order by the length of the message, and by an
        element's place in it. Here the libraries only move bytes.
        """
        size = self.shard.size
        if size == 2 or x.nbytes < SCATTER_BYTES:
            return self._add(self.gather(x))
        sent = F.pad(x.flatten(), (0, padding)) if (padding := -x.numel() % size) else x.flatten()
        received = torch.empty_like(sent)
        self._device.alltoall_base(received, sent, [], []).wait()
        whole = self.gather(self._add(received.view(size, -1)))
        return whole.flatten()[: x.numel()].view(x.shape)

    def least(self, *numbers: int) -> list[int]:
        """Of each number, on the host."""
        values = torch.tensor(numbers, dtype=torch.int64)
        self._host.allreduce([values], dist.ReduceOp.MIN).wait()
        return values.tolist()

    def unanimous(self, vote: bool) -> bool:
        return self.least(vote) == [1]

    def abort(self) -> None:
        """From any thread, once a rank is gone. gloo notices that itself, and NCCL does not."""
        if self._on_gpus:  # it frees waiting kernels at once, but may not return while graphs live
            threading.Thread(target=self._device.abort, daemon=True).start()


def _gloo(store: Any, shard: Shard) -> Any:
    kind = dist.ProcessGroupGloo
    options = kind._Options()
    with ThreadPoolExecutor(1) as pool:
        options._devices = [pool.submit(_loopback_device).result()]
    options._threads, options._timeout = 1, _MEETING_TIME
    group = kind(store, shard.rank, shard.size, options)
    group.set_timeout(_PATIENCE)
    return group


def _loopback_device() -> Any:
    """Its thread inherits this one's policy, under which waking up preempts nobody.

    It would otherwise take the core from a sender, and spin on that sender's lock for milliseconds.
    """
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")  # else the host name's address


def _nccl(store: Any, shard: Shard, device: torch.device) -> Any:
    os.environ.update(_NCCL_VARIABLES)
    torch.cuda.set_device(device)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _PATIENCE
    group = dist.ProcessGroupNCCL(store, shard.rank, shard.size, options)
    group.eager_connect_single_device(device)
    return group

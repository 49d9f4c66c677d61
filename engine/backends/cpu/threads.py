"""How many threads this process can keep busy."""

import os
from pathlib import Path

import torch

# The files that hold a quota and its period: cgroup v2, then v1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def default_threads(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """torch's choice (physical cores, or OMP_NUM_THREADS), within affinity and a CPU quota.

    On Apple silicon torch counts only the performance cores.
    A quota is rounded down: threads that overrun it are all frozen until the next period.
    """
    threads = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        threads = min(threads, len(os.sched_getaffinity(0)))
    for names in _QUOTA_FILES:
        try:
            words = " ".join((cgroup / name).read_text() for name in names).split()
            quota, period = map(int, words)
        except (OSError, ValueError):  # no such controller, or a quota of "max"
            continue
        if quota > 0:
            threads = min(threads, max(1, quota // period))
    return threads

"""How much host memory this process can still take, and giving back what it has freed."""

import ctypes
from pathlib import Path

# Limit, usage, statistics and the statistic that counts reclaimable pages: cgroup v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
)


def available_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes, within a container's limit, which psutil does not see."""
    import psutil  # here, because an engine on a GPU runs without it

    available = psutil.virtual_memory().available
    for limit, usage, statistics, reclaimable in _CGROUP_FILES:
        try:
            room = int((cgroup / limit).read_text()) - int((cgroup / usage).read_text())
            counts = dict(line.split() for line in (cgroup / statistics).read_text().splitlines())
        except (OSError, ValueError):  # no such controller, or a limit of "max"
            continue
        available = min(available, room + int(counts.get(reclaimable, 0)))
    return available


def release_free_memory() -> None:
    """glibc would keep the tens of megabytes that imports, or a load, have used and freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

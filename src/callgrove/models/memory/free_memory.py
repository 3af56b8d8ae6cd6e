"""How much memory a device has, within the limits of this process's container."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from callgrove.util.containers import control_groups

# For each version of cgroups: the limit, the use, and the part of it that is cache.
_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


@dataclass(frozen=True)
class Memory:
    total: int
    free: int


def memory_of(device: torch.device, root: Path = Path("/")) -> Memory:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return Memory(total, free + idle)
    host = psutil.virtual_memory()
    limits = [Memory(host.total, host.available), *_container_limits(root)]
    return Memory(min(limit.total for limit in limits), min(limit.free for limit in limits))


def _container_limits(root: Path) -> Iterator[Memory]:
    """The limits of this process's control group, and of each group above it."""
    for folder, version in control_groups("memory", root):
        limit_file, use_file, cached = _V1 if version == 1 else _V2
        with suppress(OSError, ValueError):  # A group with no limit says "max", or nothing.
            limit, used = (int((folder / f).read_text()) for f in (limit_file, use_file))
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            cache = sum(int(counts.get(key, 0)) for key in cached)
            yield Memory(limit, max(0, limit - used + cache))

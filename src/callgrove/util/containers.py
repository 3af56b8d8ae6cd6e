"""The limits that Linux's control groups put on this process, as in a container."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


def control_groups(controller: str, root: Path = Path("/")) -> Iterator[tuple[Path, int]]:
    """The folder of this process's group and of each above it, with the version of cgroups."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(group.lstrip("/"))
            yield from ((mount / path, 1 if controllers else 2) for path in (own, *own.parents))


@cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """How many threads can run without being throttled, or None if there is no quota."""
    quotas = []
    for folder, version in control_groups("cpu", root):
        files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # A group with no quota says "max", or nothing.
            allowed, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            if allowed > 0:
                quotas.append(math.ceil(allowed / period))
    return min(quotas, default=None)

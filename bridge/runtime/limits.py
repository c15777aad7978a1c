"""Reads how many cores and how much memory this process may use, in a container too."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


def allowed_cores(cgroups: Path = CGROUPS) -> int:
    """Returns the size of the affinity mask, or a container's CPU quota if that is smaller."""
    version_1 = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    quotas = (math.ceil(n / period) for n, period in _limits(cgroups, "cpu", version_1))
    return min([len(os.sched_getaffinity(0)), *quotas])


def allowed_memory(cgroups: Path = CGROUPS) -> int:
    """Returns the machine's bytes of memory, or a container's limit if that is smaller."""
    limits = (n for [n] in _limits(cgroups, "memory", ["memory.limit_in_bytes"]))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def _limits(root: Path, controller: str, version_1: Sequence[str]) -> Iterator[list[int]]:
    """Yields the numbers of each limit that this process's groups, or those above them, have."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    for group in {folder for path in own for folder in (path, *path.parents)}:
        old_files = [root / controller / group / name for name in version_1]
        for files in ([root / group / f"{controller}.max"], old_files):
            if files[0].exists():
                words = " ".join(file.read_text() for file in files).split()
                if words[0].isdigit():
                    yield list(map(int, words))

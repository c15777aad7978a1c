"""How many threads the engine uses."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def thread_count(requested: int | None) -> int:
    """This process's share of the allowed cores unless told otherwise, and never more than all."""
    cores = allowed_cores()
    return min(requested or max(1, cores // ranks_on_this_host()), cores)


def ranks_on_this_host() -> int:
    """As `paddle.distributed.launch` and `spawn` tell their workers."""
    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
    own_host = os.environ.get("PADDLE_CURRENT_ENDPOINT", "").rpartition(":")[0]
    neighbours = sum(endpoint.rpartition(":")[0] == own_host for endpoint in endpoints)
    return max(1, int(os.environ.get("PADDLE_LOCAL_SIZE") or neighbours))


def allowed_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The affinity mask, or a container's CPU quota if that is smaller."""
    return min([len(os.sched_getaffinity(0)), *_quotas(cgroups)])


def _quotas(root: Path) -> Iterator[int]:
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    for group in {folder for path in own for folder in (path, *path.parents)}:
        version_2 = [root / group / "cpu.max"]
        version_1 = [root / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in (version_2, version_1):
            if files[0].exists():
                quota, period = " ".join(file.read_text() for file in files).split()
                if quota.isdigit():
                    yield math.ceil(int(quota) / int(period))

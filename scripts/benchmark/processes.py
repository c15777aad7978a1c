"""Each measurement has a process of its own, which prints its figures as a line of JSON."""

import json
import os
import subprocess
import sys
from pathlib import Path

THREADS = len(os.sched_getaffinity(0))
BRIDGE = {"FLAGS_use_bridge": "1"}
Figures = dict[str, float]


def figures_of(script: str | Path, *arguments: object, **variables: str) -> Figures:
    """The caller's own flags are left out. Raises CalledProcessError."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("FLAGS_")}
    env |= {"OMP_NUM_THREADS": str(THREADS), **variables}
    command = [sys.executable, script, *map(str, arguments)]
    printed = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    return json.loads([line for line in printed.splitlines() if line.startswith('{"')][-1])


def memory_mb(field: str) -> int:
    """Of this process: `VmRSS` now, or `VmHWM` at its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) >> 10 for line in lines if line.startswith(field))


def show(results: dict[str, dict[str, Figures]]) -> None:
    for title, sides in results.items():
        print(title)
        for name, figures in sides.items():
            print(f"  {name:14}", ", ".join(f"{what} {n:.4g}" for what, n in figures.items()))

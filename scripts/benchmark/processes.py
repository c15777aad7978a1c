"""Runs each measurement in a process of its own, which prints its figures as a line of JSON."""

import json
import os
import subprocess
import sys
from pathlib import Path

THREADS = len(os.sched_getaffinity(0))
CACHE = Path.home() / ".cache" / "paddle-bridge-benchmark"
BRIDGE = {"FLAGS_use_bridge": "1"}
# These limit the bridge, oneDNN, OpenVINO, MKL and PyTorch, but not ONNX Runtime.
AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",  # OpenVINO can crash if only its oneDNN is limited.
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    # Inductor would otherwise reuse loops that it wrote for 16 lanes, and run them with 8.
    "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor-avx2"),
}
Figures = dict[str, float]


def environment(**variables: str) -> dict[str, str]:
    """Returns the environment for a measurement, without the caller's own `FLAGS_` variables."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("FLAGS_")}
    return kept | {"OMP_NUM_THREADS": str(THREADS), **variables}


def last_figures(printed: str) -> Figures:
    return json.loads([line for line in printed.splitlines() if line.startswith('{"')][-1])


def figures_of(script: str | Path, *arguments: object, **variables: str) -> Figures:
    """Runs the script and returns the figures that it prints."""
    command, env = [sys.executable, script, *map(str, arguments)], environment(**variables)
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{script} {arguments} ended with {done.returncode}:\n{done.stderr}")
    return last_figures(done.stdout)


def memory_mb(field: str) -> int:
    """Returns this process's resident memory: `VmRSS` now, or `VmHWM` at its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) >> 10 for line in lines if line.startswith(field))


def show(results: dict[str, dict[str, Figures]]) -> None:
    for title, sides in results.items():
        print(title)
        for name, figures in sides.items():
            print(f"  {name:14}", ", ".join(f"{what} {n:.4g}" for what, n in figures.items()))

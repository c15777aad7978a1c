"""Times how much later Python starts because the bridge is installed."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
import venv
from pathlib import Path

START_UP_FILE, RUNS = Path(__file__).parents[2] / "paddle_bridge.pth", 150


def milliseconds(environment: Path) -> float:
    start = time.perf_counter()
    subprocess.run([environment / "bin" / "python", "-c", ""], check=True)
    return 1000 * (time.perf_counter() - start)


os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # or the two would take turns at cores
with tempfile.TemporaryDirectory() as scratch:
    empty, installed = environments = Path(scratch, "empty"), Path(scratch, "installed")
    for each in environments:
        venv.create(each, symlinks=True)
    shutil.copy(START_UP_FILE, next(installed.glob("lib/*/site-packages")))
    rounds = [list(map(milliseconds, environments)) for _ in range(RUNS)]
before, after = map(statistics.median, zip(*rounds, strict=True))
print(f"{before:.2f} ms without the bridge, {after:.2f} ms with it ({after - before:+.2f})")

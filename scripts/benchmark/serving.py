"""Memory and start-up of the Predictor, with the bridge and without. Each is a process of its own.

    python serving.py [widths] [page] [start]

widths  the recogniser's resident memory as new widths arrive
page    the detector's peak memory on an A4 page at 300 dpi
start   the time from `create_predictor` to the first result, with a warm disk cache
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import measure
import numpy as np
from workloads import WORKLOADS, Workload

WIDTHS, STOCK_WIDTHS = 2000, 60  # Paddle's Predictor takes too long over them all


def status_mb(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) >> 10 for line in lines if line.startswith(field))


def widths(count: str) -> dict[str, int]:
    class NewWidths(Workload):
        def inputs(self) -> Iterator[np.ndarray]:
            for width in 32 + np.random.default_rng(0).permutation(WIDTHS):
                yield np.ones((*self.shape, width), "float32")

    step = measure.predictor(NewWidths(WORKLOADS["infer-ocr-rec"].model, (1, 3, 48)), onednn=True)
    resident = {}
    for done in range(1, int(count) + 1):
        step()
        if done in (STOCK_WIDTHS, 500, 1000, int(count)):
            resident[f"MB after {done}"] = status_mb("VmRSS")
    return resident | {"peak MB": status_mb("VmHWM")}


def page() -> dict[str, int]:
    measure.predictor(replace(WORKLOADS["infer-ocr-det"], shape=(1, 3, 3520, 2496)), onednn=True)()
    return {"peak MB": status_mb("VmHWM")}


def start(workload: str) -> dict[str, int]:
    import paddle  # noqa: F401

    began = time.perf_counter()
    measure.predictor(WORKLOADS[workload], onednn=True)()
    return {"ms": round(1e3 * (time.perf_counter() - began))}


def in_new_process(bridge: bool, *arguments: object) -> dict[str, int]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("FLAGS_")}
    env |= {"OMP_NUM_THREADS": str(measure.THREADS)}
    env |= {"FLAGS_use_bridge": "1", "FLAGS_bridge_strict": "1"} if bridge else {}
    command = [sys.executable, __file__, "--child", *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def show(title: str, bridge: dict[str, int], stock: dict[str, int]) -> None:
    print(title)
    for name, figures in {"bridge": bridge, "paddle+onednn": stock}.items():
        print(f"  {name:14}", ", ".join(f"{n} {what}" for what, n in figures.items()), flush=True)


def main(wanted: list[str]) -> None:
    served = {name: work for name, work in WORKLOADS.items() if not work.optimizer}
    for name, work in served.items():
        if not Path(measure.saved(work)[1]).exists():
            subprocess.run([sys.executable, measure.__file__, name, "export"], check=True)
    if "widths" in wanted:
        show(
            "widths",
            in_new_process(True, "widths", WIDTHS),
            in_new_process(False, "widths", STOCK_WIDTHS),
        )
    if "page" in wanted:
        show("page", in_new_process(True, "page"), in_new_process(False, "page"))
    for name in served if "start" in wanted else ():
        in_new_process(True, "start", name)  # fills the cache
        show(
            f"start {name}",
            in_new_process(True, "start", name),
            in_new_process(False, "start", name),
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        main(sys.argv[1:] or ["widths", "page", "start"])

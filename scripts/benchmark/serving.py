"""Measures the Predictor's memory and start-up with and without the bridge, in fresh processes.

    python serving.py [widths] [page] [start]

widths  the recogniser's resident memory as new widths arrive
page    the detector's peak memory on an A4 page at 300 dpi
start   the time from `create_predictor` to the first result, with a warm disk cache
"""

import json
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import measure
import numpy as np
from processes import BRIDGE, Figures, figures_of, memory_mb, show
from workloads import WORKLOADS, Workload

WIDTHS, STOCK_WIDTHS = 2000, 60  # Paddle's Predictor takes too long over them all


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
            resident[f"MB after {done}"] = memory_mb("VmRSS")
    return resident | {"peak MB": memory_mb("VmHWM")}


def page() -> dict[str, int]:
    measure.predictor(replace(WORKLOADS["infer-ocr-det"], shape=(1, 3, 3520, 2496)), onednn=True)()
    return {"peak MB": memory_mb("VmHWM")}


def start(workload: str) -> dict[str, int]:
    import paddle  # noqa: F401

    began = time.perf_counter()
    measure.predictor(WORKLOADS[workload], onednn=True)()
    return {"ms": round(1e3 * (time.perf_counter() - began))}


def both(*arguments: object, stock: tuple[object, ...] = ()) -> dict[str, Figures]:
    return {
        "bridge": figures_of(__file__, "--child", *arguments, **BRIDGE, FLAGS_bridge_strict="1"),
        "paddle+onednn": figures_of(__file__, "--child", *(stock or arguments)),
    }


def results(wanted: Collection[str] = ("widths", "page", "start")) -> dict[str, dict[str, Figures]]:
    served = {name: work for name, work in WORKLOADS.items() if not work.optimizer}
    for name, work in served.items():
        if not Path(measure.saved(work)[1]).exists():
            figures_of(measure.__file__, name, "export")
    found = {}
    if "widths" in wanted:
        found["widths"] = both("widths", WIDTHS, stock=("widths", STOCK_WIDTHS))
    if "page" in wanted:
        found["page"] = both("page")
    for name in served if "start" in wanted else ():
        both("start", name)  # fills the caches
        found[f"start {name}"] = both("start", name)
    return found


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        show(results(sys.argv[1:]) if sys.argv[1:] else results())

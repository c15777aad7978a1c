"""Runs every benchmark, and rewrites docs/benchmarks.md, the chart and the README's figures.

    python publish.py [--resume]

Needs the `benchmark` extra, `scripts/install-libraries --peers`, and a machine with nothing else
running. Each figure is saved as it comes, and `--resume` measures only those that are missing.
"""

import argparse
import importlib.metadata
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import compare
import compile_time
import dygraph
import library_models
import pages
import serving
from library_models import GENERATION, LIBRARIES, ROOT, TRAINING, TWINS
from llvmlite.binding import get_host_cpu_name
from processes import AVX2, THREADS, Figures
from turns import failed_jobs
from workloads import WORKLOADS

SAVED = ROOT / "build" / "benchmark.json"
PACKAGES = (
    *("paddle-bridge", "paddlepaddle", "paddlenlp"),
    *("torch", "transformers", "openvino", "onnxruntime"),
)
RUNNERS = (
    *("bridge static", "bridge to_static", "bridge eager", "paddle eager", "torch"),
    *("torch.compile", "bridge predictor", "paddle predictor+onednn", "openvino", "onnxruntime"),
)
IN_BFLOAT16 = ("train-resnet50", "train-encoder")


def machine() -> dict[str, Any]:
    about = dict(re.findall(r"(model name|flags)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    wanted = ("avx2", "avx512f", "avx512_bf16", "amx_bf16")
    with mock.patch("sys.path", [*sys.path, *(str(LIBRARIES / x) for x in ("paddle", "torch"))]):
        versions = {package: importlib.metadata.version(package) for package in PACKAGES}
    return {
        "cpu": f"{about['model name']} ({get_host_cpu_name()})",
        "instructions": {name: name in about["flags"].split() for name in wanted},
        "threads": THREADS,
        "versions": versions,
    }


def compare_or_exit(workload: str, runners: list[str]) -> dict[str, Figures]:
    """Exits if a runner fails, so that the row is not saved and `--resume` measures it again."""
    runs = compare.compare(workload, runners)
    if failed := failed_jobs(runs):
        sys.exit(f"{', '.join(failed)} failed. Mend that, and go on with --resume.")
    return runs


def measurements(has: dict[str, bool]) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """Yields the table and the row of each measurement, and the function that takes it."""
    for name in TRAINING + GENERATION:
        yield "libraries", name, partial(library_models.compare, name)
    for name in WORKLOADS:
        table, _, row = name.partition("-")
        narrow = ["bridge bf16"] * (name in IN_BFLOAT16 and has["avx512_bf16"])
        yield table, row, partial(compare_or_exit, name, [*RUNNERS, *narrow])
    for module in (compile_time, serving, dygraph):
        yield "others", module.__name__, module.results
    if not has["avx512f"]:
        return
    with_avx2 = mock.patch.dict(os.environ, AVX2)
    for name in TWINS:
        measure = partial(library_models.compare, name, ("bridge", "torch"))
        yield "libraries with AVX2", name, with_avx2(measure)
    for name in WORKLOADS:
        kind, _, row = name.partition("-")
        table = f"{kind} with AVX2"
        ours, _, peers = pages.SIDES[table]
        yield table, row, with_avx2(partial(compare_or_exit, name, [ours, *peers]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--resume", action="store_true", help="keep the last run's figures")
    about = machine()
    tables = json.loads(SAVED.read_text()) if parser.parse_args().resume else {}
    for table, row, measure in measurements(about["instructions"]):
        if row not in tables.setdefault(table, {}):
            print(f"{table}: {row}", flush=True)
            tables[table][row] = measure()
            SAVED.write_text(json.dumps(tables, indent=1))
    pages.write(about, tables)


if __name__ == "__main__":
    main()

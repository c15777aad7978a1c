"""Writes the graphs that check.py replays, and the one build tool that its machine may lack."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pybind11

from paddle_bridge.ir import serial
from support import recordings

# Each workload has a size that NumPy can check, and a size that is timed.
SIZES = {
    "train-resnet50": {"models": (4, 3, 64, 64), "timed": (64, 3, 224, 224)},
    "train-encoder": {"models": (2, 16), "timed": (64, 128)},
}


def recipe(array: np.ndarray) -> list:
    """Returns a distribution to draw a similar array from, so that this one need not be stored."""
    if array.dtype.kind != "f":
        return ["integers", int(array.min()), int(array.max()) + 1]
    # Adam's empty moments would blow rounding noise up to the size of a whole step.
    return ["normal", float(array.mean(dtype=float)) if array.any() else 1e-4, float(array.std())]


def write(path: Path, row: recordings.Recording, **details: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    about = {"label": row.label, "tolerance": row.tolerance, "graph": serial.dumps(row.graph)}
    stored = [] if "recipes" in details else row.arrays
    np.savez_compressed(path, *stored, about=np.bytes_(json.dumps(about | details)))


def main(bundle: Path, op_tests: list[Path]) -> None:
    for part in ("site", "ops", "paths", "models", "timed"):
        shutil.rmtree(bundle / part, ignore_errors=True)
    shutil.copytree(Path(pybind11.__file__).parent, bundle / "site/pybind11")
    ops = [row for path in op_tests for row in recordings.of_op_tests(path)]
    for group, rows in {"ops": ops, "paths": recordings.of_gpu_paths()}.items():
        for number, row in enumerate(rows):
            write(bundle / group / f"{number:04}", row)
    for workload, sizes in SIZES.items():
        for group, shape in sizes.items():
            row = recordings.of_training_step(workload, shape)
            write(
                bundle / group / workload, row, recipes=list(map(recipe, row.arrays)), shape=shape
            )
    size = sum(path.stat().st_size for path in bundle.rglob("*"))
    print(f"{bundle} holds {size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(Path, sys.argv[2:])) or recordings.OP_TESTS)

"""Replays packed graphs on the GPU against NumPy, and times training steps beside PyTorch."""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np

from paddle_bridge.backends.backend import Variant
from paddle_bridge.backends.cuda.backend import GpuBackend, sources_of
from paddle_bridge.flags import Settings
from paddle_bridge.ir import serial
from paddle_bridge.ir.evaluate import evaluate
from paddle_bridge.passes.pipeline import optimize

PRECISIONS = ("fp32", "tf32")
TF32_TOLERANCE = 1e-2
MODEL_TOLERANCE = 5e-2  # of a tensor's norm: one ReLU that rounds the other way moves all below it
THREADS = len(os.sched_getaffinity(0))


class Packed:
    def __init__(self, path: Path) -> None:
        stored = dict(np.load(path))
        self.about = json.loads(stored.pop("about").item())
        self.label, self.graph = self.about["label"], serial.loads(self.about["graph"])
        self.arrays = list(stored.values())
        rng = np.random.default_rng(0)
        for value, (kind, a, b) in zip(
            self.graph.inputs, self.about.get("recipes", ()), strict=False
        ):
            self.arrays.append(np.array(getattr(rng, kind)(a, b, value.shape), value.dtype.numpy))

    def results(self, run: Callable) -> list[np.ndarray]:
        inputs = [np.array(array, order="C") for array in self.arrays]
        return [*run(inputs), *inputs]

    def compare(self, actual: np.ndarray, expected: np.ndarray, precision: str) -> None:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if actual.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected)
        elif "recipes" in self.about:
            error, norm = np.linalg.norm(actual - expected), np.linalg.norm(expected)
            assert error <= MODEL_TOLERANCE * norm, f"off by {error / norm:.2g} of its norm"
        else:
            tolerance = self.about["tolerance"] * (1e-6 if actual.dtype == np.float64 else 1)
            tolerance = max(tolerance, TF32_TOLERANCE) if precision != "fp32" else tolerance
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)
            np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale)


def compile_together(backend: GpuBackend, rows: list[Packed]) -> list[Variant]:
    with mock.patch.object(backend.jit, "load"):
        plans = [backend.compile(row.graph) for row in rows]
    backend.jit.load((text for each in plans for text in sources_of(each.plan)), THREADS)
    return plans


def replay(folder: Path, precision: str) -> bool:
    """Says whether all graphs match NumPy. Each runs step by step, and then as a CUDA graph."""
    rows, failures = list(map(Packed, sorted(folder.iterdir()))), 0
    backend = GpuBackend(Settings(precision=precision), THREADS)
    replays = backend.device.replays
    for row, compiled in zip(rows, compile_together(backend, rows), strict=True):
        try:
            options = backend.options  # in bfloat16, the expected results have its roundings
            graph = optimize(row.graph, options) if options.bfloat16 else row.graph
            expected = row.results(functools.partial(evaluate, graph))
            first, second = row.results(compiled.run), row.results(compiled.run)
            for actual, again, wanted in zip(first, second, expected, strict=True):
                row.compare(actual, wanted, precision)
                np.testing.assert_array_equal(again, actual, "the second run differs")
        except Exception as error:
            failures += 1
            print(f"MISMATCH in {row.label}, {precision}: {error!r:.600}")
    print(
        f"{folder.name}, {precision}: {len(rows) - failures} of {len(rows)} match, "
        f"{backend.device.replays - replays} ran as CUDA graphs"
    )
    return failures == 0


def milliseconds(step: Callable[[], object], repeats: int) -> float:
    """Returns the median time of the later half of the steps. Each step waits for its loss."""
    times = []
    for _ in range(2 * repeats):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[repeats:])


def time_step(path: Path, precision: str, rehearsing: bool) -> bool:
    row, backend = Packed(path), GpuBackend(Settings(precision=precision), THREADS)
    compiled, repeats = backend.compile(row.graph), 1 if rehearsing else 8
    copying = milliseconds(lambda: compiled.run(row.arrays), repeats)
    with backend.keeping(row.arrays):
        resident = milliseconds(lambda: compiled.run(row.arrays), repeats)
    task = [row.label, row.about["shape"], precision, "cpu" if rehearsing else "cuda", repeats]
    command = [sys.executable, Path(__file__).with_name("pytorch.py"), json.dumps(task)]
    pytorch = statistics.median(json.loads(subprocess.check_output(command)))
    if rehearsing:
        print(f"{row.label}, {precision}: rehearsed, so the times mean nothing")
        return True
    print(
        f"{row.label} {row.about['shape']}, {precision}: {resident:.1f} ms with its tensors on the "
        f"GPU, {copying:.1f} ms with copies, PyTorch eager {pytorch:.1f} ms"
    )
    return resident <= pytorch or row.label != "train-resnet50"


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="on the tests' stand-in for a GPU")
    parser.add_argument("action", choices=["replay", "time"])
    parser.add_argument("groups", nargs="*")
    options = parser.parse_args()
    if options.rehearse:
        sys.path.append(str(Path(__file__).parents[2] / "tests"))
        from support import host_gpu

        stand_in = host_gpu.install()

    if options.action == "replay":
        # ResNet-50's gradients at so small a batch amplify the rounding of TF32 beyond any bound.
        runs = [(g, p) for g in options.groups for p in PRECISIONS if (g, p) != ("models", "tf32")]
        runs += [("paths", "bf16")] if "paths" in options.groups else []
        passed = [replay(options.bundle / group, precision) for group, precision in runs]
    elif options.rehearse:
        with stand_in.setting("executing", False):
            passed = [time_step(path, "fp32", True) for path in options.bundle.glob("models/*")]
    else:
        paths = sorted(options.bundle.glob("timed/*"))
        passed = [time_step(path, precision, False) for path in paths for precision in PRECISIONS]
    assert not sys.modules.keys() & {"paddle", "llvmlite"}
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())

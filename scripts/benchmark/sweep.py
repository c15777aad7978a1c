"""Times single ops with and without the bridge, and lists those that it makes slower.

    python scripts/benchmark/sweep.py [PATTERN] [--open] [--all]

Each case has a process of its own, in which the two sides take turns. See docs/op-tests.md.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from processes import THREADS

os.environ.setdefault("OMP_NUM_THREADS", str(THREADS))
os.environ.setdefault("GLOG_minloglevel", "2")

import paddle
from sweep_cases import CASES, Case

import paddle_bridge
import paddle_bridge.codegen.llvm.compiler  # or each child would load the compiler again
import paddle_bridge.frontend.programs.offload

SHORTEST_MS, SLOWEST_RATIO = 1.0, 1.1
TURNS, TURNS_IF_SLOWER = 3, 15


def step_of(case: Case, open_first_size: bool) -> Callable[[], object]:
    """Returns a function that runs the case.

    Feeds and fetches tensors, so that NumPy's copies do not hide a difference.
    """
    program, feed, inputs = paddle.static.Program(), {}, []
    arrays = case.arrays()
    with paddle.static.program_guard(program):
        for i, array in enumerate(arrays):
            is_open = open_first_size and len(array) == len(arrays[0]) > 1
            shape = [-1, *array.shape[1:]] if is_open else array.shape
            inputs.append(paddle.static.data(f"x{i}", shape, array.dtype.name))
            inputs[-1].stop_gradient = not case.backward or array.dtype.kind != "f"
            feed[f"x{i}"] = paddle.base.core.DenseTensor()
            feed[f"x{i}"].set(array, paddle.CPUPlace())
        results = paddle.utils.flatten(case.function(*inputs))
        if case.backward:  # each result is its own gradient, which no pass can fold away
            wanted = [x for x in inputs if not x.stop_gradient]
            results = paddle.static.gradients(results, wanted, results)
    executor, scope = paddle.static.Executor(paddle.CPUPlace()), paddle.static.Scope()
    fetches = [result for result in results if result is not None]
    return lambda: executor.run(program, feed, fetches, scope=scope, return_numpy=False)


def best_ms(step: Callable[[], object]) -> float:
    times = []
    for _ in range(2):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def is_slower(stock: float, ours: float) -> bool:
    return stock > SHORTEST_MS and ours > SLOWEST_RATIO * stock


def measure(number: int, open_first_size: bool) -> tuple[float, float, bool] | None:
    """Returns stock Paddle's time, the bridge's, and whether the engine ran.

    Returns None if Paddle cannot run the case.
    """
    case = CASES[number]
    try:
        stock, ours = step_of(case, open_first_size), step_of(case, open_first_size)
        stock()
    except Exception:
        return None
    turns: list[tuple[float, float]] = []
    for turn in range(1, TURNS_IF_SLOWER + 1):
        with paddle_bridge.enable():
            bridged = best_ms(ours)
        turns.append((best_ms(stock), bridged))
        typical = tuple(map(statistics.median, zip(*turns, strict=True)))
        if turn >= TURNS and (not is_slower(*typical) or typical[1] > 2 * typical[0]):
            break
    return typical[0], typical[1], paddle_bridge.report()["engine_runs"] > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--open", action="store_true", help="leave the first size open")
    parser.add_argument("--all", action="store_true", help="print every case")
    args = parser.parse_args()
    paddle.enable_static()
    speedups, slower, skipped = [], 0, 0
    for number, case in enumerate(CASES):
        if not re.search(args.pattern, case.name):
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            result = child.submit(measure, number, args.open).result()
        if result is None:
            skipped += 1
            continue
        stock, ours, offloaded = result
        speedups += [stock / ours] * (stock > SHORTEST_MS)
        slower += is_slower(stock, ours)
        if args.all or is_slower(stock, ours):
            where = "" if offloaded else "  (left to Paddle)"
            row = f"{stock:8.2f} ms {ours:8.2f} ms {stock / ours:6.2f}x  {case.name}{where}"
            print(row, flush=True)
    if not speedups:
        print(f"No case that matches takes stock Paddle over {SHORTEST_MS:g} ms.")
        return
    print(
        f"{len(speedups)} cases take stock Paddle over {SHORTEST_MS:g} ms. The lowest speed-up is "
        f"{min(speedups):.2f}x, the median {statistics.median(speedups):.2f}x, and {slower} are "
        f"over {SLOWEST_RATIO - 1:.0%} slower. Stock Paddle cannot run {skipped} more."
    )
    sys.exit(slower > 0)


if __name__ == "__main__":
    main()

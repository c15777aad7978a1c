"""Times a saved model in Paddle's own Predictor and in the bridge's, on the same threads."""

import statistics
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from paddle_bridge import flags
from paddle_bridge.diagnostics.agreement import mismatch
from paddle_bridge.diagnostics.report import reporting
from paddle_bridge.runtime.threads import thread_count, users_thread_count

from .sample import Sample

ROUNDS = 4  # the two sides take turns, so that a change in the machine's load hits both


def compare(model: Path, shapes: Mapping[str, Sequence[int]], seconds: float) -> dict[str, Any]:
    sample = Sample(model, shapes)
    threads = thread_count(flags.current().threads or users_thread_count())
    with flags.changed(enabled=False):
        stock = sample.runner(threads)
    with flags.changed(enabled=True), reporting() as report:
        bridged = sample.runner(threads)
        difference = mismatch(bridged(), stock())
    times: dict[Callable[[], object], list[float]] = {stock: [], bridged: []}
    for run in [stock, bridged] * ROUNDS:
        times[run] += _times_of(run, seconds / ROUNDS)
    stock_ms, bridge_ms = (1e3 * statistics.median(each) for each in times.values())
    return {
        "stock_ms": stock_ms,
        "bridge_ms": bridge_ms,
        "speedup": stock_ms / bridge_ms,
        "threads": threads,
        "mismatch": difference,
        **{key: report[key] for key in ("ops_offloaded", "ops_total")},
    }


def _times_of(run: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        times.append(timeit.timeit(run, number=1))
    return times

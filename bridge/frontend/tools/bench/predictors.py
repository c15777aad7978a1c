"""Times a saved model in Paddle's own Predictor and in the bridge's, on the same threads.

This is the child process of `model.py`. Its argument is a JSON object of `main`'s arguments.
"""

import contextlib
import json
import statistics
import sys
import time
import timeit
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_bridge import flags
from paddle_bridge.diagnostics.agreement import mismatch
from paddle_bridge.diagnostics.report import reporting
from paddle_bridge.frontend.tools.sample import Sample
from paddle_bridge.runtime.threads import thread_count, users_thread_count

ROUNDS = 4  # the two sides take turns, so that a change in the machine's load hits both


def main(
    outcome: str, model: str, shapes: Mapping[str, Sequence[int]], seconds: float, baseline: str
) -> None:
    """Keeps the file `outcome` up to date, so that it names the side that a signal has killed."""

    def note(**facts: Any) -> None:
        Path(outcome).write_text(json.dumps(facts))

    @contextlib.contextmanager
    def running(side: str) -> Iterator[None]:
        note(side=side)
        try:
            yield
        except Exception as error:
            note(side=side, error=f"{type(error).__name__}: {error}")
            sys.exit(1)

    try:
        sample = Sample(Path(model), shapes)
    except (ValueError, OSError) as error:
        return note(mistake=str(error))
    threads = thread_count(flags.current().threads or users_thread_count())
    runners, outputs = {}, {}
    for side in ("bridge",) if baseline == "none" else ("stock", "bridge"):
        with running(side), flags.changed(enabled=side == "bridge"), reporting() as report:
            # A model that is handed back gets this config too, and would crash in the same way.
            runners[side] = sample.runner(threads, onednn=baseline == "default")
            outputs[side] = runners[side]()
    times: dict[str, list[float]] = {side: [] for side in runners}
    for side in [*runners] * ROUNDS:
        with running(side):
            times[side] += _times_of(runners[side], seconds / ROUNDS)
    ms = {side: 1e3 * statistics.median(each) for side, each in times.items()}
    has_stock = "stock" in runners
    result = {
        "stock_ms": ms.get("stock"),
        "bridge_ms": ms["bridge"],
        "speedup": ms["stock"] / ms["bridge"] if has_stock else None,
        "threads": threads,
        "mismatch": mismatch(outputs["bridge"], outputs["stock"]) if has_stock else None,
        "has_nan": any(np.any(output != output) for output in outputs["bridge"]),
        "values_compared": sum(int(np.sum(x == x)) for x in outputs.get("stock", ())),
        **_coverage(report),
    }
    return note(result=result)


def _times_of(run: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        times.append(timeit.timeit(run, number=1))
    return times


def _coverage(report: Mapping[str, Any]) -> dict[str, Any]:
    fallbacks = (fallback for program in report["programs"] for fallback in program["fallbacks"])
    reasons = Counter(fallback["reason"] for fallback in fallbacks)
    commonest = [reason for reason, _ in reasons.most_common()]
    # The ops that cause a hand-back have reasons of their own, and all the others name it.
    commonest.sort(key=lambda reason: "handed back" not in reason)
    why = next(iter(commonest), "the bridge has not hooked the Predictor")
    if report["ops_offloaded"]:
        why = "the engine declined the made-up inputs"
    return {
        **{key: report[key] for key in ("ops_offloaded", "ops_total")},
        "handed_back": None if report["engine_runs"] else why,
    }


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

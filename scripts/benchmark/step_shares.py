"""Compares the summary's shares of a library model's step with a timer around the same steps.

    python step_shares.py [WORKLOAD] [--steps N]

It prints the summary, and then by how much its shares differ from the timer. It also times steps
with the report off, to show what the report costs. Needs `scripts/install-libraries`.
"""

import argparse
import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import paddle_bridge
from paddle_bridge.diagnostics.summary import summary

LIBRARIES = Path(__file__).parents[2] / "build" / "libraries" / "paddle"
TOLERANCE = 0.1


def seconds_of(step: Callable[[], object], count: int) -> list[float]:
    times = []
    for _ in range(count):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", nargs="?", default="llama")
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.path.insert(0, str(LIBRARIES))
    paddle_bridge.enable(report=True)
    step = importlib.import_module("libraries.training").WORKLOADS[args.workload]()
    times = seconds_of(step, args.steps)
    report = paddle_bridge.report()
    print(text := summary(report))

    steady = report["time"]["steps"][0]
    # The timer counts unusual steps too, so that leaving them out cannot flatter the summary.
    timer = statistics.fmean(times[-steady["measured"] - steady["pauses"]["count"] :])
    # Waiting is what is left of a step, and so it does not count towards the sum.
    measured = sum(seconds for name, seconds in steady["shares"].items() if name != "waiting")
    print(
        f"\nThe timer gives {timer * 1e3:.1f} ms, and the measured shares {measured * 1e3:.1f} ms"
    )
    print(f"They differ by {measured / timer - 1:+.1%}, in {len(text.splitlines())} lines")

    turns: dict[bool, list[float]] = {True: [], False: []}
    for is_on in [True, False] * args.steps:
        paddle_bridge.enable(report=is_on)
        turns[is_on] += seconds_of(step, 1)
    on, off = map(statistics.median, turns.values())
    print(f"A step takes {on * 1e3:.1f} ms with the report, and {off * 1e3:.1f} ms without")
    return abs(measured / timer - 1) > TOLERANCE


if __name__ == "__main__":
    sys.exit(main())

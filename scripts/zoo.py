"""Runs a folder of GraphNet samples with and without the bridge, and ranks what went wrong.

Each sample gets a forked process, and a line in the results. See docs/zoo.md.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import signal
import time
import timeit
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from zoo_sample import Sample

import paddle_bridge
from paddle_bridge import flags
from paddle_bridge.backends.devices import backend_for
from paddle_bridge.frontend.programs.pir.reader import PirReader
from paddle_bridge.partition.partitioner import Partitioner
from paddle_bridge.partition.records import Role

Result = dict[str, Any]

TOLERANCE = 1e-4  # of a tensor's largest element
# An error is put down to rounding if it is within SLACK times the effect of one of these on Paddle.
# Each has its own noise, since a ReLU that flips is a rare event in any one layer.
JITTERS, SLACK = (1e-6, 2e-6, 3e-6) * 3, 3
BLOCK = 1 << 20  # elements compared at a time, to stay within the cap on memory
FORK = multiprocessing.get_context("fork")
FAULTS = ("wrong", "undecided", "crash", "warning", "bridge over the cap")


def error_between(actual: list[np.ndarray], expected: list[np.ndarray]) -> np.ndarray:
    def error(a: np.ndarray, b: np.ndarray) -> float:
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return np.inf
        worst, largest = 0.0, 1e-30
        a, b = a.ravel(), b.ravel()
        for start in range(0, a.size, BLOCK):
            x, y = (z[start : start + BLOCK].astype("float64") for z in (a, b))
            finite = np.isfinite(x) & np.isfinite(y)
            if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
                return np.inf
            worst = np.abs(x[finite] - y[finite]).max(initial=worst)
            largest = np.abs(y[finite]).max(initial=largest)
        return worst / largest

    return np.array([error(a, b) for a, b in zip(actual, expected, strict=True)])


def plan(sample: Sample) -> Result:
    records = PirReader(sample.program).records
    partitioner = Partitioner(records, flags.current(), is_body=False)
    partitioner.run(backend_for(flags.current(), 1).options.device_library)
    return {
        "ops": sum(record.role is Role.COMPUTE for record in records),
        "fallbacks": [(record.name, reason) for record, reason in partitioner.declined.items()],
    }


def stages(folder: Path, options: argparse.Namespace) -> Iterator[Result]:
    """Yields additions to the result.

    Each status is the one that stands if the next stage fails.
    """
    sample = Sample(folder, options.open_batch, options.backward)
    if options.dry_run:
        yield {"status": "crash"}
        yield plan(sample) | {"status": "planned"}
        return
    if sample.elements() > options.million_elements * 1e6:
        yield plan(sample) | {"status": "too large"}
        return
    stock = sample.runner()
    expected = stock()
    if options.repeat:
        yield {"stock_ms": 1e3 * min(timeit.repeat(stock, number=1, repeat=options.repeat))}
    del stock

    yield {"status": "crash"}
    signal.setitimer(signal.ITIMER_PROF, 3 * options.seconds)
    with paddle_bridge.enable():
        bridged = sample.runner()
        actual = bridged()
        errors = error_between(actual, expected)
        if options.repeat:
            yield {"bridge_ms": 1e3 * min(timeit.repeat(bridged, number=1, repeat=options.repeat))}
    report = paddle_bridge.report()
    fallbacks = [(f["op"], f["reason"]) for p in report["programs"] for f in p["fallbacks"]]
    yield {"ops": report["ops_total"], "fallbacks": fallbacks, "error": errors.max(initial=0)}
    del bridged

    if (errors <= TOLERANCE).all():
        yield {"status": "same"}
        return
    yield {"status": "undecided"}
    signal.setitimer(signal.ITIMER_PROF, len(JITTERS) * options.seconds)
    unexplained = errors > TOLERANCE
    for seed, jitter in enumerate(JITTERS):
        unexplained &= errors > SLACK * error_between(sample.runner(jitter, seed)(), expected)
        if not unexplained.any():
            yield {"status": "ill-conditioned"}
            return
    signal.setitimer(signal.ITIMER_PROF, 10 * options.seconds)
    exact = Sample(folder, options.open_batch, options.backward, exact=True).runner()()
    exact = [wide.astype(narrow.dtype) for wide, narrow in zip(exact, expected, strict=True)]
    stocks_errors = np.nan_to_num(error_between(expected, exact), posinf=0)
    unexplained &= error_between(actual, exact) > np.maximum(TOLERANCE, SLACK * stocks_errors)
    if not unexplained.any():
        yield {"status": "stock is inexact"}
        return
    beyond = np.flatnonzero(unexplained)[:5]
    yield {"status": "wrong", "detail": f"fetches {beyond} are off by {errors[beyond]}"}


def child(folder: Path, options: argparse.Namespace, pipe: Any) -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, options.seconds)
    resource.setrlimit(resource.RLIMIT_DATA, (options.gigabytes << 30,) * 2)
    warnings.simplefilter("ignore")
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always", paddle_bridge.BridgeWarning)
        try:
            for addition in stages(folder, options):
                pipe.send(addition)
        except Exception as error:
            pipe.send({"detail": f"{type(error).__name__}: {str(error).strip()[-400:]}"})
        else:
            if given := [w for w in given if w.category is paddle_bridge.BridgeWarning]:
                pipe.send({"warning": str(given[0].message)})


def examine(folder: Path, options: argparse.Namespace) -> Result:
    reader, writer = FORK.Pipe(duplex=False)
    process = FORK.Process(target=child, args=(folder, options, writer))
    started, result = time.perf_counter(), {"status": "stock fails"}
    process.start()
    writer.close()
    try:
        while True:
            result |= reader.recv()
    except EOFError:
        process.join()
    if process.exitcode == -signal.SIGPROF:
        renamed = {"stock fails": "too large", "crash": "bridge over the cap"}
        result["status"] = renamed.get(result["status"], result["status"])
    elif process.exitcode:
        result["detail"] = f"exit code {process.exitcode}"
    if "warning" in result and result["status"] not in FAULTS:
        result |= {"status": "warning", "detail": result.pop("warning")}
    return result | {"seconds": round(time.perf_counter() - started, 2)}


def work_through(names: list[str], core: int, options: argparse.Namespace) -> None:
    """Examines the samples on one core, so that the bridge has one thread, as stock Paddle does."""
    os.sched_setaffinity(0, [core])
    with options.results.open("a") as file:
        for name in names:
            result = {"sample": name} | examine(options.samples / name, options)
            print(json.dumps(result) + "\n", end="", file=file, flush=True)


def read(results: Path) -> list[Result]:
    return [json.loads(line) for line in results.read_text().splitlines()]


def summarise(results: list[Result]) -> None:
    print(f"{len(results)} graphs:", dict(Counter(r["status"] for r in results).most_common()))
    for fault in FAULTS:
        for result in (r for r in results if r["status"] == fault):
            print(f"  {fault}: {result['sample']}: {result.get('detail', '')}")
    if covered := [r for r in results if "ops" in r]:
        ops = Counter(tuple(f) for r in covered for f in r["fallbacks"])
        graphs = Counter(f for r in covered for f in set(map(tuple, r["fallbacks"])))
        offloaded = 1 - ops.total() / sum(r["ops"] for r in covered)
        whole = np.mean([not r["fallbacks"] for r in covered])
        print(f"Of {len(covered)}: {offloaded:.2%} of ops offloaded, {whole:.1%} with no fallback")
        for (op, reason), count in graphs.most_common(40):
            print(f"  {count:4} graphs {ops[op, reason]:5} ops  {op}: {reason}")
    if timed := [r for r in results if "bridge_ms" in r and r["stock_ms"] > 5]:
        gains = sorted((r["stock_ms"] / r["bridge_ms"], r["sample"]) for r in timed)
        print(f"Speed-ups of the {len(gains)} that take stock Paddle over 5 ms:")
        for percentile in (0, 10, 25, 50, 75, 90, 100):
            gain, sample = gains[percentile * (len(gains) - 1) // 100]
            print(f"  percentile {percentile:3}: {gain:6.2f}x  {sample}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("samples", type=Path, help="a folder with samples at any depth")
    parser.add_argument("results", type=Path, help="JSON lines; samples already in it are skipped")
    parser.add_argument("--summary", action="store_true", help="only rank the results so far")
    parser.add_argument("--dry-run", action="store_true", help="only translate and partition")
    parser.add_argument("--backward", action="store_true", help="add the gradients")
    parser.add_argument("--open-batch", action="store_true", help="leave first sizes unknown")
    parser.add_argument("--repeat", type=int, default=3, help="timed runs; the fastest counts")
    parser.add_argument("--seconds", type=float, default=60, help="stock Paddle's CPU time")
    parser.add_argument("--gigabytes", type=int, default=8, help="memory for each sample")
    parser.add_argument("--million-elements", type=float, default=1000, help="in all its tensors")
    options = parser.parse_args()

    paddle.enable_static()
    options.results.touch()
    done = {result["sample"] for result in read(options.results)}
    names = sorted(
        str(f.parent.relative_to(options.samples)) for f in options.samples.rglob("model.py")
    )
    random.Random(0).shuffle(names)  # so that an unfinished run is a fair sample
    names = [name for name in names if name not in done and not options.summary]
    cores = sorted(os.sched_getaffinity(0))
    workers = [
        FORK.Process(target=work_through, args=(names[i :: len(cores)], core, options))
        for i, core in enumerate(cores)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    summarise(read(options.results))


if __name__ == "__main__":
    main()

"""Runs Paddle's own op tests under the flag, and lists those that fail only with it.

    python scripts/paddle_op_tests.py PADDLE/test/legacy_test [test_conv2d_op.py ...]

By default it takes the files that test an op which the bridge translates. Each test runs in a
process of its own, from the same seed, so a crash costs one test. A test that fails with the flag
is run again without it. See docs/op-tests.md.
"""

import argparse
import json
import os
import random
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import unittest
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

SECONDS_FOR_A_TEST = 120


class Outcome(NamedTuple):
    test: str
    status: str  # "passed", "skipped" or "failed"
    reached_engine: bool = False
    problem: str = ""


# The worker runs one file.


def cases_in(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        yield from cases_in(item) if isinstance(item, unittest.TestSuite) else [item]


def seed() -> None:
    import numpy as np
    import paddle

    for set_seed in (random.seed, np.random.seed, paddle.seed):
        set_seed(2024)


def engine_runs() -> int:
    bridge = sys.modules.get("paddle_bridge")
    return bridge.report()["engine_runs"] if bridge else 0


def run_case(name: str, case: unittest.TestCase) -> Outcome:
    signal.alarm(SECONDS_FOR_A_TEST)
    seed()
    before, result = engine_runs(), unittest.TestResult()
    unittest.TestSuite([case]).run(result)  # a suite also sets up the class
    problems = [text for _, text in result.errors + result.failures]
    status = "failed" if problems else "skipped" if result.skipped else "passed"
    return Outcome(name, status, engine_runs() > before, "".join(problems[:1]))


def run_in_child(name: str, case: unittest.TestCase) -> Outcome:
    with tempfile.TemporaryFile("w+") as answer:
        if not (child := os.fork()):
            try:
                json.dump(run_case(name, case), answer)
                answer.flush()
            finally:
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        answer.seek(0)
        text = answer.read()
    return Outcome(*json.loads(text)) if text else Outcome(name, "failed", problem=f"exit {code}")


def work(file: Path, results: Path, only: list[str]) -> None:
    """Runs the file as a script would, since many choose static mode just before `main`."""

    def run_all(*_: Any, **__: Any) -> None:
        suite = unittest.defaultTestLoader.loadTestsFromModule(sys.modules["__main__"])
        cases = {case.id().removeprefix("__main__."): case for case in cases_in(suite)}
        outcomes = [run_in_child(name, cases[name]) for name in only or cases]
        results.write_text(json.dumps(outcomes))

    sys.path[:0] = [str(file.parent), str(file.parents[1] / "deprecated" / file.parent.name)]
    seed()
    if "paddle_bridge" in sys.modules:  # or each child would load the compiler again
        import paddle_bridge.codegen.llvm.compiler
        import paddle_bridge.frontend.programs.offload  # noqa: F401
    with mock.patch.object(unittest, "main", run_all):
        runpy.run_path(str(file), run_name="__main__")


# The driver starts the workers and compares their outcomes.


def run_file(file: Path, flag: bool, only: list[str]) -> list[Outcome]:
    """Returns the outcomes of a file's tests, or none if this Paddle cannot import it."""
    variables = {"FLAGS_use_bridge": "1" if flag else "", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        command = [sys.executable, __file__, "--worker", results, file, *only]
        subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True)
        rows = json.loads(results.read_text()) if results.exists() else []
    return [Outcome(*row) for row in rows]


def compare(file: Path) -> Counter[str]:
    ours = run_file(file, True, [])
    failed = {outcome.test: outcome for outcome in ours if outcome.status == "failed"}
    stock = run_file(file, False, list(failed)) if failed or not ours else []
    not_imported = Outcome("", "failed", problem="the file could not be imported")
    regressions = [outcome.test for outcome in stock if outcome.status == "passed"]
    for test in regressions:
        problem = failed.get(test, not_imported).problem
        print(f"FAILS ONLY WITH THE FLAG {file.name} {test}\n{problem[-1500:]}", flush=True)
    passed = [outcome for outcome in ours if outcome.status == "passed"]
    return Counter(
        {
            "files": 1,
            "files that cannot be imported": not ours and not stock,
            "tests skipped": sum(outcome.status == "skipped" for outcome in ours),
            "tests that fail without the flag too": len(stock) - len(regressions),
            "tests that pass with the flag": len(passed),
            "of which reached the engine": sum(outcome.reached_engine for outcome in passed),
            "tests that fail only with the flag": len(regressions),
        }
    )


def files_for_translated_ops(folder: Path) -> list[Path]:
    from paddle_bridge.frontend.programs.old_ir.counterparts import COUNTERPARTS
    from paddle_bridge.ops.registry import TRANSLATORS

    def ops_in(file: Path) -> set[str]:
        declared = re.findall(r"""op_type = ["'](\w+)""", file.read_text(encoding="utf-8"))
        return {*declared, re.sub("^test_|_(op|api)(_v2)?$", "", file.stem)}

    translated = {*TRANSLATORS, *COUNTERPARTS}
    return [file for file in sorted(folder.glob("test_*.py")) if ops_in(file) & translated]


def main() -> None:
    if sys.argv[1:2] == ["--worker"]:
        results, file, *only = sys.argv[2:]
        return work(Path(file), Path(results), only)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=lambda text: Path(text).resolve(strict=True))
    parser.add_argument("files", nargs="*", help="names in that folder")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    files = [args.folder / name for name in args.files] or files_for_translated_ops(args.folder)
    totals: Counter[str] = Counter()
    with ThreadPoolExecutor(args.jobs) as pool:
        for file, counts in zip(files, pool.map(compare, files), strict=True):
            print(file.name, *map(int, counts.values()), file=sys.stderr, flush=True)
            totals.update(counts)
    for what, count in totals.items():
        print(f"{count:7,} {what}")
    sys.exit(totals["tests that fail only with the flag"] > 0)


if __name__ == "__main__":
    main()

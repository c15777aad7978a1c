"""Runs compared processes in turns, so that a shared machine's slow spells hit all alike.

A process stops itself between its turns, which also stops its threads from spinning.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from processes import Figures, environment, last_figures

TURNS, SECONDS_A_TURN = 12, 0.25
FEWEST_TURNS, PATIENCE = 3, 20  # A slow runner stops early, once it has had this many seconds.
IN_TURNS = "BENCHMARK_IN_TURNS"
Job = tuple[tuple[str, ...], dict[str, str]]  # arguments and environment variables


def figures_in_turns(script: str | Path, jobs: dict[str, Job]) -> dict[str, Figures | None]:
    """Runs the jobs in turns, and returns each one's figures, or None if it fails."""
    with ExitStack() as stack:
        started = {}
        for name, (arguments, variables) in jobs.items():
            output = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [sys.executable, script, *arguments]
            env = environment(**variables, **{IN_TURNS: "1"})
            process = subprocess.Popen(command, env=env, stdout=output, stderr=subprocess.DEVNULL)
            stack.callback(process.kill)
            started[name] = process, output
            _stops(process)
        waiting = [process for process, _ in started.values() if process.poll() is None]
        while waiting:
            waiting = [process for process in waiting if _has_more_after_a_turn(process)]
        found = {}
        for name, (process, output) in started.items():
            output.seek(0)
            found[name] = None if process.wait() else last_figures(output.read())
        return found


def failed_jobs(runs: dict[str, Figures | None]) -> list[str]:
    return [name for name, figures in runs.items() if not figures]


def _stops(process: subprocess.Popen) -> bool:
    """Waits until the process stops or exits, and says which."""
    event = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    return event.si_code == os.CLD_STOPPED


def _has_more_after_a_turn(process: subprocess.Popen) -> bool:
    os.kill(process.pid, signal.SIGCONT)
    return _stops(process)


def typical_ms(step: Callable[[], object], calls: int = 0, turns: int | None = None) -> float:
    """Returns the median of the turns' median step times, or the mean if `calls` is given."""
    times: list[list[float]] = []
    for _ in range(turns or TURNS):
        times.append(_turn(step, calls // TURNS))
        if not calls and len(times) >= FEWEST_TURNS and sum(map(sum, times)) > PATIENCE:
            break
    typical = statistics.mean if calls else statistics.median
    return 1e3 * typical(map(typical, times))


def _turn(step: Callable[[], object], calls: int) -> list[float]:
    if IN_TURNS in os.environ:
        signal.raise_signal(signal.SIGSTOP)
    times: list[float] = []
    while len(times) < calls if calls else sum(times) < SECONDS_A_TURN:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times

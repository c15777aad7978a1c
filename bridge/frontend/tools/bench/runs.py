"""Runs a script once under the probe, and reads what that has logged."""

import json
import os
import shlex
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from . import probe
from .child import Child, Failure
from .display import progress
from .probe.sitecustomize import SWITCH, VARIABLE
from .probe.sitecustomize.log import RECORDS, STOPPED

_EXIT_SECONDS = 5.0  # for a script that was stopped to clean up


class Limits(NamedTuple):
    steps: int | None
    seconds: float | None  # from the end of the first step
    timeout: float  # for each step, and for what comes before the first and after the last


@dataclass
class Run:
    """A run is what one execution of the script did. Its times are seconds since its start."""

    step_ends: list[float] = field(default_factory=list)
    losses: dict[int, list[float]] = field(default_factory=dict)  # by step, counted from 1
    engine: dict[int, dict[str, Any]] = field(default_factory=dict)  # counts, after some steps
    total: dict[str, Any] = field(default_factory=dict)  # the latest counts
    finished: float | None = None  # when all work was done, unless the script died first
    seconds: float = 0.0
    omp_threads: int = 1
    defers_work: bool = False  # whether a step's kernels may run during a later one
    was_stopped: bool = False
    was_overruled: bool = False  # whether the script set the switch itself
    has_halves: bool = False  # whether it computes in 16 bits
    failure: Failure | None = None
    warnings: Sequence[str] = ()

    @property
    def steps(self) -> int:
        return len(self.step_ends)

    @property
    def trained_in_the_engine(self) -> bool:
        """Says whether the engine ran during the steps, and not only in a later evaluation."""
        is_sampled = self.engine and not self.defers_work
        return bool(
            (self.engine[max(self.engine)] if is_sampled else self.total).get("engine_runs")
        )


def run_script(arguments: Sequence[str], limits: Limits, *, is_stock: bool, echo: bool) -> Run:
    """Runs `python` with these arguments. `echo` copies its output to stderr."""
    title = f"{SWITCH}={int(not is_stock)} python {shlex.join(arguments)}"
    with (
        progress(title, counts=not echo) as show_progress,
        tempfile.TemporaryDirectory(prefix="paddle-bridge-") as name,
    ):
        folder = Path(name).absolute()
        (log := folder / RECORDS).touch()
        with Child(arguments, _environment(folder, limits, is_stock), folder) as child:
            latest, since, patience = b"", child.started, limits.timeout
            while not child.has_ended() and time.monotonic() - since < patience:
                if (folder / STOPPED).exists():
                    patience = _EXIT_SECONDS
                if (record := _latest_step(log)) not in (b"", latest):
                    latest, since = record, time.monotonic()
                    show_progress(json.loads(record)["step"])
                if echo:
                    child.show_output()
            seconds = time.monotonic() - child.started
            silence = f"was ended after {limits.timeout:g} s without a step (see --timeout)"
            failure = child.failure(None if child.has_ended() else silence)
        if echo:
            child.show_output()
        result = _read(log, child.started, seconds)
        result.was_stopped, result.warnings = (folder / STOPPED).exists(), child.warnings()
    if result.was_stopped:  # how it takes the interruption is of no interest
        result.seconds = result.finished or seconds
        result.engine[result.steps] = result.total
    else:
        result.failure = failure
    return result


def _environment(folder: Path, limits: Limits, is_stock: bool) -> dict[str, str]:
    options = {"folder": str(folder), "steps": limits.steps, "seconds": limits.seconds}
    path = filter(None, [str(Path(probe.__file__).parent), os.environ.get("PYTHONPATH")])
    hash_seed = os.environ.get("PYTHONHASHSEED", "")
    return os.environ | {
        SWITCH: "0" if is_stock else "1",
        VARIABLE: json.dumps(options | {"is_stock": is_stock}),
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONHASHSEED": hash_seed if hash_seed.isdecimal() else "0",
    }


def _latest_step(log: Path) -> bytes:
    """Returns the last step's record. Reading all would take time from the script's cores."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2**16))
        whole_lines = file.read().split(b"\n")[:-1]
    steps = (line for line in reversed(whole_lines) if line[:1] == b"{" and b'"ended"' in line)
    return next(steps, b"")


def _read(log: Path, started: float, seconds: float) -> Run:
    """Reads the records of the first process that took a step, or else of the engine's busiest."""
    records = [json.loads(line) for line in log.read_bytes().split(b"\n")[:-1]]
    stepping = next((record for record in records if "ended" in record), None)
    busiest = max(records, key=lambda r: r.get("total", {}).get("engine_runs", -1), default=None)
    pid = (stepping or busiest or {}).get("pid")

    result = Run(seconds=seconds)
    result.was_overruled = any("overruled" in record for record in records)
    result.has_halves = any(record.get("has_halves") for record in records)
    losses = defaultdict[int, list[float]](list)
    for record in (record for record in records if record["pid"] == pid):
        result.omp_threads = record.get("omp_threads", result.omp_threads)
        result.total = record.get("total") or record.get("engine") or result.total
        for step, loss in record.get("losses", ()):
            losses[step].append(loss)
        if "engine" in record:
            result.engine[record["step"]] = record["engine"]
        if "ended" in record:
            result.step_ends.append(record["ended"] - started)
            result.defers_work = not record["is_computed"]
        if "finished" in record:
            result.finished = record["finished"] - started
            result.seconds = seconds - record["paused"]
    result.losses = dict(losses)
    return result

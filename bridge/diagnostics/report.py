"""The report tells of every program that the bridge has seen in this process, as plain data."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from .entries import PROGRAMS, ProgramEntry

FORMAT, VERSION = "paddle-bridge-report", 1


def report() -> dict[str, Any]:
    """What the bridge has done in this process so far, ready for JSON. See docs/formats.md."""
    return _report_on(PROGRAMS, _engine_runs())


@contextlib.contextmanager
def reporting() -> Iterator[dict[str, Any]]:
    """Gives a dict that is, afterwards, the report on the programs compiled and run meanwhile."""
    result: dict[str, Any] = {}
    first, runs = len(PROGRAMS), _engine_runs()
    yield result
    programs = [program for program in PROGRAMS[first:] if type(program) is ProgramEntry]
    result.update(_report_on(programs, _engine_runs() - runs))


def _engine_runs() -> int:
    executors = filter(None, (sys.modules.get(f"paddle_bridge._{d}") for d in ("cpu", "gpu")))
    return sum(executor.runs_in_process() for executor in executors)


def _report_on(entries: Sequence[ProgramEntry], runs: int) -> dict[str, Any]:
    programs = [program.as_dict() for program in entries]
    return {
        "format": FORMAT,
        "version": VERSION,
        "ops_total": sum(program["ops_total"] for program in programs),
        "ops_offloaded": sum(program["ops_offloaded"] for program in programs),
        "engine_runs": runs,
        "programs": programs,
    }


def chrome_trace() -> dict[str, Any]:
    """The latest runs of each timed segment."""
    events = [
        event
        for p, program in enumerate(PROGRAMS, 1)
        for s, segment in enumerate(program.segments, 1)
        for timeline in segment.timelines()
        for event in timeline.events(f"{program.entry_point} {p}, segment {s}", os.getpid())
    ]
    return {"traceEvents": events}

"""Builds the report, which describes as plain data every program that the bridge has seen."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from . import ledger
from .entries import PROGRAMS, ProgramEntry

FORMAT, VERSION = "paddle-bridge-report", 1


def report() -> dict[str, Any]:
    """Returns what the bridge has done in this process so far, for JSON. See docs/formats.md."""
    if not ledger.native:
        return _report_on(PROGRAMS, _engine_runs())
    from .steps import time_report

    return _report_on(PROGRAMS, _engine_runs()) | {"time": time_report()}


@contextlib.contextmanager
def reporting() -> Iterator[dict[str, Any]]:
    """Yields a dict that, on exit, is filled with the report on the block's programs and runs."""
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
    """Returns the latest runs of each timed segment, in Chrome's trace format."""
    events = [
        event
        for p, program in enumerate(PROGRAMS, 1)
        for s, segment in enumerate(program.segments, 1)
        for timeline in segment.timelines()
        for event in timeline.events(f"{program.entry_point} {p}, segment {s}", os.getpid())
    ]
    return {"traceEvents": events}

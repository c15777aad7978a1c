"""The record of every program that the bridge has seen in this process."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import flags
from ..errors import warn_once
from .timing import Timeline

if TYPE_CHECKING:
    from ..backends.backend import Compiled
    from ..runtime.segment import Segment

FORMAT, VERSION = "paddle-bridge-report", 1
LISTED = 8  # of each kind of entry, in the summary of dygraph


class Fallback(NamedTuple):
    op: str
    reason: str
    source: str | None = None  # the line of the user's code that made the op


class Part(NamedTuple):
    """A segment, or an op left to Paddle, in the order in which a program runs them."""

    segment: int | None
    op: str | None
    after: list[int]  # the earlier parts whose results it reads


class SegmentRecord:
    """Follows a segment while it lives, and keeps only plain data afterwards."""

    def __init__(self, ops: Sequence[str], segment: Segment) -> None:
        self.ops = list(ops)
        self._variants = segment.variants
        self._final: tuple[dict[str, Any], list[Timeline]] | None = None
        weakref.finalize(segment, self._freeze).atexit = False
        if flags.current().times_kernels:
            segment.time_kernels()
        if flags.current().check:
            from .check import watch  # it loads NumPy

            watch(segment)

    def as_dict(self) -> dict[str, Any]:
        return self._snapshot()[0]

    def timelines(self) -> list[Timeline]:
        return self._snapshot()[1]

    def _snapshot(self) -> tuple[dict[str, Any], list[Timeline]]:
        variants = list(self._variants)  # the collector may freeze this record at any moment
        if self._final is not None:
            return self._final
        timelines = [
            Timeline.of(variant.plan, _kernels(variant), runs)
            for variant in variants
            if (runs := variant.executable.timed_runs())
        ]
        kernels = _kernels(variants[0])
        if timelines:
            pairs = zip(timelines[0].kernels, timelines[0].typical(), strict=True)
            kernels = [{**kernel, **timing} for kernel, timing in pairs]
        statistics = [variant.executable.statistics() for variant in variants]
        return {
            "ops": self.ops,
            "runs": sum(each.runs for each in statistics),
            "variants": len(statistics),
            "arena_bytes": statistics[0].arena_bytes,
            "kernels": kernels,
        }, timelines

    def _freeze(self) -> None:
        self._final, self._variants = self._snapshot(), []


def _kernels(variant: Compiled) -> list[dict[str, Any]]:
    steps = variant.kernels
    implementations = variant.executable.statistics().implementations or [""] * len(steps)
    return [
        {"kernel": kernel, "implementation": implementation, "ops": list(map(str, origins))}
        for (kernel, origins), implementation in zip(steps, implementations, strict=True)
    ]


@dataclass
class ProgramRecord:
    entry_point: str
    threads: int = 0
    compile_seconds: float = 0.0
    segments: list[SegmentRecord] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        offloaded = sum(len(segment.ops) for segment in self.segments)
        return {
            "entry_point": self.entry_point,
            "ops_total": offloaded + len(self.fallbacks),
            "ops_offloaded": offloaded,
            "threads": self.threads,
            "compile_seconds": self.compile_seconds,
            "segments": [segment.as_dict() for segment in self.segments],
            "fallbacks": [fallback._asdict() for fallback in self.fallbacks],
            "parts": [part._asdict() for part in self.parts],
        }


PROGRAMS: list[ProgramRecord] = []


def report() -> dict[str, Any]:
    """What the bridge has done in this process so far, ready for JSON. See docs/formats.md."""
    return _report_on(PROGRAMS, _engine_runs())


@contextlib.contextmanager
def reporting() -> Iterator[dict[str, Any]]:
    """Gives a dict that is, afterwards, the report on the programs compiled and run meanwhile."""
    result: dict[str, Any] = {}
    first, runs = len(PROGRAMS), _engine_runs()
    yield result
    programs = [program for program in PROGRAMS[first:] if type(program) is ProgramRecord]
    result.update(_report_on(programs, _engine_runs() - runs))


def _engine_runs() -> int:
    executors = filter(None, (sys.modules.get(f"paddle_bridge._{d}") for d in ("cpu", "gpu")))
    return sum(executor.runs_in_process() for executor in executors)


def _report_on(records: Sequence[ProgramRecord], runs: int) -> dict[str, Any]:
    programs = [program.as_dict() for program in records]
    return {
        "format": FORMAT,
        "version": VERSION,
        "ops_total": sum(program["ops_total"] for program in programs),
        "ops_offloaded": sum(program["ops_offloaded"] for program in programs),
        "engine_runs": runs,
        "programs": programs,
    }


def summary(full: dict[str, Any]) -> str:
    lines = [
        "Paddle Bridge: {ops_offloaded} of {ops_total} ops offloaded, "
        "{engine_runs} engine runs".format(**full)
    ]
    for number, program in enumerate(full["programs"], 1):
        kernels = Counter(k["kernel"] for s in program["segments"] for k in s["kernels"])
        lines.append(
            "  program {0} ({entry_point}): {ops_offloaded} of {ops_total} ops in {1} segment(s), "
            "{threads} thread(s), compiled in {compile_seconds:.2f} s".format(
                number, len(program["segments"]), **program
            )
        )
        if kernels:
            lines.append("    kernels: " + ", ".join(f"{n} {k}" for k, n in kernels.most_common()))
        if "flushes" in program:
            lines += _recording_summary(program)
            continue
        fallbacks = Counter((f["op"], f["reason"]) for f in program["fallbacks"])
        lines += [
            f"    left to Paddle: {n} x {op}: {why}" for (op, why), n in fallbacks.most_common()
        ]
    return "\n".join(lines)


def _recording_summary(program: dict[str, Any]) -> list[str]:
    lines = ["    {engine_seconds:.2f} s in the engine, {paddle_seconds:.2f} s in Paddle's kernels"]
    lines[0] = lines[0].format(**program)
    by_reason = defaultdict[str, Counter[str]](Counter)
    for fallback in program["fallbacks"]:
        by_reason[fallback["reason"]][fallback["op"]] += fallback["count"]
    for reason, ops in sorted(by_reason.items(), key=lambda item: -item[1].total()):
        names = [op for op, _ in ops.most_common(LISTED)] + ["others"] * (len(ops) > LISTED)
        lines.append(f"    left to Paddle: {ops.total()} x {', '.join(names)}: {reason}")
    for key, label in (("flushes", "flushed"), ("recompilations", "recompiled")):
        for entry in program[key][:LISTED]:
            place = f" ({entry['source']})" if entry["source"] else ""
            lines.append(f"    {label}: {entry['count']} x {entry['cause']}{place}")
    return lines


def _only_starts_workers() -> bool:
    main = getattr(sys.modules["__main__"].__spec__, "name", "")
    return main.startswith("paddle.distributed.launch") or Path(sys.argv[0]).name == "fleetrun"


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


def deliver() -> None:
    """At exit, as `FLAGS_bridge_report` and `FLAGS_bridge_profile` ask."""
    settings = flags.current()
    if _only_starts_workers():
        return
    if settings.profile:
        _write("profile", settings.profile, json.dumps(chrome_trace()))
    if settings.report_page:
        from .page import render

        _write("report", settings.report_page, render(report()))
    elif isinstance(settings.report, Path):
        _write("report", settings.report, json.dumps(report(), indent=1))
    elif settings.report:
        print(summary(report()), file=sys.stderr)


def _write(what: str, path: Path, text: str) -> None:
    """Each rank but the first adds its number to the path."""
    if (rank := os.environ.get("PADDLE_TRAINER_ID", "0")) != "0":
        path = path.with_stem(f"{path.stem}.rank{rank}")
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        warn_once(f"the {what} could not be written: {error}")

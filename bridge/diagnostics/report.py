"""The record of every program that the bridge has seen in this process."""

from __future__ import annotations

import json
import os
import sys
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import flags
from ..errors import warn_once

if TYPE_CHECKING:
    from ..runtime.segment import Segment

FORMAT, VERSION = "paddle-bridge-report", 1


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
        self._final: dict[str, Any] | None = None
        weakref.finalize(segment, self._freeze).atexit = False

    def as_dict(self) -> dict[str, Any]:
        variants = self._variants  # the collector may freeze this record at any moment
        if self._final is not None:
            return self._final
        statistics = [variant.executable.statistics() for variant in variants]
        latest, steps = statistics[0], variants[0].kernels
        implementations = latest.implementations or [""] * len(steps)
        return {
            "ops": self.ops,
            "runs": sum(each.runs for each in statistics),
            "variants": len(statistics),
            "arena_bytes": latest.arena_bytes,
            "kernels": [
                {"kernel": kernel, "implementation": implementation, "ops": list(map(str, origins))}
                for (kernel, origins), implementation in zip(steps, implementations, strict=True)
            ],
        }

    def _freeze(self) -> None:
        self._final, self._variants = self.as_dict(), []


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
    programs = [program.as_dict() for program in PROGRAMS]
    executors = filter(None, (sys.modules.get(f"paddle_bridge._{d}") for d in ("cpu", "gpu")))
    return {
        "format": FORMAT,
        "version": VERSION,
        "ops_total": sum(program["ops_total"] for program in programs),
        "ops_offloaded": sum(program["ops_offloaded"] for program in programs),
        "engine_runs": sum(executor.runs_in_process() for executor in executors),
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
        fallbacks = Counter((f["op"], f["reason"]) for f in program["fallbacks"])
        lines += [
            f"    left to Paddle: {n} x {op}: {why}" for (op, why), n in fallbacks.most_common()
        ]
    return "\n".join(lines)


def _only_starts_workers() -> bool:
    main = getattr(sys.modules["__main__"].__spec__, "name", "")
    return main.startswith("paddle.distributed.launch") or Path(sys.argv[0]).name == "fleetrun"


def deliver() -> None:
    """At exit, as `FLAGS_bridge_report` asks. Each rank but the first adds its number to a path."""
    target = flags.current().report
    if _only_starts_workers():
        return
    if isinstance(target, Path):
        if (rank := os.environ.get("PADDLE_TRAINER_ID", "0")) != "0":
            target = target.with_stem(f"{target.stem}.rank{rank}")
        try:
            target.write_text(json.dumps(report(), indent=1), encoding="utf-8")
        except OSError as error:
            warn_once(f"the report could not be written: {error}")
    elif target:
        print(summary(report()), file=sys.stderr)

"""Defines the report's entries, one for each program. The compiler only ever writes them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .timing import Timeline
from .usage import Usage


class Fallback(NamedTuple):
    """A fallback is an op that was left to Paddle."""

    op: str
    reason: str
    source: str | None = None  # the line of the user's code that made the op


class Part(NamedTuple):
    """A part is a segment or an op left to Paddle, in the order in which a program runs them."""

    segment: int | None
    op: str | None
    after: list[int]  # the earlier parts whose results it reads


class SegmentEntry(NamedTuple):
    ops: Sequence[str]
    usage: Usage

    def as_dict(self) -> dict[str, Any]:
        runs, variants, arena_bytes, kernels, _ = self.usage.snapshot()
        return {
            "ops": list(self.ops),
            "runs": runs,
            "variants": variants,
            "arena_bytes": arena_bytes,
            "kernels": list(kernels),
        }

    def timelines(self) -> Sequence[Timeline]:
        return self.usage.snapshot().timelines


@dataclass
class ProgramEntry:
    entry_point: str
    threads: int = 0
    compile_seconds: float = 0.0
    segments: list[SegmentEntry] = field(default_factory=list)
    fallbacks: Sequence[Fallback] = ()
    parts: Sequence[Part] = ()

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


@dataclass(kw_only=True)
class DygraphEntry(ProgramEntry):
    """All of plain dygraph has one entry, in which an op is one call of an eager kernel."""

    read_counts: Callable[[], tuple[Any, ...]]
    declined: dict[str, str] = field(default_factory=dict)  # the compiler's reason, by kernel
    recompilations: Counter[tuple[str, str]] = field(default_factory=Counter)  # by cause and line

    def as_dict(self) -> dict[str, Any]:
        offloaded, engine_seconds, paddle_seconds, left, flushes = self.read_counts()
        fallbacks = Counter[tuple[str, str]]()
        for kernel, reason, count in left:
            fallbacks[kernel, self.declined[kernel] if reason == "declined" else reason] += count
        return super().as_dict() | {
            "ops_total": offloaded + fallbacks.total(),
            "ops_offloaded": offloaded,
            "engine_seconds": engine_seconds,
            "paddle_seconds": paddle_seconds,
            "fallbacks": [
                {"op": op, "reason": reason, "source": None, "count": count}
                for (op, reason), count in fallbacks.most_common()
            ],
            "flushes": _causes(flushes),
            "recompilations": _causes(self.recompilations),
        }


def _causes(counts: Mapping[tuple[str, str], int]) -> list[dict[str, Any]]:
    return [
        {"cause": cause, "source": line or None, "count": count}
        for (cause, line), count in Counter(counts).most_common()
    ]


PROGRAMS: list[ProgramEntry] = []
PIR_NAMES: dict[str, str] = {}  # by which the entries know the old IR's ops

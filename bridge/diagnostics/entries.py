"""Defines the report's entries, one for each program. The compiler only ever writes them."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .timing import Timeline

if TYPE_CHECKING:
    from paddle_bridge.backends.backend import Variant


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


class _Snapshot(NamedTuple):
    runs: int = 0
    variants: int = 0
    arena_bytes: int = 0
    kernels: Sequence[dict[str, Any]] = ()
    timelines: Sequence[Timeline] = ()

    @staticmethod
    def of(variants: Sequence[Variant]) -> _Snapshot:
        if not variants:
            return _Snapshot()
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
        runs = sum(each.runs for each in statistics)
        return _Snapshot(runs, len(variants), statistics[0].arena_bytes, kernels, timelines)

    def plus(self, other: _Snapshot) -> _Snapshot:
        """Adds up the counts, and keeps the kernels of the one that has run more."""
        chief = max(self, other, key=lambda each: (each.runs, each.variants))
        return chief._replace(
            runs=self.runs + other.runs,
            variants=self.variants + other.variants,
            timelines=[*self.timelines, *other.timelines],
        )


class Usage:
    """A usage tells how the variants of a segment and of its specialisations have run.

    It reads each one's variants while that lives, and keeps only plain data afterwards.
    """

    def __init__(self) -> None:
        # The collector may end a segment at any moment, so each change is one assignment.
        self._parts: list[Sequence[Variant] | _Snapshot] = []

    def watch(self, segment: object, variants: Sequence[Variant]) -> None:
        weakref.finalize(segment, self._close, len(self._parts)).atexit = False
        self._parts.append(variants)

    def snapshot(self) -> _Snapshot:
        return functools.reduce(_Snapshot.plus, map(self._read, range(len(self._parts))))

    def _read(self, index: int) -> _Snapshot:
        part = self._parts[index]
        return part if isinstance(part, _Snapshot) else _Snapshot.of(list(part))

    def _close(self, index: int) -> None:
        self._parts[index] = self._read(index)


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


def _kernels(variant: Variant) -> list[dict[str, Any]]:
    """Describes each step. Once sizes are known, another kernel may have taken it over."""
    ran = variant.executable.statistics().kernels or [(name, "") for name, _ in variant.kernels]
    return [
        {"kernel": kernel, "implementation": implementation, "ops": list(map(str, origins))}
        for (kernel, implementation), (_, origins) in zip(ran, variant.kernels, strict=True)
    ]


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

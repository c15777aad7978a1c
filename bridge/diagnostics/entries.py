"""Defines the report's entries, one for each program. The compiler only ever writes them."""

from __future__ import annotations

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


class SegmentEntry:
    """A segment's entry reads its variants while it lives, and keeps only plain data afterwards."""

    def __init__(self, ops: Sequence[str], segment: object, variants: Sequence[Variant]) -> None:
        self.ops, self._variants = list(ops), variants
        self._final: tuple[dict[str, Any], list[Timeline]] | None = None
        weakref.finalize(segment, self._freeze).atexit = False

    def as_dict(self) -> dict[str, Any]:
        return self._snapshot()[0]

    def timelines(self) -> list[Timeline]:
        return self._snapshot()[1]

    def _snapshot(self) -> tuple[dict[str, Any], list[Timeline]]:
        variants = list(self._variants)  # the collector may freeze this entry at any moment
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

"""The report's entry for dygraph, where an op is one call of an eager kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .report import ProgramRecord


@dataclass(kw_only=True)
class RecordingRecord(ProgramRecord):
    read_counts: Callable[[], tuple[Any, ...]]
    refusals: dict[str, str] = field(default_factory=dict)  # the compiler's reason, by kernel
    recompilations: Counter[tuple[str, str]] = field(default_factory=Counter)  # by cause and line

    def as_dict(self) -> dict[str, Any]:
        offloaded, engine_seconds, paddle_seconds, left, flushes = self.read_counts()
        fallbacks = Counter[tuple[str, str]]()
        for kernel, reason, count in left:
            fallbacks[kernel, self.refusals[kernel] if reason == "declined" else reason] += count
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

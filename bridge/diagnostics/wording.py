"""Puts the report's data into words, for the page and the terminal alike."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any


def tally(ops: Iterable[str]) -> str:
    """Counts ops by name: `["add#1", "add#4", "relu#2"]` gives `2 x add, relu`."""
    counts = Counter(op.partition("#")[0] for op in ops)
    return ", ".join(op if n == 1 else f"{n} x {op}" for op, n in counts.items())


def distinct_fallbacks(program: Mapping[str, Any]) -> list[tuple[int, str, str, str]]:
    """Returns the count, op, reason and source line of each distinct fallback, commonest first."""
    counts = Counter[tuple[str, str, str]]()
    for fallback in program["fallbacks"]:
        kind = fallback["op"], fallback["reason"], fallback["source"] or ""
        counts[kind] += fallback.get("count", 1)
    return [(count, *kind) for kind, count in counts.most_common()]


def rate(kernel: Mapping[str, Any]) -> str:
    amount, unit = (kernel["flops"], "GFLOP/s") if kernel["flops"] else (kernel["bytes"], "GB/s")
    return f"{amount / kernel['seconds'] / 1e9:.1f} {unit}" if kernel["seconds"] else ""

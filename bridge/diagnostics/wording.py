"""Puts the report's data into words, for the page and the terminal alike."""

import linecache
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

SHARES = {
    "engine": "the engine",
    "paddle": "Paddle's kernels",
    "python": "Python",
    "compiling": "compiling",
    "data": "loading data",
    "waiting": "waiting",
}
_ENDS = {
    "optimizer": "the optimizer's step",
    "read": "the read",
    "loop": "the loop's return",
    "to_static": "the to_static call",
}
_VERBS = {"fallback": "left to Paddle", "flush": "flushed", "recompilation": "compiled"}


def duration(seconds: float) -> str:
    """Gives three digits: `0.0612` is `61.2 ms`."""
    if seconds < 1e-7:
        return "0 ms"
    value, unit = (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms")
    return f"{value:.{min(max(2 - math.floor(math.log10(value)), 0), 3)}f} {unit}"


def percent(part: float, whole: float) -> str:
    share = part / (whole or 1)
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def counted(count: float, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def times(count: float) -> str:
    """Words a mean count, which need not be whole."""
    return f"{count:,.0f}" if count >= 9.95 else f"{count:.2g}"


def some(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def tally(ops: Iterable[str]) -> str:
    """Counts ops by name: `["add#1", "add#4", "relu#2"]` gives `2 x add, relu`."""
    counts = Counter(op.partition("#")[0] for op in ops)
    return ", ".join(op if n == 1 else f"{n} x {op}" for op, n in counts.items())


def place(source: str | None) -> str:
    """Makes a path relative to the current folder, or to the one that it is imported from."""
    if not source:
        return ""
    folders = (f"{Path(folder)}/" for folder in (_current_folder(), *sys.path) if folder)
    return min((source.removeprefix(folder) for folder in folders), key=len, default=source)


def code_at(source: str) -> str:
    """Returns the code at `file:line`, if the file can still be read."""
    match = re.fullmatch(r"(.*):(\d+)", source, re.DOTALL)
    return linecache.getline(match[1], int(match[2])).strip() if match else ""


def unit(step: Mapping[str, Any]) -> str:
    return "step" if step["kind"] in _ENDS else "run" if step["kind"] == "run" else "call"


def headline(step: Mapping[str, Any]) -> str:
    took = duration(step["seconds"])
    if step["kind"] == "run":
        return f"no step repeats, and the run took {took}"
    return f"the only call took {took}" if step["count"] == 1 else f"a {unit(step)} takes {took}"


def sample(step: Mapping[str, Any]) -> str:
    steps = counted(step["count"], unit(step))
    return f"(the mean of {step['measured']:,} of {steps})" if step["count"] > 1 else ""


def definition(step: Mapping[str, Any]) -> str:
    """Says what a step is, so that users can put their own timer around the same."""
    at = f" at {place(step['source'])}" if step["source"] else ""
    if step["kind"] in _ENDS:
        return f"the time from {_ENDS[step['kind']]}{at} to the next"
    model = f" of {'/'.join(step['model'].split('/')[-2:])}" if step["model"] else ""
    return "" if step["kind"] == "run" else f"{step['kind']}{model}{at}"


def shown_shares(step: Mapping[str, Any]) -> list[tuple[str, str, float]]:
    """Returns the key, name and time of the four chief shares, and of others that matter."""
    return [
        (key, name, step["shares"][key])
        for key, name in SHARES.items()
        if key not in ("data", "waiting") or step["shares"][key] >= step["seconds"] / 200
    ]


def left_out(step: Mapping[str, Any]) -> list[str]:
    """Lists the time that is not in the mean."""
    first = ", with the first step" if unit(step) == "step" else ""
    start_up = step["start_up_seconds"]
    parts = [f"{duration(start_up)} of start-up{first}"] if start_up else []
    for key, kind in (("warm_up", "warm-up"), ("pauses", "unusual")):
        if count := step[key]["count"]:
            steps = counted(count, f"{kind} {unit(step)}")
            parts.append(f"{duration(step[key]['seconds'])} in {steps}")
    if step["between_seconds"]:
        parts.append(f"{duration(step['between_seconds'])} between calls")
    return parts


def whole_run(time: Mapping[str, Any]) -> str:
    shares = time["shares"]
    return (
        f"{duration(time['seconds'])}, of which {duration(shares['compiling'])} compiling, "
        f"{duration(shares['engine'])} in the engine, "
        f"{duration(shares['paddle'])} in Paddle's kernels"
    )


def finding(cost: Mapping[str, Any]) -> str:
    ops = f"{some(cost['ops'], 3)}: " if cost["ops"] else ""
    return f"{_VERBS[cost['kind']]}: {times(cost['count'])} x {ops}{cost['reason']}"


def distinct_fallbacks(program: Mapping[str, Any]) -> list[tuple[int, str, str, str]]:
    """Returns the count, op, reason and source line of each distinct fallback, commonest first."""
    counts = Counter[tuple[str, str, str]]()
    for fallback in program["fallbacks"]:
        kind = fallback["op"], fallback["reason"], fallback["source"] or ""
        counts[kind] += fallback.get("count", 1)
    return [(count, *kind) for kind, count in counts.most_common()]


def fallbacks_by_reason(programs: Iterable[Mapping[str, Any]]) -> dict[str, Counter[str]]:
    """Counts the ops that were left to Paddle for each reason, the commonest reason first."""
    by_reason = defaultdict[str, Counter[str]](Counter)
    for program in programs:
        for count, op, reason, _ in distinct_fallbacks(program):
            by_reason[reason][op] += count
    return dict(sorted(by_reason.items(), key=lambda item: -item[1].total()))


def rate(kernel: Mapping[str, Any]) -> str:
    amount, per = (kernel["flops"], "GFLOP/s") if kernel["flops"] else (kernel["bytes"], "GB/s")
    return f"{amount / kernel['seconds'] / 1e9:.1f} {per}" if kernel["seconds"] else ""


def _current_folder() -> str:
    try:
        return str(Path.cwd())
    except OSError:  # the script has removed it
        return ""

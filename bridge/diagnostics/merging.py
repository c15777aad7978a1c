"""Merges the like parts of a report, so that the page lists each once, the slowest first."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from . import wording

Data: TypeAlias = Mapping[str, Any]
Item = TypeVar("Item")


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    """Groups the items by their keys, and drops those whose key is None."""
    groups = defaultdict[Any, list[Item]](list)
    for item in items:
        groups[key(item)].append(item)
    groups.pop(None, None)
    return groups


def seconds_of(segment: Data) -> float:
    """Returns the time of one run, or 0 if its kernels were not timed."""
    return float(sum(kernel.get("seconds", 0) for kernel in segment["kernels"]))


def slowest_segments(program: Data) -> list[tuple[int, Data]]:
    """Returns the segments with their numbers, by the time of all their runs."""
    numbered = enumerate(program["segments"], 1)
    return sorted(numbered, key=lambda pair: -pair[1]["runs"] * seconds_of(pair[1]))


def like_programs(programs: Sequence[Data]) -> list[list[Data]]:
    """Groups the programs that have the same ops. In each group, the one that ran most is first."""

    def ops_of(program: Data) -> Hashable:
        segments = tuple(tuple(segment["ops"]) for segment in program["segments"])
        return program["entry_point"], segments, tuple(wording.distinct_fallbacks(program))

    def rank(program: Data) -> tuple[float, int]:
        segments = program["segments"]
        return sum(s["runs"] * seconds_of(s) for s in segments), sum(s["runs"] for s in segments)

    groups = (sorted(like, key=rank, reverse=True) for like in grouped(programs, ops_of).values())
    return sorted(groups, key=lambda like: -sum(rank(program)[0] for program in like))


def like_kernels(segment: Data) -> list[Data]:
    """Sums the kernels that do the same work for the same ops, as in a model's repeated layers."""

    def work_of(kernel: Data) -> Hashable:
        name = kernel["kernel"], kernel["implementation"]
        return name, wording.tally(kernel["ops"]), kernel.get("flops"), kernel.get("bytes")

    return _slowest_first(grouped(((k, 1) for k in segment["kernels"]), lambda p: work_of(p[0])))


def kinds_of_kernel(programs: Iterable[Data]) -> list[Data]:
    """Sums the timed kernels by name, over all runs of all segments."""
    segments = (segment for program in programs for segment in program["segments"])
    timed = ((k, s["runs"]) for s in segments for k in s["kernels"] if k.get("seconds"))
    return _slowest_first(grouped(timed, lambda pair: pair[0]["kernel"]))


def _slowest_first(groups: Mapping[Any, Sequence[tuple[Data, int]]]) -> list[Data]:
    """Sums each group of kernels, given how often each one counts."""
    sums = [
        {**like[0][0], "count": len(like)}
        | {
            n: sum((k.get(n) or 0) * runs for k, runs in like)
            for n in ("seconds", "flops", "bytes")
        }
        for like in groups.values()
    ]
    return sorted(sums, key=lambda kernel: -kernel["seconds"])

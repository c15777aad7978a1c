"""Prints the report as tables in a terminal."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from rich import box, filesize
from rich.console import Console
from rich.table import Table

from . import wording


def console() -> Console:
    """Returns a console that prints a model's names literally, never as markup."""
    return Console(markup=False, emoji=False, highlight=False)


def table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_header=any(columns := list(columns)))
    for column in columns:
        result.add_column(column, overflow="fold")
    for row in rows:
        result.add_row(*map(str, row))
    return result


def show_facts(facts: Mapping[str, str]) -> None:
    console().print(table(["", ""], facts.items()))


def show(programs: Iterable[Mapping[str, Any]]) -> None:
    out = console()
    for program in programs:
        headline = "{entry_point}: {ops_offloaded} of {ops_total} ops offloaded"
        out.print(headline.format(**program), style="bold")
        for number, segment in enumerate(program["segments"], 1):
            out.print(
                f"Segment {number}: {len(segment['ops'])} op(s) in {len(segment['kernels'])} "
                f"kernel(s), {filesize.decimal(segment['arena_bytes'])} of working memory",
                style="blue",
            )
            out.print(table(["Count", "Kernel", "Paddle ops in each"], _kinds_of_kernel(segment)))
        if fallbacks := wording.distinct_fallbacks(program):
            out.print("Left to Paddle", style="yellow")
            out.print(table(["Count", "Op", "Reason", "Source"], fallbacks))


def _kinds_of_kernel(segment: Mapping[str, Any]) -> list[tuple[int, str, str]]:
    counts = Counter(
        (f"{kernel['kernel']} {kernel['implementation']}", wording.tally(kernel["ops"]))
        for kernel in segment["kernels"]
    )
    return [(count, *kind) for kind, count in counts.items()]

"""The summary is the one screen of text that `FLAGS_bridge_report=1` prints."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from rich.cells import cell_len, set_cell_size

from . import advice, costs, wording

LINES, COLUMNS = 30, 100
BAR = 50  # columns for all of a step
OTHER_STEPS = 2  # at most so many are listed
NOTABLE = 0.01  # a cost below this share of a step is listed only if the user can avoid it

_INDENT = " " * 18

Data: TypeAlias = Mapping[str, Any]


def summary(report: Data) -> str:
    """Returns at most `LINES` lines of at most `COLUMNS` columns."""
    head, tail = ["Paddle Bridge: this report has no times"], []
    programs, found, title = report["programs"], [], ""
    if time := report.get("time"):
        head, found = [*_time_of(time)], _worth_listing(time["steps"])
        title = f"What costs most in a {wording.unit(time['steps'][0])}:"
        tail = _recompilations(time["recompilations"])
        # Outside its steps, dygraph's fallbacks are those of initialising weights and the like.
        programs = [program for program in programs if "flushes" not in program]
    sections = {
        title: [
            _in_full(cost, wording.percent(cost["seconds"], s["seconds"])) for cost, s in found
        ],
        "Also left to Paddle:": [*_other_fallbacks(programs, [cost for cost, _ in found])],
    }
    tail += ["", *_coverage(report)]
    lines = [*head, ""]
    for title, blocks in sections.items():
        lines += _fitting(title, blocks, LINES - len(lines) - len(tail))
    lines += tail[1:] if lines[-1] == tail[0] == "" else tail
    return "\n".join(map(_cut, lines))


def _time_of(time: Data) -> Iterator[str]:
    step, *others = time["steps"]
    yield f"Paddle Bridge: {wording.headline(step)} {wording.sample(step)}"
    if definition := wording.definition(step):
        yield _cut_in_the_middle(f"A {wording.unit(step)} is {definition}.")
    for key, name, seconds in wording.shown_shares(step):
        bar = "#" * round(BAR * seconds / (step["seconds"] or 1))
        if key == "engine" and step["background_seconds"]:
            beside = f" (and {wording.duration(step['background_seconds'])} beside Python)"
            bar = bar[: COLUMNS - 37 - len(beside)] + beside
        share = wording.percent(seconds, step["seconds"])
        yield f"  {name:17}{wording.duration(seconds):>10} {share:>5}  {bar}"
    yield advice.for_step(step, time)
    if left_out := wording.left_out(step):
        yield from textwrap.wrap(f"Left out: {'; '.join(left_out)}.", COLUMNS)
    for other in others[:OTHER_STEPS]:
        engine = wording.percent(other["shares"]["engine"], other["seconds"])
        took = f"{other['count']:,} x {wording.duration(other['seconds'])}, {engine} in the engine"
        yield _cut(f"Also {took}: {wording.definition(other)}")
    yield f"Whole run: {wording.whole_run(time)}."


def _worth_listing(steps: Sequence[Data]) -> list[tuple[Data, Data]]:
    """Returns each cost that is notable or avoidable, with its step, the costliest first."""

    def is_avoidable(cost: Data) -> bool:
        is_fallback = cost["kind"] == "fallback"
        return cost["kind"] == "flush" or (is_fallback and costs.is_about_the_op(cost["reason"]))

    found = (
        (cost, step)
        for step in steps
        for cost in step["costs"]
        if cost["seconds"] >= NOTABLE * step["seconds"] or is_avoidable(cost)
    )
    return sorted(found, key=lambda pair: -pair[0]["seconds"] * pair[1]["count"])


def _recompilations(found: Sequence[Data]) -> list[str]:
    if not found:
        return []
    which = f"the costliest of {len(found)} causes" if found[1:] else "the only cause"
    return [f"Compiled again in the whole run ({which}):", *_in_full(found[0], "")]


def _in_full(cost: Data, share: str) -> list[str]:
    lines = textwrap.wrap(
        wording.finding(cost),
        COLUMNS,
        initial_indent=_lead(cost, share),
        subsequent_indent=_INDENT,
        max_lines=3,
        placeholder="...",
    )
    if cost["sources"]:
        first, *others = cost["sources"]
        more = f" and {wording.counted(len(others), 'more line')}" if others else ""
        where = _cut_in_the_middle(_INDENT + wording.place(first) + more, keep=len(_INDENT))
        code = wording.code_at(first)
        lines.append(f"{where}: {code}" if code and cell_len(where) < COLUMNS - 15 else where)
    return [*lines, _INDENT + advice.for_cost(cost)]


def _lead(cost: Data, share: str) -> str:
    return f"{wording.duration(cost['seconds']):>11} {share:>4}  "


def _other_fallbacks(programs: Sequence[Data], listed: Sequence[Data]) -> Iterator[list[str]]:
    """Yields a line for each lasting reason, with those of its ops that no listed cost has."""
    for reason, ops in wording.fallbacks_by_reason(programs).items():
        like = [cost for cost in listed if cost["reason"] == reason]
        if costs.is_about_the_op(reason):
            named = {op for cost in like for op in cost["ops"]}
            ops = Counter({op: n for op, n in ops.items() if op.rstrip("_") not in named})
        elif like or "handed back" not in reason:
            continue
        if ops:
            names = wording.some([op for op, _ in ops.most_common()], 4)
            yield [f"  {ops.total():,} x {names}: {reason}"]


def _coverage(report: Data) -> Iterator[str]:
    programs = report["programs"]
    segments = [segment for program in programs for segment in program["segments"]]
    entry_points = ", ".join(dict.fromkeys(program["entry_point"] for program in programs))
    threads = max((program["threads"] for program in programs), default=0)
    parts = [f"{report['ops_offloaded']:,} of {report['ops_total']:,} ops offloaded"]
    if segments:
        parts += [wording.counted(len(segments), "segment"), wording.counted(threads, "thread")]
    yield ", ".join(parts) + (f" ({entry_points})" if programs else "")
    if kernels := Counter(k["kernel"] for segment in segments for k in segment["kernels"]):
        names = [f"{count} {kernel}" for kernel, count in kernels.most_common()]
        texts = (f"Kernels: {wording.some(names, n)}" for n in range(len(names), 0, -1))
        yield next((text for text in texts if len(text) <= COLUMNS), "")


def _fitting(title: str, blocks: Sequence[list[str]], room: int) -> list[str]:
    """Returns the title and as many of the blocks as there is room for, and counts the rest."""
    lines = [title]
    for number, block in enumerate(blocks, 1):
        if len(lines) + len(block) + (number < len(blocks)) > room:
            lines.append(f"  and {len(blocks) - number + 1} more in FLAGS_bridge_report=run.html")
            return lines if number > 1 else []
        lines += block
    return lines if blocks else []


def _cut(line: str) -> str:
    """Makes one line that fits of any text, which may hold a user's paths and code."""
    line = "".join(c if c.isprintable() else " " for c in line).rstrip()
    return line if cell_len(line) <= COLUMNS else set_cell_size(line, COLUMNS - 3) + "..."


def _cut_in_the_middle(line: str, keep: int = 40) -> str:
    """Shortens a line that ends in a path, whose end says most."""
    if cell_len(line) <= COLUMNS:
        return line
    start = set_cell_size(line, keep) + "..."
    return start + set_cell_size(line[::-1], COLUMNS - cell_len(start))[::-1]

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
NOTABLE = 0.01  # a cost below this share of a step gets advice only if it is the largest

_INDENT = " " * 18

Data: TypeAlias = Mapping[str, Any]


def summary(report: Data) -> str:
    """Returns at most `LINES` lines of at most `COLUMNS` columns."""
    head, tail = ["Paddle Bridge: this report has no times"], []
    sections: list[tuple[str, list[list[str]]]] = []
    listed: set[str] = set()
    if time := report.get("time"):
        head = [*_time_of(time)]
        found = sorted(
            ((cost, step) for step in time["steps"] for cost in step["costs"]),
            key=lambda pair: -pair[0]["seconds"] * pair[1]["count"],
        )
        listed = {cost["reason"] for cost, _ in found}
        title = f"What costs most in a {wording.unit(time['steps'][0])}:"
        sections.append((title, [_cost(*pair, is_largest=pair is found[0]) for pair in found]))
        for cost in time["recompilations"][:1]:
            tail += ["The costliest recompilation in the whole run:", *_in_full(cost, "")]
    sections.append(("Elsewhere in the run:", [*_other_fallbacks(report["programs"], listed)]))
    tail += ["", *_coverage(report)]
    lines = [*head, ""]
    for title, blocks in sections:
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
    yield advice.for_step(step, time["unrecorded_by"])
    if left_out := wording.left_out(step):
        yield f"Left out: {'; '.join(left_out)}."
    for other in others[:OTHER_STEPS]:
        engine = wording.percent(other["shares"]["engine"], other["seconds"])
        took = f"{other['count']:,} x {wording.duration(other['seconds'])}, {engine} in the engine"
        yield _cut(f"Also {took}: {wording.definition(other)}")
    yield f"Whole run: {wording.whole_run(time)}."


def _cost(cost: Data, step: Data, is_largest: bool) -> list[str]:
    share = wording.percent(cost["seconds"], step["seconds"])
    is_avoidable = cost["kind"] == "flush" or (
        cost["kind"] == "fallback" and costs.is_about_the_op(cost["reason"])
    )
    if cost["seconds"] >= NOTABLE * step["seconds"] or (is_largest and is_avoidable):
        return _in_full(cost, share)
    return _in_full(cost, share)[:-1] if is_avoidable else []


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


def _other_fallbacks(programs: Sequence[Data], listed: set[str]) -> Iterator[list[str]]:
    for reason, ops in wording.fallbacks_by_reason(programs).items():
        lasts = costs.is_about_the_op(reason) and "has a new value" not in reason
        if reason not in listed and (lasts or "handed back" in reason):
            names = wording.some([op for op, _ in ops.most_common()], 4)
            yield [f"  left to Paddle: {ops.total():,} x {names}: {reason}"]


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
    blocks, lines = list(filter(None, blocks)), [title]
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

"""Prints a benchmark's progress and its result for people."""

import contextlib
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from paddle_bridge.diagnostics import terminal

_VERDICTS = {
    "agree": "The losses agree {}.",
    "drift": "The losses agree at first, and then drift, as rounding can make them: {}.",
    "differ": "The losses DIFFER: {}.",
    "not finite": "The losses do NOT agree, as they are not finite: {}.",
    "none": "No losses were compared: {}.",
}
_NO_ONEDNN = "without oneDNN"


@contextlib.contextmanager
def progress(title: str, *, counts: bool) -> Iterator[Callable[[int], None]]:
    """Announces a run on stderr, and yields a function that shows its steps on a terminal."""
    counts = counts and sys.stderr.isatty()

    def show(text: str) -> None:
        if counts:
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    print(title, file=sys.stderr, flush=True)
    try:
        yield lambda steps: show(f"  step {steps}")
    finally:
        show("")


def show_script(result: Mapping[str, Any]) -> None:
    stock, bridge = result["stock"], result["bridge"]

    def both(key: str, style: str) -> list[str]:
        return [_figure(side[key], style) for side in (stock, bridge)]

    steady = [_figure(result[key], "{:,.2f} ms") for key in ("stock_ms", "bridge_ms")]
    rows = [
        ["Steady step", *steady, _figure(result["speedup"], "{:.2f}x")],
        ["Start-up and first step", *both("start_up_seconds", "{:.1f} s"), ""],
        ["Compiling", "", _figure(result["compile_seconds"], "{:.1f} s"), ""],
        ["Whole run", *both("seconds", "{:.1f} s"), _figure(result["whole_speedup"], "{:.2f}x")],
        ["Steps", *both("steps", "{:,}"), ""],
        ["Threads", *both("threads", "{}"), ""],
    ]
    if stock["losses"] or bridge["losses"]:
        last = (f"{float(s['losses'][-1]):.6g}" if s["losses"] else "-" for s in (stock, bridge))
        rows.append(["Last loss", *last, ""])
    if stock["steps"] or bridge["steps"] or not (stock["failure"] and bridge["failure"]):
        columns = ["", "Stock Paddle", "With the bridge", "Speed-up"]
        terminal.console().print(terminal.table(columns, rows))
        print(_VERDICTS[result["agreement"]["verdict"]].format(result["agreement"]["explanation"]))
    if bridge["engine_runs"]:
        print(
            f"The engine ran {bridge['engine_runs']:,} time(s), for {result['ops_offloaded']:,} of "
            f"{result['ops_total']:,} ops."
        )
    for note in result["notes"]:
        print(note)
    if stock["failure"] and stock["failure"] == bridge["failure"]:
        return _show_failure("Without the bridge and with it, the script", stock["failure"])
    for side in ("stock", "bridge"):
        if failure := result[side]["failure"]:
            subject = f"{'WITH' if side == 'bridge' else 'WITHOUT'} the bridge, the script"
            _show_failure(subject, failure)


def show_model(result: Mapping[str, Any]) -> None:
    for failure in result["failures"]:
        config = "with its default settings" if failure["baseline"] == "default" else _NO_ONEDNN
        subjects = {"stock": f"Stock Paddle, {config},", "bridge": "With the bridge, the model"}
        _show_failure(subjects.get(failure["side"], "Reading the model"), failure)
    if result["bridge_ms"] is None:
        return
    stock = f"Stock Paddle, {_NO_ONEDNN}" if result["baseline"] == _NO_ONEDNN else "Stock Paddle"
    facts = {
        stock: _figure(result["stock_ms"], "{:.3f} ms"),
        "With the bridge": _figure(result["bridge_ms"], "{:.3f} ms"),
        "Speed-up": _figure(result["speedup"], f"{{:.2f}}x on {result['threads']} thread(s)"),
        "Ops offloaded": "{ops_offloaded} of {ops_total}".format(**result),
        "Outputs": _outputs(result),
    }
    terminal.show_facts(facts)
    if reason := result["handed_back"]:
        print(f"Both sides are Paddle's own Predictor, because {reason}.")
        if result["failures"]:
            print("So with the bridge, too, it needs config.disable_onednn().")


def _outputs(result: Mapping[str, Any]) -> str:
    if result["mismatch"]:
        return f"DIFFER: {result['mismatch']}"
    if result["stock_ms"] is None:
        return "not compared"
    return "hold NaN on both sides, for the made-up inputs" if result["has_nan"] else "agree"


def _show_failure(subject: str, failure: Mapping[str, str]) -> None:
    print(f"\n{subject} {failure['cause']}{':' if failure['output'] else '.'}")
    print(textwrap.indent(failure["output"], "    "))


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else style.format(value)

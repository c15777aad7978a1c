"""Prints a benchmark's progress and its result for people."""

import contextlib
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from paddle_bridge.diagnostics import terminal

_VERDICTS = {
    "agree": "The losses agree {}.",
    "drift": "The losses {}.",
    "unclear": "It is UNCLEAR whether the losses agree: {}.",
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
    if common := min(len(stock["losses"]), len(bridge["losses"])):
        for title, i in (("First loss", 0), ("Last loss", common - 1)):
            rows.append([title, *(f"{float(s['losses'][i]):.6g}" for s in (stock, bridge)), ""])
    if stock["steps"] or bridge["steps"] or not (stock["failure"] and bridge["failure"]):
        columns = ["", "Stock Paddle", "With the bridge", "Speed-up"]
        terminal.console().print(terminal.table(columns, rows))
        _say(_VERDICTS[result["agreement"]["verdict"]].format(result["agreement"]["explanation"]))
    if bridge["engine_runs"]:
        _say("The engine ran {ops_offloaded:,} of {ops_total:,} ops.".format(**result))
    for note in result["notes"]:
        _say(note)
    if stock["failure"] and stock["failure"] == bridge["failure"]:
        return _show_failure("Without the bridge and with it, the script", stock["failure"])
    for side in ("stock", "bridge"):
        if failure := result[side]["failure"]:
            subject = f"{'WITH' if side == 'bridge' else 'WITHOUT'} the bridge, the script"
            _show_failure(subject, failure)


def show_model(result: Mapping[str, Any]) -> None:
    shown = set[str]()
    for failure in result["failures"]:
        config = "with its default settings" if failure["baseline"] == "default" else _NO_ONEDNN
        subjects = {"stock": f"Stock Paddle, {config},", "bridge": "With the bridge, the model"}
        again = {"output": "The same error."} if failure["output"] in shown - {""} else {}
        _show_failure(subjects.get(failure["side"], "Reading the model"), failure | again)
        shown.add(failure["output"])
    if result["bridge_ms"] is None:
        if result["baseline"] == "none":
            _say("\nNeither side can run the model, so check the shapes of its inputs (--shape).")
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
        _say(f"Both sides are Paddle's own Predictor, because {reason}.")
        if result["failures"]:
            _say("So with the bridge, too, it needs config.disable_onednn().")


def _outputs(result: Mapping[str, Any]) -> str:
    if result["mismatch"]:
        return f"DIFFER: {result['mismatch']}"
    if result["stock_ms"] is None:
        return "not compared, as stock Paddle has none"
    if result["handed_back"]:
        return "not compared, as the engine computed none"
    if not result["values_compared"]:
        return "not compared, as the made-up inputs leave them empty or NaN"
    return "agree, with NaN in the same places" if result["has_nan"] else "agree"


def _show_failure(subject: str, failure: Mapping[str, str]) -> None:
    print(f"\n{subject} {failure['cause']}{':' if failure['output'] else '.'}")
    if failure["output"]:
        print(textwrap.indent(failure["output"], "    "))


def _say(text: str) -> None:
    """Prints a paragraph, which is wrapped on a terminal and is one line in a pipe."""
    terminal.console().print(text, soft_wrap=not sys.stdout.isatty())


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else style.format(value)

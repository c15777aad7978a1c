"""Runs a training script without and with the bridge, and compares the two runs."""

import enum
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from paddle_bridge import flags

from .losses import Agreement, judge
from .runs import Limits, Run, run_script

WARM_UP = 4  # steps, within which dygraph has normally compiled
BLOCKS = 5
SLIGHT_DRIFT = 0.01  # is not worth a user's checking


class Status(enum.IntEnum):
    """Lists the exit statuses. Click takes 2 for a mistake in the command line."""

    AGREE = 0
    DIFFER = 1
    FAILED = 3
    INCONCLUSIVE = 4


def compare(arguments: Sequence[str], limits: Limits, *, echo: bool) -> dict[str, Any]:
    """Runs `python` twice with these arguments, and returns the comparison, for JSON."""
    stock = run_script(arguments, limits, is_stock=True, echo=echo)
    bridge = run_script(arguments, _limits_after(stock, limits), is_stock=False, echo=echo)
    return comparison(stock, bridge)


def comparison(stock: Run, bridge: Run) -> dict[str, Any]:
    agreement = _agreement(stock, bridge)
    stock_ms, bridge_ms = _steady_ms(stock, bridge)
    are_alike = stock.steps == bridge.steps and not (stock.failure or bridge.failure)
    problems = list(_problems(stock, bridge, agreement))
    return {
        "status": _status(problems),
        "stock_ms": stock_ms,
        "bridge_ms": bridge_ms,
        "speedup": stock_ms / bridge_ms if stock_ms and bridge_ms else None,
        "whole_speedup": stock.seconds / bridge.seconds if are_alike else None,
        "agreement": agreement._asdict(),
        "compile_seconds": bridge.total.get("compile_seconds", 0.0),
        **{key: bridge.total.get(key, 0) for key in ("ops_offloaded", "ops_total")},
        "stock": _described(stock),
        "bridge": _described(bridge),
        "notes": [*(text for _, text in problems if text), *_remarks(stock, bridge, agreement)],
    }


def _agreement(stock: Run, bridge: Run) -> Agreement:
    """Judges the losses, if one run had them from Paddle and the other from the engine."""
    if stock.total.get("engine_runs"):
        return Agreement("none", "the first run is NOT stock Paddle, as the engine ran in it too")
    if bridge.total.get("keeps_paddles_results"):
        check = "FLAGS_bridge_check compares and slows each step, and then keeps Paddle's results"
        return Agreement("none", check)
    if stock.losses and bridge.losses and not bridge.trained_in_the_engine:
        return Agreement("none", "the engine did not run the steps, so both runs are Paddle's")
    is_narrow = stock.has_halves or flags.current().precision != "fp32"
    return judge(stock.losses, bridge.losses, is_narrow=is_narrow)


def _limits_after(stock: Run, limits: Limits) -> Limits:
    """Gives the bridge as many steps as stock Paddle took, or room to show that it takes more."""
    if not stock.steps:
        return limits
    steps = stock.steps if stock.was_stopped else 2 * stock.steps + 10
    return limits._replace(steps=min(steps, limits.steps or steps), seconds=None)


def _steady_ms(stock: Run, bridge: Run) -> Sequence[float | None]:
    """Times the later half of the steps, and the same ones in each run unless one has too few.

    The median of a few blocks' means leaves out a checkpoint or a late compilation, and keeps steps
    that take turns, as a GAN's do.
    """
    last = min((run.steps for run in (stock, bridge) if run.steps > WARM_UP), default=0)
    first = max(WARM_UP, last // 2)
    edges = sorted({first + (last - first) * i // BLOCKS for i in range(BLOCKS + 1)})
    # If a trace holds several steps, only the end of the script shows that all of them have run.
    steps, engine_runs = _lately(bridge, "engine_runs")
    is_lumpy = bridge.defers_work and engine_runs < max(len(steps), 1)

    def seconds(run: Run) -> float:
        ends = [0.0, *run.step_ends]
        if is_lumpy:
            return ((run.finished or run.seconds) - ends[first]) / (run.steps - first)
        blocks = itertools.pairwise(edges)
        return statistics.median((ends[b] - ends[a]) / (b - a) for a, b in blocks)

    return [1e3 * seconds(run) if run.steps > WARM_UP else None for run in (stock, bridge)]


def _lately(run: Run, count: str) -> tuple[range, float]:
    """Returns the later half of the sampled steps, and how much a count of the engine's grew."""
    if run.steps <= WARM_UP:
        return range(0), 0
    last = max(run.engine)
    first = max(step for step in run.engine if step <= max(WARM_UP, last // 2))
    return range(first, last), run.engine[last].get(count, 0) - run.engine[first].get(count, 0)


def _problems(stock: Run, bridge: Run, agreement: Agreement) -> Iterator[tuple[Status, str]]:
    """Yields each reason why the runs do not show agreement, and a sentence if it needs one."""
    if stock.failure or bridge.failure:
        yield Status.FAILED, ""
    elif stock.steps != bridge.steps:
        counts = f"{stock.steps} steps without the bridge and {bridge.steps} with it"
        yield Status.DIFFER, f"The script took {counts}. Only those in common are compared."
    elif len(_all_losses(stock)) != len(_all_losses(bridge)):
        counts = f"{len(_all_losses(stock))} losses without the bridge"
        yield Status.DIFFER, f"The script computed {counts} and {len(_all_losses(bridge))} with it."

    if agreement.verdict in ("none", "unclear"):
        yield Status.INCONCLUSIVE, ""
    elif agreement.verdict in ("differ", "not finite"):
        yield Status.DIFFER, ""


def _status(problems: Sequence[tuple[Status, str]]) -> Status:
    found = {status for status, _ in problems}
    gravest_first = (Status.FAILED, Status.DIFFER, Status.INCONCLUSIVE)
    return next((status for status in gravest_first if status in found), Status.AGREE)


def _remarks(stock: Run, bridge: Run, agreement: Agreement) -> Iterator[str]:
    if parting := agreement.parting_step:
        is_before_the_engine = not bridge.engine.get(parting, bridge.total).get("engine_runs")
        if parting == 1 or (is_before_the_engine and not bridge.defers_work):
            yield (
                "They differ from the start, so check that the script is repeatable: it may seed "
                "from the clock, or resume from what the first run saved."
            )
        if agreement.verdict != "drift" or (agreement.largest_difference or 0) > SLIGHT_DRIFT:
            yield "To tell rounding from a fault, FLAGS_bridge_check=1 compares each step alone."
    if not (stock.steps or bridge.steps or stock.failure or bridge.failure):
        yield "A step is an optimizer's update, or a backward pass if there is no optimizer."
    elif not (bridge.trained_in_the_engine or bridge.failure):
        yield "To see why the engine did not run, add FLAGS_bridge_report=1 and --show-output."
    elif stock.steps and stock.omp_threads == 1 < (threads := bridge.total.get("threads", 0)):
        yield f"Stock Paddle defaults to one thread. OMP_NUM_THREADS={threads} gives it as many."
    if stock.was_stopped:
        yield f"The script was stopped after {stock.steps} steps. --steps or --seconds sets that."
    if stock.was_overruled or bridge.was_overruled:
        yield "The script sets the bridge's switch itself, which was overruled."
    if 0 < bridge.steps <= WARM_UP:
        yield f"A steady step can be timed only after the first {WARM_UP}, which include compiling."
    elif 0 < bridge.steps < 2 * BLOCKS:
        yield f"Only {bridge.steps - WARM_UP} step(s) were timed, so the steady step is rough."
    steps, compiling = _lately(bridge, "compile_seconds")
    if compiling > 0.1 * sum(bridge.step_ends[i] - bridge.step_ends[i - 1] for i in steps):
        yield f"The bridge still compiled after step {steps.start}, so a longer run may gain more."
    yield from bridge.warnings


def _all_losses(run: Run) -> list[float]:
    return [loss for step in sorted(run.losses) for loss in run.losses[step]]


def _described(run: Run) -> dict[str, Any]:
    return {
        "steps": run.steps,
        "stopped": run.was_stopped,
        "start_up_seconds": run.step_ends[0] if run.steps else None,
        "seconds": run.seconds,
        "threads": run.total.get("threads") or run.omp_threads,
        "engine_runs": run.total.get("engine_runs", 0),
        "failure": run.failure and run.failure._asdict(),
        "losses": [loss if math.isfinite(loss) else str(loss) for loss in _all_losses(run)],
    }

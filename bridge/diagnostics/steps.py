"""Finds the script's steps among the laps, and works out where a steady one's time goes."""

import statistics
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from . import costs, laps, ledger
from .laps import Lap, Site
from .ledger import Charge, Label, Share

CALLS = "Executor.run", "Predictor.run"  # these are steps in themselves, and the others end one
PAUSE = 3  # a training step this many times as long as the median has evaluated or saved too

_WAITS = "waiting", "interpreter"  # for another thread, which charges the same time


class _Step(NamedTuple):
    seconds: float
    in_python: float
    before: float
    own: list[Charge]
    background: list[Charge]

    @staticmethod
    def of(lap: Lap, labels: Sequence[Label]) -> "_Step":
        books: tuple[list[Charge], list[Charge]] = [], []
        for number, is_background, calls, nanoseconds in laps.CHANGE.iter_unpack(lap.changes):
            books[is_background].append(Charge(labels[number], calls, nanoseconds / 1e9))
        return _Step(
            lap.nanoseconds / 1e9, lap.in_python / 1e9, lap.before / 1e9, *_delegated(*books)
        )

    @property
    def compiles(self) -> bool:
        return self.spent(Share.COMPILING) > self.seconds / 100

    def spent(self, share: Share) -> float:
        return _sum(self.own, share)


def time_report() -> dict[str, Any]:
    """Returns the report's `time`. See docs/formats.md."""
    assert laps.whole_run
    kept = [(site, site.early[:], [*site.latest]) for site in list(laps.SITES.values())]
    whole, started = laps.whole_run.so_far(), laps.whole_run.started
    # This comes last, so that it has every account that those laps name.
    totals = ledger.totals(since=laps.whole_run.charged_before)
    labels = [charge.label for charge in totals]
    # All sites in a training loop leave out its pauses, or they would seem to time different work.
    trains = any(site.kind == "optimizer" for site, _, _ in kept)

    def described(site: Site, early: Sequence[Lap], latest: Sequence[Lap]) -> dict[str, Any]:
        first, last = ([_Step.of(lap, labels) for lap in some] for some in (early, latest))
        return _describe(site, first, last, trains) | {"start_up_seconds": site.reached - started}

    steps = _chosen([described(*each) for each in kept if each[1]])
    busy = [charge for charge in totals if charge.label.op not in _WAITS]
    return {
        "seconds": time.monotonic() - started,
        "shares": {s.name.lower(): _sum(busy, s) for s in Share if s is not Share.PYTHON},
        "steps": steps or [described(whole, whole.early, ())],
        "unrecorded_by": ledger.unrecorded_by(),
        "recompilations": costs.recompilations(totals),
    }


def work(step: dict[str, Any]) -> float:
    """Estimates the time that all steps of one kind have spent on the model."""
    shares = step["shares"]
    return float(step["count"] * (shares["engine"] + shares["paddle"] + shares["compiling"]))


def _chosen(candidates: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Picks the kinds of step that describe the script, the chief one first.

    The sites in one loop time the same work, so one stands for all. An optimizer's is best.
    """
    calls = [step for step in candidates if step["kind"] in CALLS]
    trained = [step for step in candidates if step["kind"] == "optimizer"]
    others = [step for step in candidates if step["kind"] not in (*CALLS, "optimizer")]
    chosen = _outermost(trained) + calls
    covered = sum(map(work, chosen))
    chosen += [step for step in _outermost(others) if work(step) > 1.5 * covered]
    chosen = [step for step in chosen if not _is_start_up(step)]
    chosen.sort(key=work, reverse=True)
    return [step for step in chosen if work(step) >= work(chosen[0]) / 100]


def _is_start_up(step: dict[str, Any]) -> bool:
    """Says whether a call is that of a startup program, which has no segment and no fallback."""
    reasons = {cost["reason"] for cost in step["costs"] if cost["kind"] == "fallback"}
    is_untouched = not step["shares"]["engine"] and reasons <= {costs.AROUND_THE_ENGINE}
    return step["kind"] == "Executor.run" and is_untouched


def _outermost(steps: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the longest of those steps that cover most of the work and recur, if there is one."""
    most = max(map(work, steps), default=0)
    covering = [step for step in steps if work(step) >= most / 2]
    recurring = [step for step in covering if step["count"] > 3]
    if recurring:
        # Paddle reads a tensor in each `to_static` call, where the user sees no read.
        return [min(recurring, key=lambda step: (step["count"], step["kind"] == "read"))]
    return sorted(covering, key=lambda step: -step["count"])[:1]


def _describe(site: Site, early: list[_Step], latest: list[_Step], trains: bool) -> dict[str, Any]:
    is_call, total = site.kind in CALLS, len(early) + len(latest)
    compiled = (n for n, step in enumerate(early, 1) if step.compiles)
    # A script that never stops compiling is judged by its last quarter.
    warm_up = min(max(compiled, default=int(is_call)), total - max(total // 4, 1))
    rest = latest if len(latest) == laps.LATEST_LAPS else early[warm_up:] + latest
    steady, pauses = _without_pauses(rest, is_training=trains and not is_call)

    own = _mean([step.own for step in steady])
    background = _mean([step.background for step in steady])
    seconds = statistics.fmean(step.seconds for step in steady)
    shares = {share.name.lower(): _sum(own, share) for share in Share}
    unspent = max(seconds - sum(shares.values()), 0)
    shares["python"] = min(max(statistics.fmean(step.in_python for step in steady), 0), unspent)
    shares["waiting"] = unspent - shares["python"]
    described = {
        "kind": site.kind,
        "source": site.line or None,
        "model": site.model or None,
        "count": site.count + (not is_call and site.kind != "run"),
        "measured": len(steady),
        "seconds": seconds,
        "shares": shares,
        "background_seconds": sum(charge.seconds for charge in background),
        "between_seconds": statistics.median(step.before for step in steady) if is_call else None,
        "warm_up": _tally(early[:warm_up]),
        "pauses": _tally(pauses),
    }
    return described | costs.of_step(own, site.line)


def _without_pauses(steps: list[_Step], is_training: bool) -> tuple[list[_Step], list[_Step]]:
    """Sets apart the odd step that compiles or takes far longer, as long as such steps are rare."""
    # A loader that stalls now and then is a part of why the steps are slow.
    lengths = [step.seconds - step.spent(Share.DATA) for step in steps]
    longest = PAUSE * statistics.median(lengths) if is_training else float("inf")
    parts: tuple[list[_Step], list[_Step]] = [], []
    for step, length in zip(steps, lengths, strict=True):
        parts[length > longest or step.compiles].append(step)
    return parts if parts[0] and len(parts[1]) <= max(len(steps) / 10, 1) else (steps, [])


def _delegated(own: list[Charge], others: list[Charge]) -> tuple[list[Charge], list[Charge]]:
    """Replaces the wait for the interpreter's threads by the ops that they ran meanwhile.

    Returns the thread's charges, and then what really ran beside it.
    """
    chunks = [charge for charge in others if charge.label.op == "chunk"]
    ops = [charge for charge in others if charge.label.op != "chunk"]
    waited = sum(charge.seconds for charge in own if charge.label.op == "interpreter")
    ran = sum(charge.seconds for charge in ops)
    if not (moved := min(waited, ran)):
        return own, chunks
    left = 1 - moved / waited
    own = [c._replace(seconds=c.seconds * left) if c.label.op == "interpreter" else c for c in own]
    return own + [charge._replace(seconds=charge.seconds * moved / ran) for charge in ops], chunks


def _mean(books: Sequence[list[Charge]]) -> list[Charge]:
    steps = len(books)
    calls: Counter[Label] = Counter()
    seconds: dict[Label, float] = {}
    for book in books:
        for label, count, spent in book:
            calls[label] += int(count)
            seconds[label] = seconds.get(label, 0) + spent
    return [Charge(label, calls[label] / steps, seconds[label] / steps) for label in calls]


def _sum(charges: Iterable[Charge], share: Share) -> float:
    return sum((charge.seconds for charge in charges if charge.label.share is share), 0.0)


def _tally(steps: Sequence[_Step]) -> dict[str, float]:
    return {"count": len(steps), "seconds": sum((step.seconds for step in steps), 0.0)}

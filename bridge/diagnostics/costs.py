"""Merges the ledger's charges into fallbacks, flushes and recompilations, the costliest first."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from paddle_bridge.flags.deniable import forward_op

from .entries import PIR_NAMES, PROGRAMS, DygraphEntry
from .ledger import Charge, Share
from .merging import grouped

AROUND_THE_ENGINE = "Paddle's interpreter feeds, fetches and schedules the program"
MANY_PROGRAMS = 4  # so many from one line are hardly all different

_TOO_SHORT = "its trace has too little work"
_FORCED_BY = re.compile(r"(\w+) runs in Paddle")
# No script can do without these flushes.
_NATURAL = re.compile(r"an optimizer's step ends|a chunk runs|a loop starts again")
# These reasons hold for any op, so all ops that have one are a single cost.
_NOT_ABOUT_THE_OP = re.compile(
    r"its trace|its tensors are tiny|the first call of|handed back|call was declined|"
    r"the bridge failed|FLAGS_bridge_check|FLAGS_use_onednn|Paddle's interpreter"
)
_NO_OP = "replay", "flush"

Cost: TypeAlias = dict[str, Any]


def is_about_the_op(reason: str) -> bool:
    return not _NOT_ABOUT_THE_OP.search(reason)


def of_step(charges: Sequence[Charge], line: str) -> dict[str, list[Cost]]:
    """Returns a step's `costs` and `paddle_ops`. `line` is the one at which it ends."""
    explain = _explainer(line)
    charges = [explain(c) if c.label.share is Share.PADDLE else c for c in charges]
    ops = [c for c in charges if c.label.share is Share.PADDLE and c.label.op not in _NO_OP]
    # The flush that an op forces is a part of what the op costs.
    own_reasons = {c.label.op: c.label.reason for c in reversed(ops) if not c.label.flush}

    def cost_of(charge: Charge) -> tuple[str, str, str] | None:
        share, op, reason, flush, place = charge.label
        if share is Share.COMPILING:
            return "recompilation", _why_compiled(charge), place
        if op == "flush" or reason == _TOO_SHORT:
            if (forced := _FORCED_BY.fullmatch(flush)) and forced[1] in own_reasons:
                return _fallback(forced[1], own_reasons[forced[1]])
            if not (_NATURAL.match(flush) or place == line):
                return "flush", flush, place
        return _fallback(op, reason) if share is Share.PADDLE else None

    by_op = grouped(ops, lambda c: (c.label.op, c.label.reason, c.label.line))
    paddle_ops = [
        {"op": op, "reason": reason, "source": place or None, **_amounts(group, group)}
        for (op, reason, place), group in by_op.items()
    ]
    merged = [_merged(key[0], key[1], group) for key, group in grouped(charges, cost_of).items()]
    return {"costs": _ranked(merged), "paddle_ops": _ranked(paddle_ops)}


def recompilations(totals: Iterable[Charge]) -> list[Cost]:
    """Returns the compilations of the whole run that repeated an earlier one."""

    def cost_of(charge: Charge) -> tuple[str, str] | None:
        share, what, reason, _, place = charge.label
        is_repeated = reason or (what == "a program" and charge.calls >= MANY_PROGRAMS)
        is_compilation = share is Share.COMPILING and charge.calls
        return (_why_compiled(charge), place) if is_compilation and is_repeated else None

    groups = grouped(totals, cost_of).items()
    return _ranked(_merged("recompilation", reason, group) for (reason, _), group in groups)


def _why_compiled(charge: Charge) -> str:
    return charge.label.reason or f"{charge.label.op} is new"


def _fallback(op: str, reason: str) -> tuple[str, str, str]:
    return "fallback", reason, forward_op(op) if is_about_the_op(reason) else ""


def _explainer(steps_line: str) -> Callable[[Charge], Charge]:
    """Returns a function that gives an op of Paddle's the report's name and reason for it."""
    declined: dict[str, str] = {}
    reasons: dict[tuple[str, str | None], str] = {}  # by op and line, and by op alone
    for program in PROGRAMS:
        if isinstance(program, DygraphEntry):
            declined = program.declined
        for op, reason, source in program.fallbacks:
            place = re.match(r".*?:\d+(?=: )", source or "")
            reasons[op.rstrip("_"), place and place[0]] = reasons[op.rstrip("_"), None] = reason
    otherwise = reasons.get(("the whole program", None), AROUND_THE_ENGINE)

    def explain(charge: Charge) -> Charge:
        _, op, reason, _, line = charge.label
        op = re.sub(r"^(pd_op|onednn_op|pd_kernel)\.|_$|_instruction$", "", op)
        if reason == "declined":
            reason = declined.get(op, reason)
        if not reason:
            op = op if (op, None) in reasons else PIR_NAMES.get(op, op).rstrip("_")
            reason = reasons.get((op, line)) or reasons.get((op, None), otherwise)
        label = charge.label._replace(op=op, reason=reason, line=line or steps_line)
        return charge._replace(label=label)

    return explain


def _merged(kind: str, reason: str, charges: Sequence[Charge]) -> Cost:
    if kind == "fallback":
        counted = [c for c in charges if c.label.op not in _NO_OP and c.label.reason == reason]
    else:
        counted = [c for c in charges if kind != "flush" or c.label.op == "flush"]
    ops = _by_cost(counted, lambda c: c.label.op) if kind == "fallback" else []
    # A gradient's line is only that of `backward()`, so its forward op's is better.
    forward = [c for c in counted if forward_op(c.label.op) == c.label.op]
    lines = _by_cost(forward or counted, lambda c: c.label.line or None)
    return {"kind": kind, "reason": reason, "ops": ops, "sources": lines} | _amounts(
        counted, charges
    )


def _amounts(counted: Iterable[Charge], timed: Iterable[Charge]) -> dict[str, float]:
    return {"count": sum(c.calls for c in counted), "seconds": sum(c.seconds for c in timed)}


def _by_cost(charges: Iterable[Charge], key: Callable[[Charge], str | None]) -> list[str]:
    groups = grouped(charges, key)
    return sorted(groups, key=lambda name: -sum(charge.seconds for charge in groups[name]))


def _ranked(costs: Iterable[Cost]) -> list[Cost]:
    return sorted(costs, key=lambda cost: -cost["seconds"])

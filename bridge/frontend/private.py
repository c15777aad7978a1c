"""Results that only the implementation that made them can read, like an RNN's reserve."""

from __future__ import annotations

from collections.abc import Container, Sequence

from ..ops.registry import TRANSLATORS
from .records import OpRecord, Variable, variables


def separated(records: Sequence[OpRecord], offloaded: Container[OpRecord]) -> dict[OpRecord, str]:
    """The offloaded ops that would share such a result with Paddle, each with that as a reason."""
    makers: dict[Variable, tuple[OpRecord, str]] = {}
    reasons = {}
    for record in records:
        for maker, name in (makers[v.storage] for v in record.reads if v.storage in makers):
            if (maker in offloaded) != (record in offloaded):
                ours, theirs = (maker, record) if maker in offloaded else (record, maker)
                reasons[ours] = f"it shares its {name} with {theirs.name}, which Paddle runs"
        for name in TRANSLATORS[record.name].private if record.name in TRANSLATORS else ():
            makers.update((v.storage, (record, name)) for v in variables(record.outputs.get(name)))
    return reasons

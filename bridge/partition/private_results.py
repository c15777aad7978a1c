"""Results that only the implementation that made them can read, like an RNN's reserve."""

from __future__ import annotations

from collections.abc import Container, Sequence

from paddle_bridge.ops.registry import TRANSLATORS

from .records import OpRecord, Variable, variables


def private_results(records: Sequence[OpRecord]) -> dict[Variable, tuple[OpRecord, str]]:
    """Returns the storage of each such result, with the op that makes it and its name there."""
    return {
        variable.storage: (record, name)
        for record in records
        if record.name in TRANSLATORS
        for name in TRANSLATORS[record.name].private
        for variable in variables(record.outputs.get(name))
    }


def separated(records: Sequence[OpRecord], offloaded: Container[OpRecord]) -> dict[OpRecord, str]:
    """The offloaded ops that would share such a result with Paddle, each with that as a reason."""
    makers, reasons = private_results(records), {}
    for record in records:
        for maker, name in (makers[v.storage] for v in record.reads if v.storage in makers):
            if maker.position < record.position and (maker in offloaded) != (record in offloaded):
                ours, theirs = (maker, record) if maker in offloaded else (record, maker)
                reasons[ours] = f"it shares its {name} with {theirs.name}, which Paddle runs"
    return reasons

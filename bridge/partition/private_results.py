"""Finds private results, which only the implementation that made them can read.

An RNN's reserve is one, so its producer and its readers must all run in the engine or all in
Paddle.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from paddle_bridge.ops.registry import TRANSLATORS

from .records import OpRecord, Variable, variables


def private_results(records: Sequence[OpRecord]) -> dict[Variable, tuple[OpRecord, str]]:
    """Maps the storage of each private result to its producer and its output name."""
    return {
        variable.storage: (record, name)
        for record in records
        if record.name in TRANSLATORS
        for name in TRANSLATORS[record.name].private
        for variable in variables(record.outputs.get(name))
    }


def separated(records: Sequence[OpRecord], offloaded: Container[OpRecord]) -> dict[OpRecord, str]:
    """Returns the offloaded ops that would share a private result with Paddle, with reasons."""
    makers, reasons = private_results(records), {}
    for record in records:
        for maker, name in (makers[v.storage] for v in record.reads if v.storage in makers):
            if maker.position < record.position and (maker in offloaded) != (record in offloaded):
                ours, theirs = (maker, record) if maker in offloaded else (record, maker)
                reasons[ours] = f"it shares its {name} with {theirs.name}, which Paddle runs"
    return reasons

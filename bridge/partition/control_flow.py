"""Reads a `while` or an `if` with the blocks inside it, and finds what it really overwrites.

A routine treats tensors as values, whereas Paddle's control flow shares their memory. A loop that
overwrites its start value is modelled here, and any other conflict is declined.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from paddle_bridge.errors import Declined
from paddle_bridge.ops.registry import require

from .aliasing import CONFLICT, Aliases
from .bodies import LITERALS, SELECT, YIELD, Body, is_control_flow, overwritten_by, yielded
from .records import Block, OpRecord, Role, Variable


@dataclass
class Region:
    """A region is a loop's body or a branch."""

    block: Body
    arguments: list[Variable]
    results: list[Variable]  # a loop's first is its next condition
    captured: dict[Variable, Variable]  # from a storage outside to the one inside
    flows: dict[OpRecord, Flow]
    overwritten: set[Variable]  # the storages that its ops write in place


@dataclass
class Flow:
    """A flow is a `while` with its one region, or an `if` with its two."""

    condition: Variable
    starts: list[Variable]
    results: list[Variable]
    regions: list[Region]
    # A loop overwrites these start values, which others read. Each ends up as that loop variable.
    updated: list[int] = field(default_factory=list)


def read_flow(record: OpRecord, aliases: Aliases) -> Flow:
    """Reads the op's blocks, and narrows its record's outputs to what it writes.

    `aliases` are those of the op's own block. Raises Declined.
    """
    regions = [_read_region(read(), record, aliases) for read in record.bodies]
    operands = len(regions[0].arguments) + 1
    condition, *starts = _tensors([record.inputs[str(i)] for i in range(operands)])
    count = len(starts) if record.name == "while" else len(regions[0].results)
    flow = Flow(
        condition, starts, _tensors([record.outputs[str(i)] for i in range(count)]), regions
    )
    for i, start in enumerate(variable.storage for variable in starts):
        if start in aliases.overwritten[record] and aliases.is_seen_after(start, record.position):
            [body] = regions
            require(body.results[i + 1].storage is body.arguments[i], CONFLICT)
            flow.updated.append(i)

    written = {flow.starts[i].storage for i in flow.updated}
    written |= {out for r in regions for out, its in r.captured.items() if its in r.overwritten}
    outputs = [*flow.results, *(v for v in record.reads if v.storage in written)]
    record.outputs = {str(i): variable for i, variable in enumerate(outputs)}
    return flow


def _tensors(slots: Sequence[object]) -> list[Variable]:
    found = [slot for slot in slots if isinstance(slot, Variable)]
    require(len(found) == len(slots), "one of its variables is undefined")
    return found


def _read_region(block: Block, owner: OpRecord, outer: Aliases) -> Region:
    assert isinstance(block, Body)
    arguments, records = block.arguments(), block.records
    for record in records:
        if record.role in (Role.STRUCTURE, Role.SOURCE) and record.name not in (YIELD, *LITERALS):
            raise Declined(
                "a gradient needs it" if "cf." in record.name else f"it has {record.name}"
            )
        if record.name == SELECT:
            require(len(record.reads) == 3, f"a {SELECT} has more than two choices")
            record.outputs = {"out": record.writes[0]}
    aliases = outer.inside(owner, block, owns_arguments=True)
    require(not aliases.conflicts, CONFLICT)
    flows = {record: read_flow(record, aliases) for record in records if is_control_flow(record)}
    outside = {variable.storage for variable in owner.reads}
    captured = {out: its for out, its in block.captured.items() if out and out in outside}
    results = _tensors(yielded(block))
    return Region(block, arguments, results, captured, flows, overwritten_by(records))


def restore_constants(records: Sequence[OpRecord], flows: Mapping[OpRecord, Flow]) -> None:
    """Makes constants of the literals that control flow only reads, inside its blocks too."""
    overwritten = overwritten_by(records)
    constants = {}
    for record in records:
        if record.name in LITERALS:
            [variable] = record.writes
            if variable not in overwritten and not variable.persistent:
                record.role, constants[variable] = Role.CONSTANT, record
    for region in (region for flow in flows.values() for region in flow.regions):
        for outside in [out for out in region.captured if out in constants]:
            region.block.inherit(constants[outside], region.captured.pop(outside))
        restore_constants(region.block.records, region.flows)

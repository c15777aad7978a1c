"""Reads a `while` or an `if` with the blocks inside it, and finds what it really overwrites.

A routine treats tensors as values, whereas Paddle's control flow shares their memory. The two
differ only where an op overwrites a tensor that is still read under another name. The usual case
of that is modelled here, and the rest are declined.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from paddle_bridge.errors import Declined
from paddle_bridge.ops.registry import require
from paddle_bridge.runtime.source import InputSpec

from .records import Block, OpRecord, Role, Variable

STAYS_WITH_PADDLE = "control flow stays with Paddle"
LITERALS = ("full", "full_int_array")
YIELD = "cf.yield"
# Models of the old format choose between two branches' results, and assign to their variables.
SELECT, ASSIGN = "select_input", "assign_out_"
_SHARED = "it overwrites a tensor that is also read under another name"


@runtime_checkable
class Body(Block, Protocol):
    """A body is a block that can say how values enter it, as those of PIR can."""

    captured: dict[Variable | None, Variable]  # by their storage in the enclosing block

    def arguments(self) -> list[Variable]: ...

    def inherit(self, constant: OpRecord, variable: Variable) -> None:
        """Makes a captured variable a constant, with a copy of the enclosing block's record."""


@dataclass
class Region:
    """A region is a loop's body or a branch."""

    block: Body
    arguments: list[Variable]
    results: list[Variable]  # a loop's first is its next condition
    captured: dict[Variable, Variable]  # from a storage outside to the one inside
    flows: dict[OpRecord, Flow]
    overwritten: set[Variable]  # the storages whose memory Paddle would write


@dataclass
class Flow:
    """A flow is a `while` with its one region, or an `if` with its two."""

    condition: Variable
    starts: list[Variable]
    results: list[Variable]
    regions: list[Region]
    # A loop overwrites these start values, which others read. Each ends up as that loop variable.
    updated: list[int] = field(default_factory=list)
    consumed: list[Variable] = field(default_factory=list)  # and these, which nobody else reads


def is_control_flow(record: OpRecord) -> bool:
    return bool(record.bodies) and record.unsupported_reason == STAYS_WITH_PADDLE


def is_list(variable: Variable) -> bool:
    """Says whether this may be a list of tensors. Only the ops that use it can tell."""
    return not isinstance(variable.spec, InputSpec)


def read_flow(
    record: OpRecord, siblings: Sequence[OpRecord], arguments: Collection[Variable] = ()
) -> Flow:
    """Reads the op's blocks, and narrows its record's outputs to what it writes.

    `siblings` and `arguments` are those of the op's own block. Raises Declined.
    """
    outside = {variable.storage for variable in record.reads}
    regions = [_read_region(read(), outside) for read in record.bodies]
    operands = len(regions[0].arguments) + 1
    condition, *starts = _tensors([record.inputs[str(i)] for i in range(operands)])
    count = len(starts) if record.name == "while" else len(regions[0].results)
    flow = Flow(
        condition, starts, _tensors([record.outputs[str(i)] for i in range(count)]), regions
    )
    if record.name == "while":
        _find_overwritten_starts(flow, record, siblings, arguments)

    written = {flow.starts[i].storage for i in flow.updated}
    written |= {out for r in regions for out, its in r.captured.items() if its in r.overwritten}
    outputs = [*flow.results, *(v for v in record.reads if v.storage in written)]
    record.outputs = {str(i): variable for i, variable in enumerate(outputs)}
    return flow


def _tensors(slots: Sequence[object]) -> list[Variable]:
    found = [slot for slot in slots if isinstance(slot, Variable)]
    require(len(found) == len(slots), "one of its variables is undefined")
    return found


def _read_region(block: Block, outside: Collection[Variable]) -> Region:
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
    flows = {r: read_flow(r, records, arguments) for r in records if is_control_flow(r)}
    results = [slot for r in records if r.name == YIELD for slot in r.inputs.values()]
    captured = {out: its for out, its in block.captured.items() if out and out in outside}
    overwritten = overwritten_by(records) | {v.storage for f in flows.values() for v in f.consumed}
    for record in records:
        for source, result in _passed_on(record, flows.get(record)):
            _refuse_sharing(source, result, _after(record, records), captured.values())
    return Region(block, arguments, _tensors(results), captured, flows, overwritten)


def overwritten_by(records: Sequence[OpRecord]) -> set[Variable]:
    """Returns the storages that these ops write in place."""
    return {
        variable.storage
        for record in records
        for variable in record.writes
        if variable.alias_of or variable in record.reads
    }


def is_read(variable: Variable, records: Sequence[OpRecord]) -> bool:
    return any(v.storage is variable.storage for record in records for v in record.reads)


def _after(record: OpRecord, records: Sequence[OpRecord]) -> list[OpRecord]:
    return [other for other in records if other.position > record.position]


def _find_overwritten_starts(
    flow: Flow, record: OpRecord, siblings: Sequence[OpRecord], arguments: Collection[Variable]
) -> None:
    """Fills in `updated` and `consumed`. In Paddle, a loop variable is its start value's memory."""
    [body] = flow.regions
    local = {*arguments}
    for other in siblings:
        if other.role is not Role.SOURCE or other.name in LITERALS:
            local.update(v for v in other.writes if v not in other.reads and not v.persistent)
    entering = [*(start.storage for start in flow.starts), *body.captured]
    leaving = [*(result.storage for result in body.results[1:]), *body.captured.values()]
    changing = {v for pair in body.captured.items() if pair[1] in body.overwritten for v in pair}
    for i, (start, argument) in enumerate(zip(flow.starts, body.arguments, strict=True)):
        if is_list(argument):  # lists are passed as copies
            continue
        require(changing.isdisjoint((start.storage, leaving[i])), _SHARED)
        if argument not in body.overwritten:
            continue
        require(entering.count(start.storage) == 1 and leaving.count(leaving[i]) == 1, _SHARED)
        require(leaving[i] not in body.arguments or leaving[i] in body.overwritten, _SHARED)
        if start.storage in local and not is_read(start, _after(record, siblings)):
            flow.consumed.append(start)
        else:
            require(leaving[i] is argument, _SHARED)
            flow.updated.append(i)


def _passed_on(record: OpRecord, flow: Flow | None) -> Iterator[tuple[Variable, Variable]]:
    """Yields each tensor that a choice may hand on as it is, with the result that it becomes."""
    if record.name == SELECT:
        yield from ((source.storage, record.writes[0]) for source in record.reads[1:])
    elif flow and record.name == "if":
        for region in flow.regions:
            sources = {its: out for out, its in region.captured.items()}
            pairs = zip(region.results, flow.results, strict=True)
            yield from ((sources[v.storage], result) for v, result in pairs if v.storage in sources)


def _refuse_sharing(
    source: Variable, result: Variable, later: Sequence[OpRecord], captured: Collection[Variable]
) -> None:
    """Declines if the memory that the two share is overwritten while both are in use."""
    if not is_list(source) and not overwritten_by(later).isdisjoint((source, result)):
        is_in_use = source in captured or is_read(source, later)
        require(not (is_in_use and is_read(result, later)), _SHARED)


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

"""Names the parts of Paddle's control flow, and answers simple questions about a block's ops."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from paddle_bridge.runtime.source import InputSpec

from .records import Block, OpRecord, Slot, Variable

STAYS_WITH_PADDLE = "control flow stays with Paddle"
LITERALS = ("full", "full_int_array")
YIELD = "cf.yield"
# Models of the old format choose between two branches' results, and assign to their variables.
SELECT, ASSIGN = "select_input", "assign_out_"


@runtime_checkable
class Body(Block, Protocol):
    """A body is a block that can say how values enter it, as those of PIR can."""

    captured: dict[Variable | None, Variable]  # by their storage in the enclosing block

    def arguments(self) -> list[Variable]: ...

    def inherit(self, constant: OpRecord, variable: Variable) -> None:
        """Makes a captured variable a constant, with a copy of the enclosing block's record."""


def yielded(body: Block) -> list[Slot]:
    """Returns the body's results. A loop's first is its next condition."""
    return [slot for r in body.records if r.name == YIELD for slot in r.inputs.values()]


def is_control_flow(record: OpRecord) -> bool:
    return bool(record.bodies) and record.unsupported_reason == STAYS_WITH_PADDLE


def is_list(variable: Variable) -> bool:
    """Says whether this may be a list of tensors. Only the ops that use it can tell."""
    return not isinstance(variable.spec, InputSpec)


def is_read(variable: Variable, records: Iterable[OpRecord]) -> bool:
    return any(v.storage is variable.storage for record in records for v in record.reads)


def overwritten_by(records: Iterable[OpRecord]) -> set[Variable]:
    """Returns the storages that these ops declare that they write in place."""
    return {
        variable.storage
        for record in records
        for variable in record.writes
        if variable.alias_of or variable in record.reads
    }

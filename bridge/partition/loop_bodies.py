"""Takes work out of a loop's iterations: what never changes, and copies of what it writes into."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from paddle_bridge.runtime.source import InputSpec

from .bodies import ASSIGN, is_read
from .control_flow import Region
from .records import OpRecord, Role, Variable

# These cost nothing once they are fused into their readers, which also see through them.
_FREE = {
    *("assign", "expand", "expand_as", "flatten", "reshape", "slice", "split", "split_with_num"),
    *(
        "squeeze",
        "strided_slice",
        "tile",
        "transpose",
        "unsqueeze",
        "full_like",
        "full_with_tensor",
    ),
}


def split_invariants(
    body: Region, driven: Collection[OpRecord]
) -> tuple[list[OpRecord], list[OpRecord]]:
    """Returns the ops to run once before the first iteration, and those to run in each.

    Constants are in both, and so are any free ops that both need. What depends on constants alone
    stays in the loop, where the compiler folds it, unless it is a product.
    """
    records = body.block.records
    fixed = {v for record in records if record.role is Role.CONSTANT for v in record.writes}
    given = set(body.captured.values()) - body.overwritten - fixed
    invariant, hoisted = [], set()
    for record in records:
        reads = {variable.storage for variable in record.reads}
        is_plain = record.role is Role.COMPUTE and record not in driven
        is_kept = body.overwritten.isdisjoint(variable.storage for variable in record.writes)
        if is_plain and is_kept and reads <= fixed | given:
            invariant.append(record)
            is_folded = reads <= fixed and record.name not in ("matmul", "linear_v2")
            (fixed if is_folded else given).update(record.writes)
            if not is_folded and _is_work(record):
                hoisted.add(record)
    once = _with_operands(hoisted, invariant)
    each = _with_operands(set(records) - set(invariant), [r for r in invariant if r not in hoisted])
    return [r for r in records if r in once or r.role is Role.CONSTANT], [
        record for record in records if record in each
    ]


def _is_work(record: OpRecord) -> bool:
    """Says whether the op computes more than sizes and conditions, which must stay symbolic."""
    specs = (v.spec for v in record.writes if isinstance(v.spec, InputSpec))
    return record.name not in _FREE and any(s.dtype.is_float or len(s.shape) > 1 for s in specs)


def _with_operands(records: set[OpRecord], candidates: Sequence[OpRecord]) -> set[OpRecord]:
    """Adds to `records` those of the candidates that they depend on."""
    needed = {variable for record in records for variable in record.reads}
    found = set(records)
    for record in reversed(candidates):
        if not needed.isdisjoint(record.writes):
            found.add(record)
            needed.update(record.reads)
    return found


def assign_in_place(body: Region) -> None:
    """Lets an assignment to a slice of a loop variable overwrite it, if nothing reads it later."""
    records = body.block.records
    aliased: set[Variable | None] = {v.alias_of for record in records for v in record.writes}
    for i, record in enumerate(records):
        if record.name in ("set_value", "set_value_with_tensor"):
            old, [new] = record.reads[0], record.writes
            later = [r for r in records[i + 1 :] if r.name != ASSIGN or r.reads[0] is not new]
            is_last_use = old.storage in body.arguments and not is_read(old, later)
            if is_last_use and new not in aliased and new.spec == old.spec:
                new.alias_of = old.storage

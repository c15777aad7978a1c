"""Finds the inputs whose elements a program uses as sizes, such as a fed shape or slice bound.

Each element becomes a symbol, as an open size does, so one plan serves all of their values.
"""

from __future__ import annotations

from collections.abc import Sequence

from paddle_bridge.ir import DType, dims
from paddle_bridge.ops import registry
from paddle_bridge.runtime.source import InputSpec

from .records import OpRecord, Role, Variable, variables

MAX_ELEMENTS = 8

# Programs compute shapes with these ops, so the search follows their operands.
_PLUMBING = {
    *("assign", "cast", "concat", "reshape", "slice", "squeeze", "stack", "unsqueeze"),
    *("add", "floor_divide", "maximum", "minimum", "multiply", "scale", "subtract"),
}


def fed_sizes(records: Sequence[OpRecord]) -> dict[Variable, InputSpec]:
    """Returns each such input, with a spec whose `contents` mark its elements as sizes."""
    wanted: set[Variable] = set()
    found = {}
    for record in reversed(records):
        wanted.update(_read_as_sizes(record))
        for variable in wanted.intersection(record.writes):
            if record.name in _PLUMBING:
                wanted.update(record.reads)
            elif record.role is Role.SOURCE and (spec := _holding_sizes(variable.spec)):
                found[variable] = spec
    return found


def _read_as_sizes(record: OpRecord) -> list[Variable]:
    translator = record.translator or registry.find(record.name)
    return variables(*map(record.inputs.get, translator.sizes)) if translator else []


def _holding_sizes(spec: InputSpec | str) -> InputSpec | None:
    if isinstance(spec, str) or spec.dtype not in (DType.int32, DType.int64):
        return None
    count = dims.estimate(dims.product(size or 0 for size in spec.shape))
    usable = len(spec.shape) <= 1 and 0 < count <= MAX_ELEMENTS
    return spec._replace(contents=(None,) * count) if usable else None

"""Reads a block of a PIR program as op records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from paddle_bridge.errors import Declined
from paddle_bridge.frontend.interop.internals import core, pir_analysis
from paddle_bridge.ir.weights import Weight
from paddle_bridge.partition.bodies import STAYS_WITH_PADDLE
from paddle_bridge.partition.records import (
    PADDLE_TYPES,
    Block,
    OpRecord,
    Role,
    Slot,
    Variable,
    spec_of,
)

from .program import nested_ops

_CONSTANTS = {"pd_op.full", "pd_op.full_int_array"}
_CONTROL_FLOW = {"pd_op.if", "pd_op.while"}
_NAME_ATTRIBUTE_OF_SOURCE = {
    "builtin.parameter": "parameter_name",
    "pd_op.data": "name",
    "pd_op.feed": "name",
}
_NAME_ATTRIBUTE_OF_SINK = {
    "builtin.set_parameter": "parameter_name",
    "builtin.shadow_output": "output_name",
}
# Their results share memory with an operand, which their declarations do not say.
_HIDDEN_ALIASES = {"pd_op.share_buffer", "pd_op.set_", "pd_op.as_strided"}


def _role(op: Any) -> Role:
    name = op.name()
    if name in _CONSTANTS:
        return Role.CONSTANT
    if name in _NAME_ATTRIBUTE_OF_SOURCE:
        return Role.SOURCE
    structural = name.startswith(("builtin.", "cf.")) or name == "pd_op.fetch"
    return Role.STRUCTURE if structural else Role.COMPUTE


def _short_name(op: Any) -> str:
    return str(op.name()).removeprefix("pd_op.")


def _is_described(op: Any) -> bool:
    """Says whether the op's operands have names. Those of old models' `select_input` do not."""
    if not op.name().startswith("pd_op.") or op.num_regions():
        return False
    try:
        op.get_input_names()
    except ValueError:
        return False
    return True


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, core.DataType):
        name = attribute.name.lower()
        return PADDLE_TYPES.get(name, None if name == "undefined" else name)
    return tuple(attribute) if isinstance(attribute, list) else attribute


class PirReader:
    """A reader has the records of one block, and knows the ops and values that they stand for.

    `builtin.combine` and `builtin.split` get no records: they become lists of variables.
    """

    def __init__(self, program: Any, body: Any = None, outer: PirReader | None = None) -> None:
        """Reads the global block, unless the `body` of an `if` or a `while` in `outer` is given."""
        self._program, self._block = program, program.global_block() if body is None else body
        self._outer = outer
        self._slots: dict[int, Slot] = {}  # by the identity of Paddle's value
        self._values: dict[Variable, Any] = {}  # the inverse of `_slots`
        self._by_name: dict[str, Variable] = {}
        self._ops: dict[OpRecord, list[Any]] = {}  # each op, and the splits of its results
        self._splits: set[int] = set()
        self._nested: set[int] = set()  # the ops in its bodies
        self._combines = []
        self._unsupported_reason: str | None = None  # set if an op hides the block's dataflow
        self.captured: dict[Variable | None, Variable] = {}  # by their storage in `outer`
        self.weights: dict[Variable | None, Weight] = {}  # the parameters that are constants
        self._drop_detaches()
        self._original_order = list(self._block.ops)
        for position, op in enumerate(self._original_order):
            if op.name() == "builtin.combine":
                self._combines.append(op)
                self._slots[op.result(0).hash()] = list(map(self.slot, op.operands_source()))
            elif op.id() not in self._splits:
                self._read(op, position)
        self._demote_mutable_constants()
        for record in self.records:
            record.unsupported_reason = self._unsupported_reason or record.unsupported_reason

    @property
    def records(self) -> list[OpRecord]:
        return list(self._ops)

    def variable(self, value: Any) -> Variable | None:
        """Returns the variable that stands for one of Paddle's values, if there is one."""
        slot = self._slots.get(value.hash())
        return slot if isinstance(slot, Variable) else None

    def ops_of(self, record: OpRecord) -> Sequence[Any]:
        """Returns the record's Paddle op, followed by the `builtin.split` ops of its results."""
        return self._ops[record]

    def _drop_detaches(self) -> None:
        """Removes detach ops, which have no effect once the backward ops have been built."""
        for op in self._block.ops:
            if op.name() == "pd_op.share_data_":
                op.result(0).replace_all_uses_with(op.operand_source(0))
                self._block.remove_op(op)

    def slot(self, value: Any) -> Any:
        """Returns the variable or list for a value, and declares it if it is free in this block."""
        if not value.initialized():
            return None
        if value.hash() not in self._slots:  # an argument of this block, or a value from outside
            # Paddle exports such programs, if a loop overwrites a layer's buffer.
            if (maker := value.get_defining_op()) and maker.id() in self._nested:
                raise Declined(f"the result of a {_short_name(maker)} is used outside its block")
            outside = self._outer and self._outer.slot(value)
            storage = outside.storage if isinstance(outside, Variable) else None
            variable = self._declare(value, self.captured.get(storage))
            if storage:
                variable.persistent = storage.persistent
                self.captured.setdefault(storage, variable)
        return self._slots[value.hash()]

    def _declare(self, value: Any, alias_of: Variable | None = None) -> Variable:
        if value.is_dense_tensor_type() and not value.is_dist():
            variable = Variable(spec_of(value.dtype.name.lower(), value.shape), value.persistable)
        else:
            variable = Variable("not a dense tensor")
        variable.alias_of = alias_of and alias_of.storage
        self._slots[value.hash()] = variable
        self._values[variable] = value
        return variable

    def _read(self, op: Any, position: int) -> None:
        record = OpRecord(_short_name(op), position, _role(op))
        self._ops[record] = [op]
        operands = list(map(self.slot, op.operands_source()))
        described = _is_described(op)
        in_place = pir_analysis.get_op_inplace_info(op) if described else {}
        aliases = {result: operands[operand] for result, operand in in_place.items()}
        if attribute := _NAME_ATTRIBUTE_OF_SOURCE.get(op.name()):
            aliases[0] = self._by_name.get(op.str_attr(attribute))
        results = [self._result(record, r, aliases.get(i)) for i, r in enumerate(op.results())]
        if attribute:
            self._by_name.setdefault(op.str_attr(attribute), results[0])

        if described:
            record.inputs = dict(zip(op.get_input_names(), operands, strict=True))
            record.outputs = dict(zip(op.get_output_names(), results, strict=True))
            try:
                record.attrs = {name: _plain(value) for name, value in op.attrs().items()}
            except NotImplementedError:  # Paddle cannot hand a complex number to Python
                record.unsupported_reason = "an attribute cannot be read"
        elif record.role is Role.SOURCE:
            record.outputs = {"out": results[0]}
        else:
            self._read_opaque(record, op, operands, results)
        coalesced = op.name() == "pd_op.coalesce_tensor" and not op.result(1).use_empty()
        if op.name() in _HIDDEN_ALIASES or coalesced or self._overwrites_a_source(op):
            self._unsupported_reason = f"the program's {record.name} makes tensors share memory"

    def _read_opaque(
        self, record: OpRecord, op: Any, operands: list[Any], results: list[Any]
    ) -> None:
        """Reads control flow or an unknown op, which is assumed to overwrite all that it sees."""
        nested = list(nested_ops(op))
        if nested:
            self._nested.update(inner.id() for inner in nested)
            operands += map(self.slot, pir_analysis.get_used_external_value(op))
            record.nested = [_short_name(inner) for inner in nested if _role(inner) is Role.COMPUTE]
        if op.name() in _CONTROL_FLOW:
            record.bodies = self._bodies_of(op)
        record.inputs = {str(i): slot for i, slot in enumerate(operands)}
        overwritten = operands if record.role is Role.COMPUTE else []
        record.outputs = {str(i): slot for i, slot in enumerate([*results, *overwritten])}
        record.unsupported_reason = STAYS_WITH_PADDLE if nested else "there is no translator for it"

    def _bodies_of(self, op: Any) -> Sequence[Callable[[], Block]]:
        """Returns a function that reads each body of an `if` or a `while`, if any is wanted."""
        return ()

    def _result(self, record: OpRecord, value: Any, alias: Any) -> Any:
        if not value.initialized():
            return None
        if not value.is_combine():
            return self._declare(value, alias if isinstance(alias, Variable) else None)
        users = value.all_used_ops()
        if len(users) != 1 or users[0].name() != "builtin.split":
            if isinstance(alias, list):
                self._slots[value.hash()] = alias
                record.unsupported_reason = "its list of results is used whole" if users else None
                return alias
            return self._declare(value) if users else None
        self._splits.add(users[0].id())
        self._ops[record].append(users[0])
        elements = users[0].results()
        aliases = alias if isinstance(alias, list) else [None] * len(elements)
        return [self._result(record, *pair) for pair in zip(elements, aliases, strict=True)]

    def _overwrites_a_source(self, op: Any) -> bool:
        attribute = _NAME_ATTRIBUTE_OF_SINK.get(op.name())
        source = attribute and self._by_name.get(op.str_attr(attribute))
        return bool(source) and source is not self.slot(op.operand_source(0)).storage

    def _demote_mutable_constants(self) -> None:
        rewritten = {v.storage for r in self._ops if r.role is not Role.CONSTANT for v in r.writes}
        for record in self._ops:
            if record.role is Role.CONSTANT and any(
                v in rewritten or v.persistent for v in record.writes
            ):
                record.role = Role.SOURCE

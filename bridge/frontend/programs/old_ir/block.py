"""Reads and rewrites a block of a ProgramDesc."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paddle_bridge.diagnostics.entries import PIR_NAMES
from paddle_bridge.errors import Declined
from paddle_bridge.frontend.interop import engine_op
from paddle_bridge.frontend.interop.internals import block_desc, old_core, old_program, op_desc
from paddle_bridge.ir import DType
from paddle_bridge.partition.records import (
    NO_INPUT,
    Cluster,
    OpRecord,
    Role,
    Variable,
    spec_of,
    variables,
)
from paddle_bridge.runtime.segment import Segment
from paddle_bridge.runtime.source import InputSpec, RunInPaddle

from . import adapter
from .subprogram import OldSubprogram

_ROLES = {"feed": Role.SOURCE, "fetch": Role.STRUCTURE, "fetch_v2": Role.STRUCTURE}
_CONTROL_FLOW = {"while", "conditional_block"}
_HIDDEN_ALIASES = {"share_buffer", "share_data", "coalesce_tensor", "as_strided"}
_SETS_ITS_OWN_SHAPES = "ALL_KERNELS_MUST_COMPUTE_RUNTIME_SHAPE"
_ABSENT = old_core.kEmptyVarName()


@dataclass(eq=False)
class _Record(OpRecord):
    op: Any = None  # None for a constant that was an attribute
    needs: list[Variable] = field(default_factory=list)  # what Paddle's kernel would read

    @property
    def reads(self) -> list[Variable]:
        return [*super().reads, *self.needs]


def _ops(block: Any) -> list[Any]:
    return [block.op(i) for i in range(block.op_size())]


def _inner_blocks(op: Any) -> Iterator[int]:
    for name in op.attr_names():
        if op.attr_type(name) == old_core.AttrType.BLOCK:
            yield op_desc.block_attr_id(op, name)
        elif op.attr_type(name) == old_core.AttrType.BLOCKS:
            yield from op_desc.blocks_attr_ids(op, name)


def _names_read(op: Any) -> list[str]:
    return [*op.input_arg_names(), *itertools.chain(*adapter.tensor_attributes(op).values())]


def _names(op: Any) -> list[str]:
    return [*_names_read(op), *op.output_arg_names()]


def _append(block: Any, op_type: str, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Any:
    op = block.append_op()
    op.set_type(op_type)
    for slot, names in inputs.items():
        op.set_input(slot, names)
    for slot, names in outputs.items():
        op.set_output(slot, names)
    return op


def is_startup(program: Any) -> bool:
    """Says whether the program makes persistent tensors without any feed or earlier state."""
    block, written = program.desc.block(0), set[str]()
    for op in _ops(block):
        if not written.issuperset(_names_read(op)):
            return False
        written.update(op.output_arg_names())
    return any(v.persistable() and v.name() in written for v in block.all_vars())


class OldBlock:
    """Implements `Block` for the old IR, in which a program may write a name many times.

    Each write gets a name of its own where that is safe, so that ops can be reordered. The other
    names are pinned, and are updated in place.
    """

    def __init__(self, program: Any, index: int = 0) -> None:
        self._program, self._block = program, program.desc.block(index)
        self._current: dict[str, Variable] = {}  # by the name that the program used
        self._names: dict[Variable, str] = {}
        self._shape_sources: dict[str, Variable] = {}  # what each XShape holds the shape of
        self._fresh = (f"bridge@{index}@{i}" for i in itertools.count())
        self.records: list[_Record] = []

        ops = _ops(self._block)
        others = self._ops_outside({index})
        foreign = [op for op in ops if not adapter.is_known(op) and op.type() not in _ROLES]
        self._wanted = {name for op in ops + others for name in _names_read(op)}
        self._pinned = {name for op in foreign + others for name in _names(op)}
        self._pinned.update(name for op in ops for name in _names(op) if not self._is_own(name))
        self._pinned.update(*(n for op in ops for n in adapter.tensor_attributes(op).values()))
        for position, op in enumerate(ops):
            self._read(op, position)
        self._find_constants()
        self._rule_out_hidden_state(others)

    # Reading

    def _is_own(self, name: str) -> bool:
        return bool(self._block.has_var(name.encode()))

    def _declaration(self, name: str) -> Any:
        return self._block.find_var_recursive(name.encode())

    def _ops_outside(self, blocks: Container[int]) -> list[Any]:
        others = (block.desc for block in self._program.blocks if block.idx not in blocks)
        return [op for block in others for op in _ops(block)]

    def _declare(self, name: str, stored_as: str) -> Variable:
        declared = self._declaration(name)
        spec: InputSpec | str
        if declared is None or declared.type() != old_core.VarDesc.VarType.DENSE_TENSOR:
            spec = "not a dense tensor"
        elif declared.lod_level() > 0:
            spec = "a LoD tensor"
        else:
            spec = spec_of(adapter.dtype_name(declared.dtype()), declared.shape())
        variable = self._current[name] = Variable(spec, bool(declared and declared.persistable()))
        self._names[variable] = stored_as
        return variable

    def _variable(self, name: str) -> Variable | None:
        return None if name == _ABSENT else self._current.get(name) or self._declare(name, name)

    def _written(self, name: str, in_place: bool) -> Variable | None:
        old = self._current.get(name)
        if old is None or old.persistent or name in self._pinned or in_place:
            return self._variable(name)
        if isinstance(old.spec, str):
            return old
        return self._declare(name, self._new_name(like=name))

    def _new_name(self, like: str | None = None) -> str:
        name = next(self._fresh)
        new = self._block.var(name.encode())
        new.set_type(old_core.VarDesc.VarType.DENSE_TENSOR)
        original = like and self._declaration(like)
        new.set_dtype(original.dtype() if original else old_core.VarDesc.VarType.FP32)
        new.set_shape(original.shape() if original else [0])
        return name

    def _stored_as(self, name: str) -> str:
        return self._names[self._current[name]] if name in self._current else name

    def _read(self, op: Any, position: int) -> None:
        read = _names_read(op)
        inputs = {
            slot: [self._shape_sources.get(name) or self._variable(name) for name in names]
            for slot, names in (op.inputs() | adapter.tensor_attributes(op)).items()
        }
        for slot, names in op.inputs().items():
            op.set_input(slot, list(map(self._stored_as, names)))
        earlier = {self._current[name] for name in op.output_arg_names() if name in self._current}
        outputs: dict[str, list[Variable | None]] = {}
        for slot, names in op.outputs().items():
            if names and adapter.holds_only_a_shape(op, slot):
                [self._shape_sources[names[0]]] = variables(inputs["X"])
                continue
            updates = slot != "Out" and slot.endswith("Out")  # like ParamOut
            written = [self._written(name, updates and name in read) for name in names]
            op.set_output(slot, list(map(self._stored_as, names)))
            outputs[slot] = [
                v if v and (v.persistent or name in self._wanted) else None
                for name, v in zip(names, written, strict=True)
            ]

        role = _ROLES.get(op.type(), Role.COMPUTE)
        record = _Record(op.type(), position, role, outputs=outputs, op=op)
        record.needs = variables(*inputs.values())
        if adapter.is_known(op):
            self._adapt(record, inputs, outputs, earlier)
        elif role is Role.COMPUTE:
            self._read_opaque(record)
        self.records.append(record)

    def _adapt(
        self,
        record: _Record,
        inputs: Mapping[str, list[Variable | None]],
        outputs: Mapping[str, list[Variable | None]],
        earlier: set[Variable],
    ) -> None:
        adapted = adapter.Adapter(record.op)
        record.name = PIR_NAMES[record.op.type()] = adapted.name
        try:
            adapted.describe(record, inputs, outputs, self._constant)
        except Declined as declined:
            record.unsupported_reason = declined.reason
        for variable in record.needs:
            if isinstance(variable.spec, str):
                record.unsupported_reason = f"an operand is {variable.spec}"
        for variable in earlier.intersection(record.writes):
            if isinstance(variable.spec, InputSpec) and None in variable.spec.shape:
                record.unsupported_reason = f"it may change the size of {self._names[variable]}"
        for variable in record.writes:  # a loop may change its size, whatever it declares
            if not (variable.persistent or self._is_own(self._names[variable])):
                record.unsupported_reason = "it hands a result out of its block"
        shapes = record.op.inputs().get("XShape", ())
        if adapter.holds_only_a_shape(record.op, "XShape") and shapes - self._shape_sources.keys():
            record.unsupported_reason = "its forward op is in another block"

    def _read_opaque(self, record: _Record) -> None:
        """Reads control flow or an unknown op, which is assumed to overwrite all that it sees."""
        nested = list(self._nested_ops(record.op))
        names = dict.fromkeys(name for op in (record.op, *nested) for name in _names(op))
        seen = [self._variable(name) for name in names if self._declaration(name)]
        record.needs += variables(seen)
        record.outputs = {"all": seen}
        record.nested = [op.type() for op in nested]
        record.unsupported_reason = (
            "control flow stays with Paddle" if nested else "this old op has no known counterpart"
        )
        if record.op.type() in _CONTROL_FLOW and self._keeps_to_itself(record.op):
            bodies = _inner_blocks(record.op)
            record.bodies = [functools.partial(OldBlock, self._program, body) for body in bodies]

    def _keeps_to_itself(self, op: Any) -> bool:
        """Says whether the variables of the op's bodies are unused outside them.

        The gradient of control flow reads them by name.
        """
        bodies = (self._program.desc.block(index) for index in _inner_blocks(op))
        own = {variable.name() for body in bodies for variable in body.all_vars()}
        within = {index for each in (op, *self._nested_ops(op)) for index in _inner_blocks(each)}
        return all(own.isdisjoint(_names(other)) for other in self._ops_outside(within))

    def _nested_ops(self, op: Any) -> Iterator[Any]:
        for index in _inner_blocks(op):
            for inner in _ops(self._program.desc.block(index)):
                yield inner
                yield from self._nested_ops(inner)

    def _constant(self, value: Any) -> Variable:
        """Adds a constant for an attribute of the old op that is an operand in PIR."""
        dtype = DType.float64 if isinstance(value, float) else DType.int64
        values = value if isinstance(value, tuple) else (value,)
        variable = Variable(InputSpec(dtype, (len(values),)))
        attrs = {"shape": (len(values),), "dtype": dtype, "values": values}
        self.records.append(
            _Record("assign_value", -1, Role.CONSTANT, {}, {"out": variable}, attrs)
        )
        return variable

    def _find_constants(self) -> None:
        writers = Counter(variable for record in self.records for variable in record.writes)
        for record in self.records:
            fixed = all(writers[v] == 1 and not v.persistent for v in record.writes)
            if record.name == "full" and fixed and not (record.reads or record.unsupported_reason):
                record.role = Role.CONSTANT

    def _rule_out_hidden_state(self, others: list[Any]) -> None:
        declined = [record.op for record in self.records if record.unsupported_reason]
        for op in declined + others:
            if op.type() in _HIDDEN_ALIASES:
                problem = "makes tensors share memory"
            elif adapter.uses_onednn(op):
                problem = "may leave tensors in oneDNN's own layout"
            else:
                continue
            for record in self.records:
                if record.role is Role.COMPUTE:
                    record.unsupported_reason = (
                        record.unsupported_reason or f"the program's {op.type()} {problem}"
                    )

    # Rewriting

    def reference(self, cluster: Cluster) -> None:
        return None

    def fallback(self, cluster: Cluster) -> RunInPaddle:
        subprogram = OldSubprogram(
            [None if v is NO_INPUT else self._names[v] for v in cluster.inputs],
            *([self._names[v] for v in vs] for vs in (cluster.state, cluster.outputs)),
        )
        members = set(cluster.ops)
        needed = {v for record in self.records if record in members for v in record.needs}
        shapes_made: set[str] = set()
        for record in self.records:
            is_constant = record.role is Role.CONSTANT and needed.intersection(record.writes)
            if record in members or is_constant:
                self._append_again(subprogram.block, record.op, shapes_made)
        return subprogram.fallback

    def rewrite(
        self, order: Sequence[OpRecord | Cluster], segments: Mapping[Cluster, Segment]
    ) -> None:
        old_count = self._block.op_size()
        kept = [item for item in order if isinstance(item, _Record)]
        read_by_paddle = {variable for record in kept for variable in record.needs}
        shapes_made: set[str] = set()
        for item in order:
            if isinstance(item, Cluster):
                self._append_engine_op(item, segments[item])
            elif isinstance(item, _Record) and (
                item.role is not Role.CONSTANT or read_by_paddle.intersection(item.writes)
            ):
                self._append_again(self._block, item.op, shapes_made)
        block_desc.remove_op(self._block, 0, old_count)
        self._program.block(self._block.id).ops.clear()
        old_program.sync_with_cpp(self._program)

    def _append_again(self, block: Any, original: Any, shapes_made: set[str]) -> None:
        """Appends a copy of an op, after making any `XShape` it reads, as the engine makes none."""
        for name in (self._shape_sources.keys() & original.input_arg_names()) - shapes_made:
            x = self._names[self._shape_sources[name]]
            outputs = {"Out": [self._new_name(like=x)], "XShape": [name]}
            op_desc.set_attr(_append(block, "reshape2", {"X": [x]}, outputs), "shape", [-1])
        shapes_made.update(original.input_arg_names(), original.output_arg_names())
        op = block.append_op()
        op.copy_from(original)
        for flag in filter(op.has_attr, adapter.ONEDNN_FLAGS):
            # A oneDNN kernel would hand the engine a private layout.
            op_desc.set_attr(op, flag, False)

    def _append_engine_op(self, cluster: Cluster, segment: Segment) -> None:
        if NO_INPUT in cluster.inputs:
            self._names[NO_INPUT] = self._new_name()
            empty = _append(self._block, "fill_constant", {}, {"Out": [self._names[NO_INPUT]]})
            op_desc.set_int64s_attr(empty, "shape", [0])
        inputs = {"X@VECTOR": [self._names[v] for v in cluster.inputs]}
        outputs = {f"Out{i}": [self._names[v]] for i, v in enumerate(cluster.outputs)}
        if state := [self._names[v] for v in cluster.state]:
            inputs["State@VECTOR@OPTIONAL"] = outputs["StateOut@VECTOR@OPTIONAL"] = state
        specs = [v.spec for v in cluster.outputs if isinstance(v.spec, InputSpec)]
        name = engine_op.op_type(len(specs), bool(state))
        op = _append(self._block, name, inputs, outputs)
        attributes = engine_op.attributes(segment, specs)
        op_desc.set_bool_attr(op, _SETS_ITS_OWN_SHAPES, True)
        op_desc.set_int32_attr(op, "segment", attributes.segment)
        op_desc.set_int64s_attr(op, "shapes", attributes.shapes)
        op_desc.set_int32s_attr(op, "dtypes", attributes.dtypes)

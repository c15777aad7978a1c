"""Reads a served model's program, with its parameters as constants.

That is safe because only its Predictor can reach them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paddle_bridge.frontend.programs.pir.block import PirBlock
from paddle_bridge.ir.weights import Weight
from paddle_bridge.partition.records import (
    Block,
    Cluster,
    OpRecord,
    Role,
    Slot,
    Variable,
    spec_of,
    variables,
)
from paddle_bridge.runtime.segment import Segment
from paddle_bridge.runtime.source import InputSpec

from .quantizers import declare_as_stored, drop_calibration, is_fixed_quantizer

_PARAMETER = "builtin.parameter"


class ModelBlock(PirBlock):
    def __init__(
        self,
        program: Any,
        weights: Mapping[str, Weight],
        body: Any = None,
        outer: ModelBlock | None = None,
    ) -> None:
        if body is None:
            declare_as_stored(program, weights)
        drop_calibration(program.global_block() if body is None else body)
        super().__init__(program, body, outer)
        self._by_parameter = weights
        for record in self.records:
            self._drop_unread_results(record)
            self._spare_what_bodies_only_read(record)
        if outer:
            self._inherit_weights(outer)
        else:
            self._freeze(weights)

    def _read_body(self, body: Any) -> ModelBlock:
        return ModelBlock(self._program, {}, body, self)

    def copy(self) -> Callable[[], Block]:
        program, weights = self._program.clone(), self._by_parameter
        return lambda: ModelBlock(program.clone(), weights)

    def overwritten(self) -> set[Variable]:
        """Returns the storages that this block's ops write, apart from its feeds and parameters."""
        return {v.storage for r in self.records if r.role is not Role.SOURCE for v in r.writes}

    def _freeze(self, weights: Mapping[str, Weight]) -> None:
        overwritten = self.overwritten()
        for record in self.records:
            if record.name == _PARAMETER:
                [variable] = record.writes
                weight = weights.get(self._ops[record][0].str_attr("parameter_name"))
                if weight is None or variable.storage in overwritten:
                    continue
                if variable.spec == spec_of(
                    weight.array.dtype.name, weight.array.shape
                ) and isinstance(variable.spec, InputSpec):
                    record.role, record.attrs = Role.CONSTANT, {"weight": weight}
                    self.weights[variable] = weight

    def _inherit_weights(self, outer: ModelBlock) -> None:
        """Makes the captured weights constants here too, with records that stand for no op."""
        for outside, variable in self.captured.items():
            if (weight := outer.weights.get(outside)) is not None:
                self.weights[variable] = weight
                outputs, attrs = {"out": variable}, {"weight": weight}
                self._ops[OpRecord(_PARAMETER, -1, Role.CONSTANT, {}, outputs, attrs)] = []

    def _spare_what_bodies_only_read(self, record: OpRecord) -> None:
        """Removes the parameters that a control-flow op only reads from its assumed writes.

        A loop's start values and a body's yielded values stay, as they may be overwritten under
        another name.
        """
        if not record.bodies:
            return
        op = self._ops[record][0]
        exposed: set[Variable | None] = {
            v.storage for v in variables(*map(self.slot, op.operands_source()))
        }
        for body in map(self._read_body, op.blocks()):
            changed = body.overwritten()
            for inner in body.records:
                if inner.role is Role.STRUCTURE or (inner.unsupported_reason and not inner.bodies):
                    changed.update(v.storage for v in inner.reads)
            exposed.update(outside for outside, v in body.captured.items() if v in changed)
        spared = [v for v in record.reads if v.storage.persistent and v.storage not in exposed]
        record.outputs = {name: slot for name, slot in record.outputs.items() if slot not in spared}

    def _drop_unread_results(self, record: OpRecord) -> None:
        """Drops an op's unread results, except the first.

        They exist for gradients, and older releases declared other shapes for them.
        """

        def matters(slot: Slot) -> bool:
            if not isinstance(slot, Variable) or not self._values[slot].use_empty():
                return True
            only_reads = _only_reads_statistics(record) or is_fixed_quantizer(self._ops[record][0])
            return slot.alias_of is not None and not only_reads

        if not record.unsupported_reason:
            results = enumerate(record.outputs.items())
            record.outputs = {name: slot for i, (name, slot) in results if i == 0 or matters(slot)}

    def rewrite(
        self, order: Sequence[OpRecord | Cluster], segments: Mapping[Cluster, Segment]
    ) -> None:
        for record in self.records:
            if "weight" in record.attrs:
                record.role = Role.SOURCE  # until `drop_unread_parameters`
        super().rewrite([x for x in order if isinstance(x, Cluster) or self._ops[x]], segments)
        # Paddle's Predictor accepts sizes other than the saved ones, so later variants must too.
        for variable in (v for c in segments for record in c.ops for v in record.writes):
            if isinstance(spec := variable.spec, InputSpec):
                variable.spec = spec._replace(shape=(None,) * len(spec.shape))

    def drop_unread_parameters(self) -> set[str]:
        """Removes unread parameters, and returns the names of the rest.

        Paddle refuses a model without any, so the smallest unread one stays.
        """
        parameters = [op for op in self._block.ops if op.name() == _PARAMETER]
        unread = [op for op in parameters if op.result(0).use_empty()]
        for op in sorted(unread, key=lambda op: math.prod(op.result(0).shape))[1:]:
            self._block.remove_op(op)
        return {op.str_attr("parameter_name") for op in self._block.ops if op.name() == _PARAMETER}


def _only_reads_statistics(record: OpRecord) -> bool:
    """Says whether this is a batch norm that leaves its running statistics unchanged.

    The op declares that it overwrites them even then.
    """
    attrs = record.attrs
    return record.name in ("batch_norm", "batch_norm_", "sync_batch_norm_") and bool(
        attrs["use_global_stats"] or (attrs["is_test"] and not attrs["trainable_statistics"])
    )

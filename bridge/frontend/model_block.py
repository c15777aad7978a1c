"""A served model's program, whose parameters are constants: only its Predictor can reach them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..ir.weights import Weight
from ..runtime.segment import InputSpec, Segment
from .pir import PirBlock
from .records import Cluster, OpRecord, Role, Slot, Variable, spec_of


class ModelBlock(PirBlock):
    def __init__(self, program: Any, weights: Mapping[str, Weight]) -> None:
        super().__init__(program)
        self.clusters: list[Cluster] = []
        for record in self.records:
            self._drop_unread_results(record)
            record.attrs = {name: a for name, a in record.attrs.items() if _is_plain(a)}
        overwritten = {
            v.storage for r in self.records if r.role is not Role.SOURCE for v in r.writes
        }
        for record in self.records:
            if record.name == "builtin.parameter":
                [variable] = record.writes
                weight = weights.get(self._ops[record][0].str_attr("parameter_name"))
                if weight is None or variable.storage in overwritten:
                    continue
                if variable.spec == spec_of(
                    weight.array.dtype.name, weight.array.shape
                ) and isinstance(variable.spec, InputSpec):
                    record.role, record.attrs = Role.CONSTANT, {"weight": weight}

    def _drop_unread_results(self, record: OpRecord) -> None:
        """Those after the first are for gradients, and older releases declared other shapes."""

        def matters(slot: Slot) -> bool:
            if not isinstance(slot, Variable) or not self._values[slot].use_empty():
                return True
            return slot.alias_of is not None and not _only_reads_statistics(record)

        if not record.obstacle:
            results = enumerate(record.outputs.items())
            record.outputs = {name: slot for i, (name, slot) in results if i == 0 or matters(slot)}

    def rewrite(
        self, order: Sequence[OpRecord | Cluster], segments: Mapping[Cluster, Segment]
    ) -> None:
        # Paddle refuses to load a model that has no parameter, so the smallest stays.
        if frozen := [record for record in self.records if "weight" in record.attrs]:
            min(frozen, key=lambda record: len(record.attrs["weight"])).role = Role.SOURCE
        super().rewrite(order, segments)
        self.clusters = list(segments)
        # Paddle's Predictor takes other sizes than a model was saved with. So must later variants.
        for variable in (v for c in segments for record in c.ops for v in record.writes):
            if isinstance(spec := variable.spec, InputSpec):
                variable.spec = spec._replace(shape=(None,) * len(spec.shape))


def _is_plain(attribute: object) -> bool:
    """Records go into the disk cache, which cannot hold Paddle's objects, such as a place."""
    return not type(attribute).__module__.startswith("paddle.")


def _only_reads_statistics(record: OpRecord) -> bool:
    """Batch norm declares that it overwrites them even then."""
    attrs = record.attrs
    return record.name in ("batch_norm", "batch_norm_") and bool(
        attrs["use_global_stats"] or (attrs["is_test"] and not attrs["trainable_statistics"])
    )

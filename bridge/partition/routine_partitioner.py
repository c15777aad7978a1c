"""Partitions the ops inside a routine, where a call of a segment costs next to nothing."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from paddle_bridge.flags import Settings
from paddle_bridge.runtime.source import InputSpec

from .fed_sizes import fed_sizes, holding_sizes, used_as_sizes
from .partitioner import Partitioner
from .records import Cluster, OpRecord, Role, Variable
from .translate import Translation


class RoutinePartitioner(Partitioner):
    """Here the `driven` ops lie between the clusters, and the routine provides what is `given`.

    A size may be computed from data, as `for i in range(n)` reads `i` from a tensor. A cluster then
    ends with that size, and the next one has it as an input.
    """

    def __init__(
        self,
        records: Sequence[OpRecord],
        settings: Settings,
        driven: Collection[OpRecord],
        given: Collection[Variable],
    ) -> None:
        self._given, self._sizes = {variable.storage for variable in given}, used_as_sizes(records)
        super().__init__(records, settings, is_body=False, driven=driven)

    def _fed_sizes(self, given: set[Variable]) -> dict[Variable, InputSpec]:
        return fed_sizes(self.records, given | self._given)

    def _offloaded(self) -> set[OpRecord]:
        return super()._offloaded() - self._driven

    def _is_too_small(self, cluster: Cluster) -> bool:
        return False

    def _try(self, translation: Translation, record: OpRecord) -> None:
        super()._try(translation, record)
        for variable in () if record in self.declined else record.writes:
            spec = self._learnt[variable]
            if variable not in self._sizes:
                if None in (spec.contents or ()):  # it is passed on as data, which may be negative
                    self._learnt[variable] = spec._replace(contents=None)
            elif spec.contents is None and (as_sizes := holding_sizes(spec)):
                self._fed[variable] = as_sizes
                self._forget(translation, variable)
                self._cut_after(record, variable)

    def _cut_after(self, record: OpRecord, size: Variable) -> None:
        """Puts the readers of `size` in a later cluster, by a driven op that does nothing."""
        cut = OpRecord("cut", record.position, Role.COMPUTE, {"x": size}, {"out": size})
        position = self.records.index(record) + 1
        self.records = [*self.records[:position], cut, *self.records[position:]]
        self._driven.add(cut)

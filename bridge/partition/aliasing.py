"""Finds the tensors that may share memory because PIR's control flow has passed them on.

A `while` or an `if` copies nothing, so a result may be a start value, a captured tensor or another
result. The engine takes each name for a value of its own. That differs only at a *conflict*: an op
that overwrites a tensor which is in use under another name. Paddle has to run such an op.

The old IR needs none of this, as its bodies assign to the enclosing block's own variables.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from .bodies import ASSIGN, LITERALS, SELECT, Body, is_list, overwritten_by, yielded
from .records import Block, OpRecord, Role, Slot, Variable

CONFLICT = "it overwrites a tensor that is also read under another name"

# These are the storages, of any block, whose memory a tensor may have.
Origins: TypeAlias = frozenset[Variable]


class Aliases:
    """This is a points-to analysis of one block, which looks into the bodies of its ops."""

    def __init__(
        self,
        block: Block,
        entering: Mapping[Variable, Origins] | None = None,
        owned: Iterable[Variable] = (),
    ) -> None:
        """Takes the origins of what enters the block, of which nobody else sees the `owned`."""
        self._origins = dict(entering or {})
        self._arguments: dict[OpRecord, list[Origins]] = {}  # of each loop, in any iteration
        self._local = set(owned)
        self._made: dict[Variable, int] = {}
        self._last_read: dict[Variable, int] = {}
        self.overwritten: dict[OpRecord, set[Variable]] = {}  # however deep in its bodies
        for record in block.records if isinstance(block, Body) else ():
            self._add(record)

    def inside(self, record: OpRecord, body: Block, owns_arguments: bool = False) -> Aliases:
        """Returns the analysis of one of the op's bodies."""
        if not isinstance(body, Body):
            return Aliases(body)
        entering = {its: self._of([outside]) for outside, its in body.captured.items()}
        entering.update(zip(body.arguments(), self._arguments[record], strict=True))
        return Aliases(body, entering, body.arguments() if owns_arguments else ())

    def is_seen_after(self, storage: Variable, position: int) -> bool:
        return storage not in self._local or self._last_read.get(storage, -1) > position

    @functools.cached_property
    def names(self) -> dict[Variable, set[Variable]]:
        """Maps each storage that may have several names to them all, itself among them."""
        read = self._of(self._origins).union(self._origins).intersection(self._last_read)
        origins = {storage: self._of([storage]) for storage in read}
        groups = {v: {other for other in read if origins[v] & origins[other]} for v in read}
        return {storage: group for storage, group in groups.items() if len(group) > 1}

    @functools.cached_property
    def conflicts(self) -> dict[OpRecord, set[Variable]]:
        """Maps each op that has a conflict to the other names."""
        found: dict[OpRecord, set[Variable]] = {}
        for record, storages in self.overwritten.items():
            # An assignment changes nothing where its source is its target.
            source = record.reads[0].storage if record.name == ASSIGN else None
            for storage in storages.intersection(self.names):
                for other in self.names[storage] - {storage, source}:
                    since = max(self._made.get(v, -1) for v in (storage, other))
                    if since < record.position and self.is_seen_after(other, since):
                        found.setdefault(record, set()).add(other)
        return found

    def is_party_to_conflict(self, record: OpRecord, results: Iterable[Variable]) -> bool:
        """Says whether the op has a conflict, or its results may have the memory of one."""
        contested = self._of(set().union(*self.conflicts.values()))
        return record in self.conflicts or not contested.isdisjoint(self._of(results))

    def overwritten_memory(self) -> Origins:
        return self._of(set().union(*self.overwritten.values()))

    def _of(self, slots: Iterable[Slot]) -> Origins:
        # A list has none, as it is passed as a copy.
        storages = (v.storage for v in slots if isinstance(v, Variable) and not is_list(v))
        return frozenset().union(*(self._origins.get(v, (v,)) for v in storages))

    def _add(self, record: OpRecord) -> None:
        reads = record.reads
        results = [v for v in record.writes if not v.alias_of and v not in reads]
        self._last_read.update((variable.storage, record.position) for variable in reads)
        self._made.update(dict.fromkeys(results, record.position))
        if record.role is not Role.SOURCE or record.name in LITERALS:
            self._local.update(variable for variable in results if not variable.persistent)
        if record.bodies:
            self.overwritten[record] = set()
            for read in record.bodies:
                body = read()
                assert isinstance(body, Body)
                self._add_body(record, body)
            return
        self.overwritten[record] = set() if record.name == SELECT else overwritten_by([record])
        if record.name == SELECT or record.nested:
            self._origins.update(dict.fromkeys(results, self._of([*reads, *results])))

    def _add_body(self, record: OpRecord, body: Body) -> None:
        """Follows tensors through the body, whose own stand for those of earlier iterations."""
        inner, arguments = Aliases(body), body.arguments()
        leaving = [inner._of([slot]) for slot in yielded(body)[record.name == "while" :]]
        sources = {its: {outside} for outside, its in body.captured.items() if outside}
        for i, argument in enumerate(arguments, 1):
            start = record.inputs[str(i)]
            sources[argument] = {start.storage} if isinstance(start, Variable) else set()

        def traced(origins: Iterable[Variable]) -> set[Variable]:
            return set().union(*(sources.get(origin, (origin,)) for origin in origins))

        for _ in arguments:  # a tensor may pass through every argument in turn
            for argument, origins in zip(arguments, leaving, strict=True):
                sources[argument] |= traced(origins)

        self._arguments[record] = [self._of(sources[argument]) for argument in arguments]
        for i, origins in enumerate(self._arguments[record] or map(self._of, map(traced, leaving))):
            if isinstance(result := record.outputs[str(i)], Variable):
                self._origins[result] = origins.union(self._origins.get(result, ()))
        written = traced(inner.overwritten_memory())
        self.overwritten[record] |= written.intersection(v.storage for v in record.reads)

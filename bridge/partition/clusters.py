"""Cuts a program into clusters by dataflow, so that one fallback does not split unrelated work."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from typing import TypeAlias

from .records import NO_INPUT, Cluster, OpRecord, Role, Variable

# This maps a storage to all that may share its memory, if there are others.
Names: TypeAlias = Mapping[Variable, Collection[Variable]]

_RANDOM = re.compile(
    "bernoulli|binomial|_center_sample|dirichlet|dropout|exponential|gaussian|gumbel|multinomial"
    "|poisson|rand|rnn|rrelu|sampling|shuffle_batch|standard_gamma|uniform"
)


def partition(
    records: Sequence[OpRecord], offloaded: Container[OpRecord], names: Names | None = None
) -> list[OpRecord | Cluster]:
    """Groups the offloaded ops into clusters, and returns a valid order for the whole program.

    Paddle's own ops keep their order among themselves.
    """
    phases: defaultdict[int, list[OpRecord]] = defaultdict(list)
    for record, phase in _phases(records, offloaded, names or {}).items():
        phases[phase].append(record)
    order: list[OpRecord | Cluster] = []
    for phase in sorted(phases):
        order += [Cluster(phases[phase])] if phase % 2 else phases[phase]
    _find_boundaries(order)
    return order


def _phases(
    records: Sequence[OpRecord], offloaded: Container[OpRecord], names: Names
) -> dict[OpRecord, int]:
    """Assigns each op the earliest phase it can run in: even for Paddle, odd for the engine."""
    phases: dict[OpRecord, int] = {}
    written: defaultdict[Variable, int] = defaultdict(int)
    read: defaultdict[Variable, int] = defaultdict(int)
    latest_fallback = latest_draw = 0
    for record in records:
        reads, writes = ([v.storage for v in vs] for vs in (record.reads, record.writes))
        if record not in offloaded:  # Paddle may run any op in place, blind to the other names
            writes += [name for storage in reads for name in names.get(storage, ())]
        phase = max([0, *(written[v] for v in (*reads, *writes)), *(read[v] for v in writes)])
        draws = _may_draw(record)
        phase = max(phase, latest_draw * draws)
        if record in offloaded:
            phase |= 1
        elif record.role in (Role.SOURCE, Role.CONSTANT):
            phase += phase % 2
        else:  # fallbacks keep their order, as they may print or draw random numbers
            phase = latest_fallback = max(latest_fallback, phase + phase % 2)
        phases[record] = phase
        latest_draw = phase if draws else latest_draw
        written.update(dict.fromkeys(writes, phase))
        read.update({v: max(read[v], phase) for v in reads})
    return phases


def _may_draw(record: OpRecord) -> bool:
    """Says whether the op may draw random numbers.

    Such ops share one generator, so they keep their order whoever runs them.
    """
    names = (name for name in (record.name, *record.nested) if "_grad" not in name)
    return any(map(_RANDOM.search, names)) and not record.attrs.get("is_test")


def _find_boundaries(order: Sequence[OpRecord | Cluster]) -> None:
    """Fills in each cluster's inputs, state and outputs."""
    constants = {
        variable
        for item in order
        if isinstance(item, OpRecord) and item.role is Role.CONSTANT
        for variable in item.writes
    }
    needed_later: set[Variable] = set()
    for item in reversed(order):
        if isinstance(item, OpRecord):
            needed_later.update(variable.storage for variable in item.reads)
            continue
        incoming: dict[Variable, Variable] = {}  # keyed by storage
        written: dict[Variable, Variable] = {}
        for record in item.ops:
            for variable in record.reads:
                if variable.storage not in written and variable not in constants:
                    incoming.setdefault(variable.storage, variable)
            written.update((variable.storage, variable) for variable in record.writes)
        item.inputs = [v for storage, v in incoming.items() if storage not in written] or [NO_INPUT]
        item.state = [v for storage, v in incoming.items() if storage in written]
        item.outputs = [
            variable
            for storage, variable in written.items()
            if storage not in incoming and (storage in needed_later or storage.persistent)
        ]
        needed_later.update(incoming)

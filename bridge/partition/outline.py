"""Describes, for the report, how the parts of a partitioned program depend on each other."""

import itertools
from collections.abc import Sequence

from paddle_bridge.diagnostics.entries import Part

from .records import Cluster, OpRecord, Role, Variable


def parts_of(order: Sequence[OpRecord | Cluster]) -> list[Part]:
    parts: list[Part] = []
    writers: dict[Variable, int] = {}
    numbers = itertools.count()
    for item in order:
        ops = item.ops if isinstance(item, Cluster) else [item]
        if ops[0].role is not Role.COMPUTE:
            continue
        read = (variable.storage for op in ops for variable in op.reads)
        after = sorted({writers[storage] for storage in read if storage in writers})
        writers.update((variable.storage, len(parts)) for op in ops for variable in op.writes)
        if isinstance(item, Cluster):
            parts.append(Part(next(numbers), None, after))
        else:
            parts.append(Part(None, item.name, after))
    return parts
